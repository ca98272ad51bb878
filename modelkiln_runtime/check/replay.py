"""Whether a unit keeps giving the same outputs. A counter that wraps, or a ring that fills, shows only late."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..errors import KilnError
from ..format.signature import HOST, MATRICES, Signature
from ..run import samples
from ..run.unit import Unit
from .watched import Arrays, Watched

_PAUSE_S = 0.2  # a car leaves under 0.05 between two frames, and more when it drops some
_PARKED_S = 6  # by default, Linux suspends an idle USB device after 2, and an AMD GPU after 5
_BEFORE_THE_PAUSE = 100  # checks, so that only a long replay has one


def pause(is_in_a_car: bool = False) -> None:
    """A device that idles may save power, and lose a call or a buffer as it wakes."""
    time.sleep(_PARKED_S if is_in_a_car else _PAUSE_S)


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
