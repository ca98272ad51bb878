"""What became of a step, and who is told as a build goes on."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from pipeline.plan.step import Step
from stages.protocol.messages import Update


class State(enum.StrEnum):
    BUILT = enum.auto()
    RESTORED = enum.auto()
    FRESH = enum.auto()
    FAILED = enum.auto()
    SKIPPED = enum.auto()  # because something else failed, or the build was stopped


@dataclass(frozen=True)
class Outcome:
    state: State
    seconds: float = 0
    cause: str | None = None
    log: str | None = None


class Observer(Protocol):
    """Its methods are called from many threads."""

    def begin(self, steps: Sequence[Step], skipped_models: Sequence[str]) -> None: ...

    def started(self, step: Step) -> None: ...

    def on_update(self, step: Step, update: Update) -> None: ...

    def finished(self, step: Step, outcome: Outcome) -> None: ...

    def warn(self, text: str) -> None:
        """The same text is shown once."""

    def end(self, outcomes: Mapping[str, Outcome]) -> None: ...
