"""Whether a unit keeps giving the same outputs. A counter that wraps, or a ring that fills, shows only late."""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from ..errors import KilnError, first_line
from ..format.signature import FRAMES, HOST, MATRICES, Signature
from ..run import buffers, samples
from ..run.unit import Unit
from .watched import Arrays, Watched

_PAUSE_S = 0.2  # a car leaves under 0.05 between two frames, and more when it drops some
_PARKED_S = 6  # by default, Linux suspends an idle USB device after 2, and an AMD GPU after 5
_BEFORE_THE_PAUSE = 100  # checks, so that only a long replay has one
_BETWEEN_SIGNALS_S = 0.002


def pause(is_in_a_car: bool = False) -> None:
    """A device that idles may save power, and lose a call or a buffer as it wakes."""
    time.sleep(_PARKED_S if is_in_a_car else _PAUSE_S)


@contextmanager
def interrupted() -> Iterator[None]:
    """openpilot wakes a process with a signal for each of its messages. That must not end a wait for the device.

    Only the main thread can handle signals, and a timer that the caller has set is left alone.
    """
    is_taken = signal.getsignal(signal.SIGALRM) != signal.SIG_DFL or any(signal.getitimer(signal.ITIMER_REAL))
    if is_taken or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)  # as openpilot's handler has it
    signal.setitimer(signal.ITIMER_REAL, _BETWEEN_SIGNALS_S, _BETWEEN_SIGNALS_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # this discards one that is still on its way
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def check_inputs_arrive(name: str, unit: Unit) -> None:
    """A device may take an input for no news, and keep the old. Then an output depends on the call before it.

    On the road inputs return to zero, and one value or patch changes alone. A caller may also step from another thread.
    """
    first, other = (samples.sample(unit.signature, index) for index in (0, 2))
    for what, inputs in _quiet_changes(unit.signature, first):
        if len({_after(unit, before, inputs) for before in (first, other)}) > 1:
            raise KilnError(f"replay: what {name} gives for {what} depends on the inputs before")
    right = _after(unit, first, other)
    unit.run(first)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(lambda: samples.digest(unit.run(other)))
    if not call.exception() and call.result() != right:  # a caller would see an error
        raise KilnError(f"replay: {name} gives another output when another thread calls it")
    if unit.signature.loose.issuperset(FRAMES) and buffers.can_alias_a_camera(str(unit.slots["frame"].tensor.device)):
        _check_one_camera(name, unit, first, other)


def _check_one_camera(name: str, unit: Unit, before: Arrays, inputs: Arrays) -> None:
    """A car with one road camera passes its buffer for both views."""
    own, inputs = unit.slots[FRAMES[0]], inputs | dict.fromkeys(FRAMES, inputs[FRAMES[0]])
    right = _after(unit, before, inputs)
    unit.run(before)
    unit.write({key: value for key, value in inputs.items() if key not in FRAMES})
    (shared := buffers.camera_slot(own.spec, str(own.tensor.device))).write(inputs[FRAMES[0]])
    try:
        results = unit.call(dict(zip(FRAMES, (shared.tensor, shared.alias().tensor), strict=True)))
    except Exception as error:  # its type differs between tinygrads
        raise KilnError(f"replay: {name} refuses one camera's buffer for both views ({first_line(error)})") from error
    if samples.digest({key: buffers.read(tensor) for key, tensor in results.items()}) != right:
        raise KilnError(f"replay: {name} gives another output when both views share one camera's buffer")


def _after(unit: Unit, before: Arrays, inputs: Arrays) -> str:
    unit.run(before)
    return samples.digest(unit.run(inputs))


def _quiet_changes(signature: Signature, inputs: Arrays) -> Iterator[tuple[str, Arrays]]:
    yield "zeros", {name: each if name in MATRICES else np.zeros_like(each) for name, each in inputs.items()}
    for name, spec in signature.arguments.items():
        if spec.place == HOST and spec.dtype == "float32" and spec.size > 1:
            (changed := inputs[name].copy()).flat[1] += 2  # a model may take the largest of several desires
            yield f"a change of one value of {name}", inputs | {name: changed}
        elif spec.dtype == "uint8" and spec.bound is None:
            (changed := inputs[name].copy()).reshape(-1)[spec.size // 8 : spec.size // 4] ^= 0x80
            yield f"a change within {name}", inputs | {name: changed}


def check_replay(name: str, unit: Unit, checks: int) -> None:
    if problem := replay_problem(unit, checks):
        raise KilnError(f"replay: with {name}, {problem}")


def replay_problem(unit: Unit, checks: int, stride: int = 1) -> str | None:
    """Takes three inputs in turn, so that an output which stops following them, or their buffers, is seen at once.

    Only one call in every `stride` gets a new input and is checked, since that takes longer than a small unit's call.
    """
    unit, inputs = Watched(unit), [samples.sample(unit.signature, index) for index in (0, 2, 3)]
    first = [samples.digest(unit.run(each)) for each in inputs]
    for check in range(len(inputs), checks):
        for _ in range(stride - 1):
            unit.call()
        if check == _BEFORE_THE_PAUSE:
            pause()
        if samples.digest(unit.run(inputs[check % len(inputs)])) != first[check % len(inputs)]:
            earlier = check + (check + 1 - len(inputs)) * (stride - 1)
            return f"after {earlier} calls, the same input gives another output"
    return None
