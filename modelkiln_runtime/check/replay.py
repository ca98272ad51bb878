"""Whether a unit keeps giving the same outputs. A counter that wraps, or a ring that fills, shows only late."""

import time

from ..run import samples
from ..run.unit import Unit
from .watched import Watched

_PAUSE_S = 0.2  # a car leaves under 0.05 between two frames, and more when it drops some
_BEFORE_THE_PAUSE = 100  # checks, so that only a long replay has one


def pause() -> None:
    """A device that idles may save power, and lose a call or a buffer as it wakes."""
    time.sleep(_PAUSE_S)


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
