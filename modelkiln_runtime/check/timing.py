"""Times whole frames of what ships, with none of the drive's checks in the way."""

import ast
import contextlib
import gc
import glob
import math
import pprint
import statistics
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from tinygrad import Tensor

from ..comma import state as comma
from ..errors import KilnError
from ..format.families import Wiring
from ..format.signature import FRAMES, HOST, IMAGE_QUEUES
from ..format.times import BusyTimes, Times
from ..run import buffers, host, samples
from ..run.unit import Unit

_ENOUGH_FRAMES, _MOST_FRAMES = 60, 400  # the frames of a quiet machine, and those of a busy one
_PATIENCE = 4  # a busy machine gets so many times the seconds that were asked for
_QUIET = 0.06  # the noise, as a share of the time, at which more frames would tell no more
_WARM_UP = 2  # a JIT prepares its graph in the first call
_FEWEST_BUSY_FRAMES, _MOST_BUSY_FRAMES = 8, 100
_CACHE_BYTES, _CACHE_LINE = 64 << 20, 64  # reading so much pushes all else out of a processor's caches
_CALLS_FOR_A_LIMIT, _FRAMES_FOR_A_LIMIT = 15, 40


def fewest_frames(limit_ms: float | None) -> int:
    """With 40 frames, the 95th percentile forgives two that were disturbed."""
    return _FRAMES_FOR_A_LIMIT if limit_ms else 3


def time_frames(
    units: Mapping[str, Unit], wiring: Wiring | None = None, seconds: float = 2, least: int = 5
) -> tuple[Times, bool]:
    """Times at least `least` frames, and more for about `seconds`. `units` are those that a frame calls, in order.

    The flag says whether the times may be held against a limit, which those of a comma device's slow cores may not.
    """
    frame = whole_frame(list(units.values()), wiring)
    for _ in range(_WARM_UP):
        frame()
    is_on_cpu = all(unit.toolchain.device == "CPU" for unit in units.values())
    return comma.timed_as_in_a_drive(lambda: measure(frame, seconds, least, is_on_cpu))


def time_step(unit: Unit, has_limit: bool) -> tuple[float, bool]:
    """Gives the median time of one call on the inputs that the unit has, and the flag that `time_frames` gives."""

    def call() -> None:
        for tensor in unit.call().values():
            buffers.read(tensor)

    return comma.timed_as_in_a_drive(lambda: measure(call, 0.02, _CALLS_FOR_A_LIMIT if has_limit else 1).median_ms)


def hold_step(step_ms: float, limit_ms: float | None) -> None:
    if limit_ms and step_ms > limit_ms:
        raise KilnError(f"step_ms: a step takes {step_ms:.3g} ms, and the model's limit is {limit_ms:g}")


def measure(frame: Callable[[], None], seconds: float, least: int, is_on_cpu: bool = False) -> Times:
    """On a busy machine it goes on for longer, so that more frames get through undisturbed."""
    frames: list[tuple[float, float]] = []  # each one's time, and how long our threads waited for a core meanwhile
    yardsticks, threads = [], glob.glob("/proc/self/task/*/schedstat")
    end, was_collecting = time.monotonic() + _PATIENCE * seconds, gc.isenabled()
    gc.disable()  # as in modeld
    try:
        while len(frames) < least or (time.monotonic() < end and not _is_enough(frames, seconds)):
            waited = _waited_ms(threads)
            frames.append((_milliseconds(frame), max(0, _waited_ms(threads) - waited)))
            yardsticks.append(_milliseconds(_yardstick))
        is_busy = sum(waited for _, waited in frames) > sum(each for each, _ in frames) / 2
        busy = _busy_times(frame, seconds / 4) if is_busy and is_on_cpu else None
    finally:
        if was_collecting:
            gc.enable()
    times = sorted(each for each, _ in frames)
    return Times(
        mean_ms=statistics.fmean(times),
        p95_ms=times[math.ceil(0.95 * len(times)) - 1],
        worst_ms=times[-1],
        median_ms=statistics.median(times),
        fastest_ms=times[0],
        noise_ms=noise_ms(frames),
        yardstick_ms=min(yardsticks),
        frames=len(times),
        host=host.cpu_name(),
        busy=busy,
    )


def _busy_times(frame: Callable[[], None], seconds: float) -> BusyTimes | None:
    """Returns None if other threads took part, since the sum of their times is not that of a frame."""
    ballast, frames, yardsticks = np.ones(_CACHE_BYTES, np.uint8), list[float](), []
    own, whole = time.thread_time(), time.process_time()
    while len(frames) < (_MOST_BUSY_FRAMES if time.thread_time() - own < seconds else _FEWEST_BUSY_FRAMES):
        ballast.view(np.uint64)[:: _CACHE_LINE // 8].sum()
        frames.append(_milliseconds(frame, time.thread_time))
        yardsticks.append(_milliseconds(_cold_yardstick, time.thread_time))
    if (time.process_time() - whole - (time.thread_time() - own)) * 1e3 > 0.02 * sum(frames):
        return None
    middle = _middle_half(frames)
    noise = 2 * (middle[-1] - middle[0]) / math.sqrt(len(frames))  # about two standard errors
    return BusyTimes(statistics.fmean(middle), noise, statistics.fmean(_middle_half(yardsticks)))


def _middle_half(times: Sequence[float]) -> list[float]:
    return sorted(times)[len(times) // 4 : len(times) - len(times) // 4]


def _is_enough(frames: Sequence[tuple[float, float]], seconds: float) -> bool:
    count, fastest_ms = len(frames), min(frames)[0]
    if count >= _MOST_FRAMES or count * fastest_ms >= seconds * 1e3:
        return True
    return count >= _ENOUGH_FRAMES and noise_ms(frames) < _QUIET * fastest_ms


def noise_ms(frames: Sequence[tuple[float, float]]) -> float:
    """How much of the fastest frame's time may be due to other work. A frame is its time, and its wait for a core.

    Other work also empties the processor's caches. That shows as a spread among the fastest tenth of the frames, and
    has added up to 1.5 times that spread to the very fastest. It has never doubled the time that they really ran.
    """
    fastest = sorted(frames)[: max(3, len(frames) // 10)]
    best, waited = fastest[0]
    running = statistics.median(max(0, each - wait) for each, wait in fastest)
    return max(0, min(1.5 * (fastest[-1][0] - best) + waited, best - running / 2))


def _milliseconds(work: Callable[[], None], clock: Callable[[], float] | None = None) -> float:
    start = (clock := clock or time.perf_counter)()
    work()
    return (clock() - start) * 1e3


def _yardstick() -> None:
    """Releases store its time, so it must never change."""
    table = {}
    for number in range(2000):
        table[number & 255] = number, str(number)


def _cold_yardstick() -> None:
    """Much code runs once, as in a frame, so this waits for memory as a frame does. It must never change either."""
    source = "def f(a, *b, c=1):\n  with a as d:\n    for e in b: yield {e: [x * 2 for x in d if x > c]}"
    textwrap.fill(pprint.pformat({1: [ast.unparse(ast.parse(source))] * 2}, width=20), 20)


def _waited_ms(threads: Sequence[str]) -> float:
    """Linux counts how long each thread was ready to run and had no core. Elsewhere this is 0."""
    nanoseconds = 0
    for path in threads:
        with contextlib.suppress(OSError, IndexError), open(path, "rb", buffering=0) as file:
            nanoseconds += int(file.read().split()[1])
    return nanoseconds / 1e6


def whole_frame(units: Sequence[Unit], wiring: Wiring | None = None) -> Callable[[], None]:
    """Gives a function that does a consumer's work for one frame. `units` are those that it calls, in order.

    That work is to write the inputs, call each unit, and read the outputs. The camera's frames already lie on the
    warp's device, as they do in a car, and the history that a JIT keeps stays where it is.
    """
    units = [Unit(unit.jit, unit.signature, unit.toolchain) for unit in units]
    written = []
    for unit in units:
        inputs = samples.sample(unit.signature)
        if unit.signature.camera:  # it warps too, and a random matrix would read only a corner of the frame
            inputs |= {
                name: np.array(rows, np.float32) for name, rows in samples.DRIVING_MATRICES.items() if name in inputs
            }
        unit.write(inputs)
        written.append({name: value for name, value in inputs.items() if not _stays(name, unit, wiring)})

    def frame() -> None:
        warped: dict[str, Tensor] = {}
        for unit, inputs in zip(units, written, strict=True):
            handed = {name: tensor for name, tensor in warped.items() if _can_take(unit, name, tensor)}
            for tensor in () if handed else {id(each): each for each in warped.values()}.values():
                buffers.read(tensor)
            unit.write({name: value for name, value in inputs.items() if name not in handed})
            results, warped = unit.call(handed), {}
            if unit.signature.is_warp and unit is not units[-1]:
                warped = results | ({"input_img": results["warped"]} if "warped" in results else {})
            else:
                for tensor in results.values():
                    buffers.read(tensor)  # this waits for the device

    return frame


def _can_take(unit: Unit, name: str, tensor: Tensor) -> bool:
    return name in unit.slots and unit.slots[name].takes(tensor)


def _stays(name: str, unit: Unit, wiring: Wiring | None) -> bool:
    """Whether a consumer leaves this argument alone from one frame to the next."""
    signature = unit.signature
    if name in FRAMES:  # one on the host is copied by the call itself
        place = signature.arguments[name].place
        return place == HOST or unit.devices[place] == unit.toolchain.warp_device
    if signature.is_warp or not wiring:
        return name in IMAGE_QUEUES
    keeps_history = signature.kind == "step" or signature.convention is not None
    return keeps_history and (name in wiring.states or any(name == queue.name for queue in wiring.queues))
