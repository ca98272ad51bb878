"""Whether a unit keeps giving the same outputs. A counter that wraps, or a ring that fills, shows only late."""

import time

import numpy as np

from ..errors import KilnError
from ..format.signature import MATRICES
from ..run import samples
from ..run.unit import Unit
from .watched import Watched

_PAUSE_S = 0.2  # a car leaves under 0.05 between two frames, and more when it drops some
_PARKED_S = 6  # by default, Linux suspends an idle USB device after 2, and an AMD GPU after 5
_BEFORE_THE_PAUSE = 100  # checks, so that only a long replay has one


def pause(is_in_a_car: bool = False) -> None:
    """A device that idles may save power, and lose a call or a buffer as it wakes."""
    time.sleep(_PARKED_S if is_in_a_car else _PAUSE_S)


def check_zeros(name: str, unit: Unit) -> None:
    """Most of a drive has no desire, so inputs return to zero. A device that takes that for no news keeps the old."""
    digests = set()
    for index in (0, 2):
        unit.run(inputs := samples.sample(unit.signature, index))
        zeros = {key: each if key in MATRICES else np.zeros_like(each) for key, each in inputs.items()}
        digests.add(samples.digest(unit.run(zeros)))
    if len(digests) > 1:
        raise KilnError(f"replay: what {name} gives for zeros depends on the inputs before them")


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
