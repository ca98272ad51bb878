"""Where each step stands, by the comparison that decides the build."""

import enum
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.explain.causes import Causes, telling
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.state import receipts
from pipeline.state.receipts import NEVER_BUILT, Difference


class Status(enum.StrEnum):
    """The members are in order, from the worst to the best."""

    FAILED = enum.auto()
    STALE = enum.auto()
    WAITING = enum.auto()  # it needs a step that is not fresh, and has no cause of its own
    FRESH = enum.auto()
    ON_DEMAND = "on demand"


@dataclass(frozen=True)
class StepStatus:
    state: Status
    causes: tuple[str, ...] = ()  # root causes only: for a step that waits, nothing that other steps hand it
    waits_for: tuple[str, ...] = ()
    log: str | None = None  # the log of a failure


_FRESH = StepStatus(Status.FRESH)


def survey(project: Project, steps: Iterable[Step]) -> dict[str, StepStatus]:
    """These steps and all that they need."""
    causes = Causes(project)
    found: dict[str, StepStatus] = {}
    for step in project.plan.with_needs(steps):
        waits_for = tuple(need for need in project.plan.needs[step.name] if found[need] is not _FRESH)
        own = [
            each
            for each in telling(project.differences(step))
            if not (waits_for and (each == NEVER_BUILT or causes.maker(step, each)))
        ]
        if not own:
            found[step.name] = StepStatus(Status.WAITING, (), waits_for) if waits_for else _FRESH
        elif _fails_as_before(project, step, own):
            log = project.paths.log(step.name)
            shown = os.path.relpath(log) if os.path.exists(log) else None
            found[step.name] = StepStatus(Status.FAILED, causes.words(step, own), waits_for, shown)
        else:
            found[step.name] = StepStatus(Status.STALE, causes.words(step, own), waits_for)
    return found


def _fails_as_before(project: Project, step: Step, own: Sequence[Difference]) -> bool:
    receipt = receipts.read(project.paths.receipt(step.name)) if len(own) == 1 else None
    if not receipt or not receipt.failure:
        return False
    return receipt.key is not None or own[0].name == receipt.failure  # a step that was refused has no key


def worst(states: Iterable[Status]) -> Status:
    present = set(states)
    return next(state for state in Status if state in present)
