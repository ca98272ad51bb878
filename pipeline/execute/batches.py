"""Orders a build for a device that has room for one process, where any other step would end a warm one.

The steps of one affinity, such as the compiles of one architecture, then run with nothing between them.
"""

import contextlib
from collections.abc import Iterator, Mapping

from pipeline.execute.outcome import Outcome, State
from pipeline.plan.plan import Plan
from pipeline.plan.step import Step
from stages.protocol.params import Uses


def batches(plan: Plan, steps: Mapping[str, Step], outcomes: Mapping[str, Outcome]) -> Iterator[dict[str, Step]]:
    """Each batch must have ended, and be in `outcomes`, before the next is asked for."""
    waiting = dict(steps)
    for goals in _goals(plan, waiting):
        batch: dict[str, Step] = {}
        for step in plan.with_needs(goals):
            if waiting.pop(step.name, None):
                earlier = (name for name in plan.needs[step.name] if name in steps and name not in batch)
                if all(outcomes[name].state not in (State.FAILED, State.SKIPPED) for name in earlier):
                    batch[step.name] = step
        if batch:
            yield batch


def _goals(plan: Plan, waiting: Mapping[str, Step]) -> Iterator[list[Step]]:
    """An affinity is read from a step's inputs, so the steps that make those come first."""
    related = [step for step in waiting.values() if step.has_affinity]
    if len(related) > 1:
        needs = (plan.steps[name] for step in related for name in plan.needs[step.name])
        yield [step for step in needs if not step.has_affinity]
        groups: dict[str | None, list[Step]] = {}
        for step in related:
            with contextlib.suppress(OSError, ValueError):  # an input is missing or damaged, so the step will not pass
                groups.setdefault(step.affinity(), []).append(step)
        meanwhile = _without_the_device(plan, waiting, related[0].model)
        yield from ([*group, *meanwhile] for group in groups.values() if len(group) > 1)
        yield [*(step for group in groups.values() for step in group), *meanwhile]
    yield list(waiting.values())


def _without_the_device(plan: Plan, waiting: Mapping[str, Step], model: str) -> list[Step]:
    """The steps that can run here as the device compiles. With every model's, the device would wait for them."""
    found: dict[str, Step] = {}
    for name, step in waiting.items():
        is_free = all(need in found or need not in waiting for need in plan.needs[name])
        if step.model == model and step.params.uses is not Uses.DEVICE and is_free:
            found[name] = step
    return list(found.values())
