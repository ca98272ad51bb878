"""The drive: whatever ships, stepped through consecutive frames as its consumer steps it.

`validate` and `verify` both run it, and `diff` compares its outputs. Its state runs freely, as does the reference's.
"""

import statistics
import time
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass

from ..errors import InputError, KilnError, WrongValues
from ..run import buffers, samples
from ..run.unit import Unit
from .consumers import Moment, Shipped
from .parity import Case, compare_cases
from .route import Leg, Route, row_of
from .watched import Arrays

SEGMENT = 1300  # frames: more than a minute's 1,200
_QUICK_S = 0.06  # a frame that takes longer is not driven for a whole segment
_SLIGHT_BYTES = 4 << 20
_REPEATED = 1  # the first frame that follows another
_PAST_THE_WRAP = 8

Progress = Callable[[int, int, str], None]


@dataclass(frozen=True)
class Frame:
    """What one frame of a drive gave."""

    leg: Leg
    number: int
    outputs: Arrays  # by component
    seconds: float

    @property
    def label(self) -> str:
        return self.leg.label(self.number)


def is_slight(size: int) -> bool:
    """Whether files of this many bytes hold a toy, which asks less of a device than the probe's long replay does."""
    return size < _SLIGHT_BYTES


def drive(shipped: Shipped, route: Route, progress: Progress = lambda *_: None) -> list[tuple[Frame, Case]]:
    """Drives every leg, and returns the judged frames. Raises a KilnError if anything is wrong."""
    cases, judged = {case.label: case for case in route.cases}, []
    done, total = 0, sum(leg.length for leg in route.legs)
    for leg in route.legs:
        watched = {_REPEATED} | {number for number in range(leg.length) if leg.label(number) in cases}
        for frame in _frames(shipped, leg, leg.length, watched):
            progress(done := done + 1, total, "frames")
            if frame.outputs and frame.label in cases:
                judged.append((frame, cases[frame.label]))
    compare_cases(shipped.wiring.interfaces, (frame.outputs for frame, _ in judged), (case for _, case in judged))
    return judged


def drive_long(shipped: Shipped, route: Route, is_emulated: bool, progress: Progress = lambda *_: None) -> int:
    """Drives laps of the first leg, each until all history has been replaced. Returns the number of frames.

    Every frame must repeat the first lap's, bit for bit. Where frames are quick the laps fill a segment. Otherwise,
    and on an emulator, which has none of a device's counters, the second lap ends after the leg's own frames.
    """
    leg, wiring = route.legs[0], shipped.wiring
    shapes = [*(queue.spec.shape for queue in wiring.queues), *(wiring.inputs[name].shape for name in wiring.states)]
    lap = min(max((max(shape[:2]) for shape in shapes), default=0) + _PAST_THE_WRAP, SEGMENT // 2)
    first, seconds = [], []
    for frame in _frames(shipped, leg, lap, range(lap - _PAST_THE_WRAP, lap)):
        progress(frame.number, lap, "frames")
        first.append(samples.digest(frame.outputs))
        seconds.append(frame.seconds)
    total = lap + min(leg.length, lap) if is_emulated or statistics.median(seconds) > _QUICK_S else SEGMENT
    for start in range(lap, total, lap):
        for frame in _frames(shipped, leg, min(lap, total - start), ()):
            progress(start + frame.number, total, "frames")
            if samples.digest(frame.outputs) != first[frame.number]:
                raise KilnError(f"replay: after {start + frame.number} frames, the same drive gives other outputs")
    return total


def _frames(shipped: Shipped, leg: Leg, count: int, watched: Container[int]) -> Iterator[Frame]:
    """On the `watched` frames, the pictures, queues and states are read back and must be exactly right."""
    consumer = shipped.consumer(leg.camera)
    for number in range(count):
        for unit in consumer.units.values():
            unit.is_strict, unit.repeats = number in watched, number == _REPEATED
        desire = None if leg.desires is None else row_of(leg.desires, number)
        given = {name: row_of(rows, number) for name, rows in leg.given.items()}
        moment = Moment(leg.frames(number), row_of(leg.matrices, number), desire, given, leg.pictures(number))
        start = time.perf_counter()
        try:
            outputs = consumer.step(moment)
        except InputError as error:  # the runtime refuses outputs that are not finite
            raise WrongValues(f"finite: with {leg.label(number)}, {error}") from None
        seconds = time.perf_counter() - start
        seen = consumer.seen(moment) if number in watched else None
        if seen is not None and (wrong := int((seen.ravel() != moment.pictures.ravel()[: seen.size]).sum())):
            raise KilnError(f"warp: on {leg.label(number)}, {wrong} of {seen.size} bytes differ from NumPy's warp")
        yield Frame(leg, number, outputs, seconds)


def check_together(units: Mapping[str, Unit], digests: Mapping[str, str]) -> None:
    """Pickles from separate processes can silently share buffers once they are loaded into one."""
    results = {}
    for name, unit in units.items():
        unit.write(samples.sample(unit.signature))
        results[name] = unit.call()
    for name, tensors in results.items():  # results are read last, to catch one that another unit overwrote
        if samples.digest({output: buffers.read(tensor) for output, tensor in tensors.items()}) != digests[name]:
            others = ", ".join(other for other in units if other != name)
            raise KilnError(
                f"together: {name} is right alone, but computes differently once loaded with {others}. "
                "This tinygrad lets separate pickles share buffers: build with another commit of it"
            )
