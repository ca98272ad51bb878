"""Whether a unit keeps giving the same outputs. A counter that wraps, or a ring that fills, shows only late."""

from ..run import samples
from ..run.unit import Unit
from .watched import Watched


def replay_problem(unit: Unit, calls: int) -> str | None:
    """Takes three inputs in turn, so that an output which stops following them, or their buffers, is seen at once."""
    unit, inputs = Watched(unit), [samples.sample(unit.signature, index) for index in (0, 2, 3)]
    first = [samples.digest(unit.run(each)) for each in inputs]
    for call in range(len(inputs), calls):
        if samples.digest(unit.run(inputs[call % len(inputs)])) != first[call % len(inputs)]:
            return f"after {call} calls, the same input gives another output"
    return None
