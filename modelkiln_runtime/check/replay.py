"""Whether a unit keeps giving the same outputs. A counter that wraps, or a ring that fills, shows only late."""

from ..run import samples
from ..run.unit import Unit

LONG = 1300  # calls: more than a segment's 1,200 frames
_UNCOUNTED_GFLOP = 0.25  # assumed for a call whose arithmetic could not be counted


def replay_problem(unit: Unit, calls: int) -> str | None:
    """Takes two inputs in turn, so that an output which stops following them is seen at once."""
    if calls <= 2:
        return None
    inputs = [samples.sample(unit.signature, index) for index in (0, 2)]
    first = [samples.digest(unit.run(each)) for each in inputs]
    for call in range(len(inputs), calls):
        if samples.digest(unit.run(inputs[call % 2])) != first[call % 2]:
            return f"after {call} calls, the same input gives another output"
    return None


def affordable_calls(gflop_each: float | None, gflop: float, most: int) -> int:
    return min(most, int(gflop / max(_UNCOUNTED_GFLOP if gflop_each is None else gflop_each, 1e-9)))
