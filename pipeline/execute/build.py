"""Brings one stale step up to date, by the first executor that can."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import locked, place, remove
from pipeline.cache.local import FORMAT_VERSION, Entry
from pipeline.execute.executors import Executors
from pipeline.execute.job import Executor, Job, Result, cause_of
from pipeline.execute.outcome import Observer, Outcome, State
from pipeline.execute.scheduling import FirstCompiles
from pipeline.plan.architecture import likely_architecture
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.state import receipts, tuned_keys
from pipeline.state.receipts import Key
from pipeline.target.fork_servers import Cancelled


@dataclass(frozen=True)
class Options:
    jobs: int
    keep_going: bool = False
    force: bool = False  # restore nothing


@contextlib.contextmanager
def exclusive(project: Project, observer: Observer) -> Iterator[None]:
    """Held by whatever changes a target's folder."""
    with locked(project.paths.lock, lambda: observer.warn("another build is using this folder: waiting for it to end")):
        remove(project.paths.scratch)  # of a build that was killed
        yield


class Build:
    """Its `update` may be called from many threads."""

    def __init__(self, project: Project, observer: Observer, options: Options, executors: Executors) -> None:
        self._project, self._observer, self._options, self._executors = project, observer, options, executors
        self._first_compiles = FirstCompiles()

    def update(self, step: Step) -> Outcome:
        project, fields = self._project, None
        try:
            fields = project.fields(step)
            os.makedirs(project.paths.scratch, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=project.paths.scratch, ignore_cleanup_errors=True) as folder:
                return self._update(self._job(step, fields, folder))
        except Cancelled:
            return Outcome(State.SKIPPED)
        except (KilnError, OSError) as error:
            if not self._options.keep_going:
                self._executors.stop()
            return self._fail(step, fields, cause_of(error))

    def share(self, step: Step, result: Result | None = None) -> None:
        """Pushes a step that is up to date, if pushing was asked for. An earlier run may not have."""
        pushes = self._executors.pushes
        receipt = receipts.read(self._project.paths.receipt(step.name)) if pushes and step.cached else None
        if pushes and receipt and receipt.fields:
            entries = [Entry(FORMAT_VERSION, receipt.fields.key, receipt.outputs, receipt.seconds)]
            entries += _listing(step, receipt.fields, receipt.outputs)
            is_new, kept = (result.state is State.BUILT, result.kept) if result else (False, ())
            pushes.add(entries, step.outputs, is_new, kept)

    def _job(self, step: Step, fields: Key, folder: str) -> Job:
        project, log = self._project, self._project.paths.log(step.name)

        def started() -> None:
            os.makedirs(os.path.dirname(log), exist_ok=True)
            remove(log)
            self._observer.started(step)

        outputs = {role: f"{folder}/{role}.out" for role in step.outputs}
        timeout_s, heard = project.registry.settings.timeout_s, partial(self._observer.heard, step)
        return Job(step, fields, project.inputs(step), outputs, folder, log, timeout_s, started, heard)

    def _update(self, job: Job) -> Outcome:
        project, step = self._project, job.step
        # Whoever holds a key first builds it, and the others then find it in the cache.
        with project.cache.holding(job.fields.key) if step.cached else contextlib.nullcontext():
            result = self._restore(job) or self._run(job)
            fields = job.fields
            if tuned_keys.is_tuned(fields):
                fields = tuned_keys.narrowed(fields, job.outputs["kernels"])
            if step.cached and not result.is_cached:
                entry = Entry(FORMAT_VERSION, fields.key, result.digests, result.seconds)
                self._store([entry, *_listing(step, fields, result.digests)], job.outputs)
        for role, path in step.outputs.items():
            place(job.outputs[role], path)
        project.digests.placed(step.outputs, result.digests)
        receipts.write(project.paths.receipt(step.name), fields=fields, outputs=result.digests, seconds=result.seconds)
        self.share(step, result)
        return Outcome(result.state, result.seconds)

    def _restore(self, job: Job) -> Result | None:
        receipt = receipts.read(self._project.paths.receipt(job.step.name))
        if not job.step.cached or self._options.force or (receipt and receipt.forgotten):
            return None
        if tuned_keys.is_tuned(job.fields):
            listing = replace(job, fields=tuned_keys.listing(job.fields), outputs={"kernels": f"{job.folder}/listing"})
            if _first(self._executors.restoring, listing):
                job = replace(job, fields=tuned_keys.narrowed(job.fields, listing.outputs["kernels"]))
        return _first(self._executors.restoring, job)

    def _run(self, job: Job) -> Result:
        with self._first_compiles.taking(likely_architecture(job.fields, job.inputs)):
            return _first(self._executors.elsewhere, job) or self._executors.here.execute(job)

    def _store(self, entries: list[Entry], outputs: dict[str, str]) -> None:
        cache = self._project.cache
        try:
            for entry in entries:
                cache.store(entry, outputs)
        except OSError as error:
            self._observer.warn(f"cannot write to the cache in {cache.folder} ({error.strerror}): building without it")

    def _fail(self, step: Step, fields: Key | None, cause: str) -> Outcome:
        paths = self._project.paths
        with contextlib.suppress(OSError):
            remove(paths.receipt(step.name))
            if step.kind != "release":  # nothing may build on what an earlier run left; a release stays as it was
                for path in step.outputs.values():
                    remove(path)
            receipts.write(paths.receipt(step.name), fields=fields, failure=cause)
        log = paths.log(step.name)
        return Outcome(State.FAILED, cause=cause, log=log if fields and os.path.exists(log) else None)


def _first(executors: list[Executor], job: Job) -> Result | None:
    return next(filter(None, (executor.execute(job) for executor in executors)), None)


def _listing(step: Step, fields: Key, digests: dict[str, str]) -> list[Entry]:
    """The entry by which a tuned step's key is narrowed before the step is looked for."""
    if "tuning" not in step.params:
        return []
    return [Entry(FORMAT_VERSION, tuned_keys.listing(fields).key, {"kernels": digests["kernels"]}, 0.0)]
