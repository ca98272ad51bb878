"""How a build ended."""

import collections
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from pipeline.execute.outcome import Outcome, State
from pipeline.plan.paths import Paths


@dataclass(frozen=True)
class FailedStep:
    task: str
    cause: str | None
    log: str | None


@dataclass(frozen=True)
class Summary:
    counts: dict[State, int]
    on_demand: list[str]  # models that were passed over
    releases: dict[str, str]  # the folder of each model whose release is up to date
    failures: list[FailedStep]

    @classmethod
    def of(cls, paths: Paths, outcomes: Mapping[str, Outcome], on_demand: Sequence[str]) -> Self:
        counts = collections.Counter(outcome.state for outcome in outcomes.values())
        folder = os.path.relpath(paths.release(""))
        released = [
            name.removeprefix("release:")
            for name, outcome in outcomes.items()
            if name.startswith("release:") and outcome.state not in (State.FAILED, State.SKIPPED)
        ]
        failures = [
            FailedStep(name, outcome.cause, outcome.log and os.path.relpath(outcome.log))
            for name, outcome in outcomes.items()
            if outcome.state is State.FAILED
        ]
        releases = {model: f"{folder}/{model}" for model in released}
        return cls({state: counts[state] for state in State}, list(on_demand), releases, failures)
