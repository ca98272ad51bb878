"""How far a build has come, with each step weighed by the time that it is expected to take."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.execute.outcome import Outcome, State
from pipeline.explain.forecast import forecast
from pipeline.plan.step import Step
from pipeline.project import Project
from stages.protocol.messages import Progress

_LEAST_S = 0.05
_SETTLING_S = 10  # this much of the build's own pace counts as much as the earlier timings
_NEARLY = 0.95  # the most of a step that counts as done while it runs


@dataclass
class Running:
    since: float = field(default_factory=time.monotonic)
    count: Progress | None = None


class Estimate:
    """The forecast waits for the first step that is not fresh, so a run with nothing to do never pays for it."""

    def __init__(self, project: Project, jobs: int, force: bool) -> None:
        self._project, self._jobs, self._force = project, jobs, force
        self._lock = threading.Lock()
        self._unfinished: dict[str, Step] = {}
        self._left: dict[str, float] | None = None  # the weight of each step that is still expected
        self._running: dict[str, Running] = {}
        self._timed = False
        self._done, self._done_steps, self._fraction, self._start = 0.0, 0, 0.0, time.monotonic()

    def begin(self, steps: Sequence[Step]) -> None:
        self._unfinished = {step.name: step for step in steps}

    def started(self, step: Step) -> None:
        with self._lock:
            self._weights().setdefault(step.name, step.params.typical_s)
            self._running[step.name] = Running()

    def counted(self, step: Step, count: Progress) -> None:
        with self._lock:
            if running := self._running.get(step.name):
                running.count = count

    def finished(self, step: Step, outcome: Outcome) -> None:
        with self._lock:
            self._unfinished.pop(step.name, None)
            self._running.pop(step.name, None)
            if outcome.state is not State.FRESH or self._left is not None:
                weight = self._weights().pop(step.name, 0)
                self._done += weight if outcome.state is State.BUILT else min(weight, _LEAST_S)
                self._done_steps += outcome.state is not State.FRESH

    def running(self) -> dict[str, Running]:
        with self._lock:
            return dict(self._running)

    def steps(self) -> tuple[int, int]:
        """Returns what is done, and what is expected in all."""
        return self._done_steps, self._done_steps + len(self._left or ())

    def fraction(self) -> float:
        """It never falls, though the estimates change."""
        with self._lock:
            done, left = self._work()
            self._fraction = max(self._fraction, done / (done + left) if left else 0)
            return self._fraction

    def seconds_left(self) -> float | None:
        with self._lock:
            done, left = self._work()
        elapsed = time.monotonic() - self._start
        if not self._timed and elapsed < _SETTLING_S / 2:
            return None
        at_once = max(1, min(self._jobs, len(self._left or ())))
        return left * (elapsed + _SETTLING_S) / (done + _SETTLING_S * at_once)

    def _weights(self) -> dict[str, float]:
        if self._left is None:
            expected = forecast(self._project, list(self._unfinished.values()), self._force)
            self._timed = all(each.seconds is not None for each in expected.values())
            self._left = {
                name: self._unfinished[name].params.typical_s if each.seconds is None else max(each.seconds, _LEAST_S)
                for name, each in expected.items()
            }
        return self._left

    def _work(self) -> tuple[float, float]:
        left, under_way = self._left or {}, 0.0
        for name, running in self._running.items():
            count = running.count
            share = (
                count.done / count.total if count and count.total else (time.monotonic() - running.since) / left[name]
            )
            under_way += left[name] * min(share, _NEARLY)
        return self._done + under_way, sum(left.values()) - under_way
