"""tune:<model>, where our own options do not apply: builds variants, and keeps the fastest that validates.

Each variant differs from the best so far in one thing. Its result is saved at once, so a later run goes on from there.
"""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from modelkiln_runtime.errors import DISK_FULL, KilnError
from modelkiln_runtime.files import place, remove
from pipeline.execute.job import Job, JobResult, scratch_folder
from pipeline.execute.outcome import State
from pipeline.plan.paths import BuildPaths
from pipeline.plan.step import Step
from pipeline.plan.switches import switches
from pipeline.plan.tune_step import Trial, TuneStep, choose_variant
from pipeline.project import Project
from stages.protocol import tuning_file
from stages.protocol.capabilities import Capability
from stages.protocol.failures import StageFailed
from stages.protocol.messages import Note, Progress, Update
from stages.protocol.tune import TimeVariant, VariantTime
from stages.protocol.tuning_file import FAILED, KEPT, LATE, SEARCH, SLOWER, History
from stages.protocol.variant import Variant

_WINS, _MOST_ROUNDS = 4, 5  # of two equal builds, a given one has the four best of ten times once in 42
_LEAST_GAIN, _HOPELESS = 1.03, 1.25
_ENDING_S = 3  # what a search may need to end by itself, once its time is up


class _OutOfTime(Exception):
    pass


class Tuner:
    """An executor. `produce` restores a job's outputs, or else runs it on whichever machine suits it."""

    def __init__(self, project: Project, produce: Callable[[Job], JobResult]) -> None:
        self._project, self._produce = project, produce
        self._one_at_a_time = threading.Lock()  # the next model may have the same architecture

    def execute(self, job: Job) -> JobResult | None:
        if not isinstance(step := job.step, TuneStep):
            return None
        has_own_options = self._project.target.device == "CPU" and step.units.optimizing.is_on
        if has_own_options and Capability.TUNING in step.params.capabilities.read():
            return None
        with self._one_at_a_time:
            job.started()
            start = time.monotonic()
            _Tuning(self._project, self._produce, job, step).run()
        return JobResult(State.BUILT, {}, time.monotonic() - start)


@dataclass
class Timings:
    """One build's times so far, each from a process of its own."""

    measure: Callable[[], VariantTime]
    ms: list[float] = field(default_factory=list)
    kernels: str | None = None

    def add(self) -> None:
        found = self.measure()
        self.ms.append(found.ms)
        self.kernels = found.kernels


def compare(best: Timings, other: Timings) -> tuple[bool, str]:
    """Says whether the other wins beyond the noise, with a remark. Taking turns lets a busy spell hit both.

    Noise only ever adds, so the other must several times beat the fastest that the best has ever been.
    """
    for count in range(1, _MOST_ROUNDS + 1):
        for each in (best, other) if count % 2 else (other, best):
            each.add()
        if other.kernels and other.kernels == best.kernels:
            return False, "it gives the same kernels"
        wins = sum(ms * _LEAST_GAIN < min(best.ms) for ms in other.ms)
        if wins >= _WINS or count - wins > _MOST_ROUNDS - _WINS or min(other.ms) > _HOPELESS * max(best.ms):
            break
    noise = ", within the noise" if wins < _WINS and min(other.ms) < min(best.ms) else ""
    return wins >= _WINS, f"{min(best.ms):.3g} -> {min(other.ms):.3g} ms{noise}"


class _Tuning:
    """One model's turn."""

    def __init__(self, project: Project, produce: Callable[[Job], JobResult], job: Job, step: TuneStep) -> None:
        self._project, self._produce, self._job, self._step = project, produce, job, step
        self._deadline, self._file = time.monotonic() + step.params.seconds, Path(step.params.file)
        self._folders = (BuildPaths(f"{job.folder}/{number}") for number in itertools.count())
        self._subject = ""
        self._best: Trial | None = None
        self._best_times = Timings(self._time_best)
        self._trial_s = 0.0  # the longest that a variant has taken to build and time
        self._gain = 1.0

    def run(self) -> None:
        with contextlib.suppress(_OutOfTime):
            choosing = choose_variant(self._step.units, next(self._folders))
            self._run([Step(self._step.name, choosing)])
            self._subject = choosing.chosen.read().subject
            self._try_variants()
        faster = f"a frame is {self._gain:.2f} times as fast as before" if self._gain > 1 else "nothing new was faster"
        is_done = not (self._untried() or self._has_search_left() or self._has_unproven_options())
        rest = f"all variants are in {self._file.name}" if is_done else "run it again to go on, or with more `minutes`"
        self._job.on_update(Note(f"{faster}; {rest}"))

    def _try_variants(self) -> None:
        if self._has_unproven_options():
            self._try(SEARCH)
        for each in self._untried():
            if self._has_search_left() and self._left() < self._step.params.seconds / 2:
                break
            if each not in self._history().tried:
                self._try(each)
        if self._has_search_left():
            self._search()
        if self._has_unproven_options():
            self._try(SEARCH)
        for each in self._untried():
            self._try(each)

    def _history(self) -> History:
        takes_ours = self._project.target.entry.optimize is not False
        stored = tuning_file.read(self._file, self._step.params.target, takes_ours)
        return stored.subjects.get(self._subject, History())

    def _untried(self) -> list[str]:
        """Those that did not finish in an earlier run come last, or one that hangs would hold up the rest for good."""
        tried, step = self._history().tried, self._step
        offered = switches(
            step.units.optimizing, step.params.capabilities.read(), Path(self._project.toolchains.package)
        )
        return sorted((each for each in offered if tried.get(each, LATE) == LATE), key=tried.__contains__)

    def _has_search_left(self) -> bool:
        allowed, target = self._step.params.capabilities.read(), self._project.target
        can_search = Capability.KERNEL_SEARCH in allowed and Capability.KERNEL_TIMES in allowed
        searches_by_itself = target.is_on("BEAM") or target.is_on("JITBEAM")
        return can_search and not searches_by_itself and not self._history().is_search_finished

    def _has_unproven_options(self) -> bool:
        history = self._history()
        return bool(history.unproven) and history.tried.get(SEARCH, LATE) == LATE

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _search(self) -> None:
        """It leaves time to try what it finds."""
        trial = self._best_so_far()
        left = self._left()
        seconds = left - min(max(2 * self._trial_s, left / 4), left / 2)
        tuning_file.allow_subjects(self._file)
        try:
            self._run([self._step.search(trial, self._subject, seconds)], seconds + _ENDING_S)
        except StageFailed as error:
            if left - self._left() < seconds:  # otherwise it was ended for overrunning
                self._job.on_update(Note(f"tinygrad's search ended early: {error}"))

    def _try(self, switched: str) -> None:
        best, start = self._best_so_far(), time.monotonic()
        self._job.on_update(Note(f"trying {switched}"))
        trial = self._trial(self._history().with_switches(switched))
        try:
            verdict, remark = self._judge(best, trial)
        except _OutOfTime:
            if time.monotonic() - start > self._step.params.seconds / 2:
                self._record(LATE, switched, f"it was ended after {time.monotonic() - start:.0f} s")
            raise
        except StageFailed as error:
            if str(error) == DISK_FULL:
                raise
            # A process that was killed shows nothing about the variant, so a later run tries it again.
            verdict, remark = LATE if error.failure.is_passing else FAILED, f"{error!s:.200}"
        self._record(verdict, switched, remark)
        self._best, loser = (trial, best) if verdict == KEPT else (best, trial)
        remove(loser.folder.folder)

    def _judge(self, best: Trial, trial: Trial) -> tuple[str, str]:
        """Only a variant that wins is validated, and it must pass all that a build would."""
        start = time.monotonic()
        self._run(trial.building)
        if self._project.digests.of(trial.timing.inputs) == self._project.digests.of(best.timing.inputs):
            return SLOWER, "it gives the same files"
        wins, remark = compare(self._best_times, times := Timings(lambda: self._time(trial)))
        self._trial_s = max(self._trial_s, time.monotonic() - start)
        if wins:
            self._run(trial.checking)
            self._gain *= min(self._best_times.ms) / min(times.ms)
            self._best_times = replace(times, measure=self._time_best)
        return KEPT if wins else SLOWER, remark

    def _record(self, verdict: str, switched: str, remark: str) -> None:
        tuning_file.add_result(self._file, self._step.params.target, self._subject, f"{verdict} {switched}", remark)
        self._job.on_update(Note(f"{verdict} {switched}: {remark}"))

    def _trial(self, variant: Variant) -> Trial:
        trial = self._step.trial(variant, next(self._folders))
        trial.folder.variant.graph.path.parent.mkdir(parents=True)
        trial.folder.variant.write(variant)
        return trial

    def _best_so_far(self) -> Trial:
        if not self._best:
            self._best = self._trial(self._history().variant)
            self._trial_s = self._run(self._best.building)
        return self._best

    def _time(self, trial: Trial) -> VariantTime:
        self._run([trial.timing])
        return cast(TimeVariant, trial.timing.params).time.read()

    def _time_best(self) -> VariantTime:
        try:
            return self._time(self._best_so_far())
        except StageFailed as error:  # the variant on trial is not to blame
            raise KilnError(f"the model cannot be timed as it is: {error}") from None

    def _run(self, steps: Iterable[Step], ends_in_s: float | None = None) -> float:
        """Gives the seconds that the stages took, whenever they ran. One that is running at the deadline is ended.

        `ends_in_s` takes the place of the registry's `timeout_s`.
        """
        seconds = 0.0
        for step in steps:
            with scratch_folder(self._project) as folder:
                job = Job.of(self._project, step, self._project.key(step), folder)
                if self._left() <= 0:
                    raise _OutOfTime
                job = replace(job, log=self._job.log, on_update=self._show, deadline=self._deadline)
                if ends_in_s is not None:
                    job = replace(job, timeout_s=math.inf, deadline=min(job.deadline, time.monotonic() + ends_in_s))
                try:
                    seconds += self._produce(job).seconds
                except StageFailed:
                    if self._left() <= 0:
                        raise _OutOfTime from None
                    raise
                for role, path in step.outputs.items():
                    place(job.outputs[role], path)
        return seconds

    def _show(self, update: Update) -> None:
        """A stage's notes are about a variant that may never be used."""
        if isinstance(update, Progress):
            self._job.on_update(update)
