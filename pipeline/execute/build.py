"""The build loop. A step is fresh, or else it is restored, or else it runs; a receipt then records it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from modelkiln_runtime.comma import state as comma
from modelkiln_runtime.errors import DISK_FULL, KilnError
from modelkiln_runtime.files import locked, remove
from pipeline.digests import files_in
from pipeline.execute.caching import StepCaching
from pipeline.execute.compacting import Compactor
from pipeline.execute.diagnosing import Diagnoser
from pipeline.execute.executors import Executors
from pipeline.execute.interrupts import UninterruptedWrites
from pipeline.execute.job import Job, JobResult, first_result, no_room_in, scratch_folder
from pipeline.execute.outcome import Observer, Outcome, State
from pipeline.execute.placing import OutputPlacer
from pipeline.execute.scheduling import AffinityGates
from pipeline.execute.tuning import Tuner
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.state import receipts
from pipeline.state.key import Key
from pipeline.target.fork_servers import Cancelled
from stages.protocol.messages import Note, Update


@dataclass(frozen=True)
class BuildOptions:
    jobs: int  # how many steps run at once on this machine
    keep_going: bool = False
    force: bool = False  # restore nothing
    single: bool = False  # the steps that the chosen ones need are skipped


@contextlib.contextmanager
def exclusive(project: Project, observer: Observer) -> Iterator[None]:
    """Whatever changes a target's folder holds this lock."""
    with locked(project.paths.lock, lambda: observer.warn("another build is using this folder: waiting for it to end")):
        remove(project.paths.scratch)  # a build that was killed leaves it behind
        yield


class Build:
    """Its methods may be called from many threads."""

    def __init__(self, project: Project, observer: Observer, options: BuildOptions, executors: Executors) -> None:
        self._project, self._observer, self._options, self._executors = project, observer, options, executors
        self._caching = StepCaching(project, executors, observer.warn)
        self.compactor = Compactor(project)
        self._placer = OutputPlacer(project, skips_dependencies=options.single)
        self._diagnoser = Diagnoser(project, observer, self._run)
        self._tuner = Tuner(project, self._produce)
        self._gates, self._writes = AffinityGates(project.servers), UninterruptedWrites()
        self._ranks = {name: rank for rank, name in enumerate(project.plan.steps)}
        self._first_said_by: dict[str, str] = {}  # the step, for each shortfall, so that a build says it once

    def close(self) -> None:
        self._writes.close()

    def take_if_fresh(self, step: Step) -> bool:
        """Returns whether the step needs no update."""
        is_fresh = not self._options.force and self._project.is_fresh(step) and not self._placer.stale_dependency(step)
        if is_fresh:
            self._caching.push(step)
        return is_fresh

    def update(self, step: Step) -> Outcome:
        key = None
        try:
            if step.name in self._project.plan.steps:
                self.compactor.unpack(step)
            key = self._project.key(step)
            with scratch_folder(self._project) as folder:
                return self._update(self._job(step, key, folder))
        except Cancelled:
            return Outcome(State.SKIPPED)
        except (KilnError, OSError) as error:
            cause = self._diagnoser.explain(step, error)
            if not self._options.keep_going:
                self._executors.stop()
            return self._fail(step, key, cause)

    def _job(self, step: Step, key: Key, folder: str) -> Job:
        log = self._project.paths.log(step.name)

        def started() -> None:
            os.makedirs(os.path.dirname(log), exist_ok=True)
            remove(log)
            self._observer.started(step)

        job = Job.of(self._project, step, key, folder)
        return replace(job, log=log, started=started, on_update=partial(self._observer.on_update, step))

    def _update(self, job: Job) -> Outcome:
        project, step = self._project, job.step
        comma.check_room((job.folder, project.cache.folder), lambda: comma.WRITTEN_PER_INPUT_BYTE * job.input_bytes())
        with self._caching.holding(job):
            result = (None if self._options.force else self._restore(job)) or self._run(job)
            key = job.final_key()
            with self._writes.writing():
                self.compactor.link_equals(job, result)
                self._caching.store(job, result)
        with self._writes.writing():
            self._placer.place(job)
            project.digests.placed(step.outputs, result.digests)
            receipt = project.paths.receipt(step.name)
            files = project.paths.build(step.model).names_of(path for _, path in files_in(step.outputs, result.digests))
            how = {"seconds": result.seconds, "provisional": result.provisional, "cache_files": result.cache_files}
            receipts.write(receipt, key=key, outputs=result.digests, files=files, notes=result.notes, **how)
        for line in step.params.shortfalls():
            if self._first_said_by.setdefault(line, step.name) == step.name:
                job.on_update(Note(line))
        if result.provisional:
            job.on_update(Note(f"{result.provisional}; the next build runs this step again"))
        self._caching.push(step, result)
        return Outcome(result.state, result.seconds)

    def _produce(self, job: Job) -> JobResult:
        """Serves a job that is no task, and so gets no receipt."""
        with self._caching.holding(job):
            result = self._caching.restore(job) or self._run(job)
            with self._writes.writing():
                self._caching.store(job, result)
        return result

    def _restore(self, job: Job) -> JobResult | None:
        if result := self._caching.restore(job):
            for text in result.notes:
                job.on_update(Note(text))
        return result

    def _run(self, job: Job) -> JobResult:
        notes, show, inputs = dict[str, None](), job.on_update, job.step.inputs.values()

        def on_update(update: Update) -> None:
            # A note that names an input's path would not hold in another project, which may restore these outputs.
            if isinstance(update, Note) and update.is_of_stage and not any(path in update.text for path in inputs):
                notes[update.text] = None
            show(update)

        job = replace(job, affinity=job.step.affinity(), rank=self._ranks.get(job.step.name, 0), on_update=on_update)
        with self._executors.expecting(job), self._gates.passed(job.affinity):
            result = first_result((self._tuner, *self._executors.elsewhere), job) or self._executors.here.execute(job)
        return replace(result, notes=tuple(notes))

    def _fail(self, step: Step, key: Key | None, cause: str) -> Outcome:
        paths = self._project.paths
        if cause == DISK_FULL:
            cause = no_room_in(paths.folder, self._project.cache.folder, tempfile.gettempdir())
        with contextlib.suppress(OSError):
            self._placer.discard(step)
            receipts.write(paths.receipt(step.name), key=key, failure=cause)
        log = paths.log(step.name)
        return Outcome(State.FAILED, cause=cause, log=log if key and os.path.exists(log) else None)
