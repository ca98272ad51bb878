"""Brings one stale step up to date, by the first executor that can."""

import contextlib
import itertools
import os
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from modelkiln_runtime.comma import state as comma
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import locked, place, remove
from pipeline import own_files
from pipeline.cache.local import FORMAT_VERSION, Entry
from pipeline.execute.executors import Executors
from pipeline.execute.job import Executor, Job, Result, cause_of
from pipeline.execute.outcome import Observer, Outcome, State
from pipeline.execute.scheduling import AffinityGates
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.state import receipts
from pipeline.state.key import Key
from pipeline.target.fork_servers import Cancelled
from stages.protocol.failures import StageFailed, StageFailure
from stages.protocol.messages import Note
from stages.protocol.params import Params

DIAGNOSE = "MODELKILN_DIAGNOSE"
_MOST_DIAGNOSES = 3  # in one build


@dataclass(frozen=True)
class BuildOptions:
    jobs: int  # how many steps run at once on this machine
    keep_going: bool = False
    force: bool = False  # restore nothing
    single: bool = False  # the steps that the chosen ones need are skipped


@contextlib.contextmanager
def exclusive(project: Project, observer: Observer) -> Iterator[None]:
    """Held by whatever changes a target's folder."""
    with locked(project.paths.lock, lambda: observer.warn("another build is using this folder: waiting for it to end")):
        remove(project.paths.scratch)  # of a build that was killed
        yield


class Build:
    """Its `update` may be called from many threads."""

    def __init__(self, project: Project, observer: Observer, options: BuildOptions, executors: Executors) -> None:
        self._project, self._observer, self._options, self._executors = project, observer, options, executors
        self._gates, self._diagnoses = AffinityGates(project.servers), itertools.count()
        self._keepers: set[int] = set()  # the threads that are storing or placing outputs
        self._changed, self._is_closed = threading.Condition(), False

    def close(self) -> None:
        """Waits for the outputs that are being kept, and keeps no more. A further Ctrl-C cannot cut that short.

        doit's threads outlive an interrupt. Python removes their scratch folders as it exits, as does the next build,
        and would empty a folder that was swapped in meanwhile in its new place.
        """
        while True:
            with contextlib.suppress(KeyboardInterrupt), self._changed:
                self._is_closed = True
                self._changed.wait_for(lambda: self._keepers <= {threading.get_ident()})
                return

    @contextlib.contextmanager
    def _keeping(self) -> Iterator[None]:
        with self._changed:
            if self._is_closed:
                raise Cancelled
            self._keepers.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._keepers.remove(threading.get_ident())
                self._changed.notify_all()

    def update(self, step: Step) -> Outcome:
        project, key = self._project, None
        try:
            key = project.key(step)
            os.makedirs(project.paths.scratch, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=project.paths.scratch, ignore_cleanup_errors=True) as folder:
                return self._update(self._job(step, key, folder))
        except Cancelled:
            return Outcome(State.SKIPPED)
        except (KilnError, OSError) as error:
            cause = self._diagnosed(step, error.failure) if isinstance(error, StageFailed) else cause_of(error)
            if not self._options.keep_going:
                self._executors.stop()
            return self._fail(step, key, cause)

    def share(self, step: Step, result: Result | None = None) -> None:
        """Pushes a step that is up to date, if pushing was asked for. An earlier run may not have."""
        pushes = self._executors.pushes
        receipt = receipts.read(self._project.paths.receipt(step.name)) if pushes and step.params.cached else None
        if pushes and receipt and receipt.key and not receipt.provisional:
            entries = [Entry(FORMAT_VERSION, receipt.key.digest, receipt.outputs, receipt.seconds)]
            entries += _listing(step, receipt.key, receipt.outputs)
            is_new, kept = (result.state is State.BUILT, result.kept) if result else (False, ())
            pushes.add(entries, step.outputs, is_new, kept)

    def _job(self, step: Step, key: Key, folder: str) -> Job:
        project, log = self._project, self._project.paths.log(step.name)

        def started() -> None:
            os.makedirs(os.path.dirname(log), exist_ok=True)
            remove(log)
            self._observer.started(step)

        outputs = {name: f"{folder}/{index}.out" for index, name in enumerate(step.outputs)}
        timeout_s, heard = project.registry.settings.timeout_s, partial(self._observer.heard, step)
        return Job(step.on_disk(project.digests), key, outputs, folder, log, timeout_s, started, heard)

    def _update(self, job: Job) -> Outcome:
        project, step = self._project, job.step
        comma.check_room((job.folder, project.cache.folder), lambda: comma.WRITTEN_PER_INPUT_BYTE * job.input_bytes())
        # Whoever holds a key first builds it, and the others then find it in the cache.
        with project.cache.holding(job.key.digest) if step.params.cached else contextlib.nullcontext():
            result = self._restore(job) or self._run(job)
            # A tuned compile has now told its kernels, and depends on no other kernel's tuning.
            key = job.key.narrowed(job.outputs[step.kernel_list]) if step.kernel_list else job.key
            if step.params.cached and not result.is_cached and not result.provisional:
                entry = Entry(FORMAT_VERSION, key.digest, result.digests, result.seconds)
                with self._keeping():
                    self._store([entry, *_listing(step, key, result.digests)], job.outputs)
        with self._keeping():
            (self._ship if step.ships else self._place)(step, job.outputs)
            project.digests.placed(step.outputs, result.digests)
            receipts.write(
                project.paths.receipt(step.name),
                key=key,
                outputs=result.digests,
                seconds=result.seconds,
                provisional=result.provisional,
            )
        if result.provisional:
            job.heard(Note(f"{result.provisional}; the next build runs this step again"))
        self.share(step, result)
        return Outcome(result.state, result.seconds)

    def _place(self, step: Step, outputs: dict[str, str]) -> None:
        """Later steps would take any other file in a folder for a part of it."""
        for role, path in step.outputs.items():
            if os.path.isdir(path) or os.path.islink(path):
                own = self._project.written_by(step, path) | own_files.names_in(outputs[role])
                if others := own_files.others_at(path, own):
                    raise own_files.in_the_way(others[0], "this step's output")
        for role, path in step.outputs.items():
            place(outputs[role], path)

    def _ship(self, step: Step, outputs: dict[str, str]) -> None:
        if skipped := self.stale_need(step):
            raise KilnError(f"{skipped} is stale: build again, without skipping steps")
        ((role, path),) = step.outputs.items()
        kept = own_files.to_keep(outputs[role], path, self._project.written_by(step, path))
        if step.before_placing:
            step.before_placing(outputs)
        own_files.swap_in(outputs[role], path, kept)
        if shown := [name for name in kept if not name.startswith(".")]:
            self._observer.heard(step, Note(f"kept what is no part of the release: {', '.join(shown)}"))

    def stale_need(self, step: Step) -> str | None:
        """A skipped step that keeps this one from shipping: the settings that it would name are not what was built."""
        needs = self._project.plan.with_needs([step]) if step.ships and self._options.single else []
        return next((need.name for need in needs if need.name != step.name and not self._project.is_fresh(need)), None)

    def _restore(self, job: Job) -> Result | None:
        receipt = receipts.read(self._project.paths.receipt(job.step.name))
        if not job.step.params.cached or self._options.force or (receipt and receipt.forgotten):
            return None
        if output := job.step.kernel_list:
            listing = replace(job, key=job.key.of_kernel_list(), outputs={output: f"{job.folder}/kernel_list"})
            if job.key.tuning and _first(self._executors.restoring, listing):
                job = replace(job, key=job.key.narrowed(listing.outputs[output]))
        return _first(self._executors.restoring, job)

    def _run(self, job: Job) -> Result:
        job = replace(job, affinity=job.step.affinity and job.step.affinity())
        with self._gates.passed(job.affinity):
            return _first(self._executors.elsewhere, job) or self._executors.here.execute(job)

    def _store(self, entries: list[Entry], outputs: dict[str, str]) -> None:
        cache = self._project.cache
        try:
            for entry in entries:
                cache.store(entry, outputs)
        except OSError as error:
            self._observer.warn(f"cannot write to the cache in {cache.folder} ({error.strerror}): building without it")

    def _diagnosed(self, step: Step, failure: StageFailure) -> str:
        """A search costs several compiles, and a bad tinygrad fails every model alike, so only a few get one."""
        cause = failure.cause
        if not step.diagnosis or not step.diagnosis.applies_to(failure) or os.environ.get(DIAGNOSE) == "0":
            return cause
        if next(self._diagnoses) >= _MOST_DIAGNOSES:
            return f"{cause}. Run this task alone to have the node named"
        self._observer.heard(step, Note(f"looking for the node behind this: {cause}"))
        try:
            with tempfile.TemporaryDirectory(dir=self._project.paths.scratch, ignore_cleanup_errors=True) as folder:
                return f"{cause}. {step.diagnosis.find(failure, folder, partial(self._run_aside, step, folder))}"
        except Cancelled:
            return cause
        except (KilnError, OSError) as error:
            return f"{cause}. The search for the node failed: {cause_of(error)}"

    def _run_aside(self, failed: Step, parent: str, params: Params) -> None:
        step = Step(failed.name, params)
        with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
            job = self._job(step, self._project.key(step), folder)
            self._run(replace(job, log=f"{folder}/log", started=lambda: None, heard=lambda update: None))
            for role, path in step.outputs.items():
                place(job.outputs[role], path)

    def _fail(self, step: Step, key: Key | None, cause: str) -> Outcome:
        paths = self._project.paths
        with contextlib.suppress(OSError):
            own = {path: self._project.written_by(step, path) for path in step.outputs.values() if not step.ships}
            remove(paths.receipt(step.name))
            for path, names in own.items():  # nothing may build on what an earlier run left
                own_files.remove_own(path, names)
            receipts.write(paths.receipt(step.name), key=key, failure=cause)
        log = paths.log(step.name)
        return Outcome(State.FAILED, cause=cause, log=log if key and os.path.exists(log) else None)


def _first(executors: list[Executor], job: Job) -> Result | None:
    return next(filter(None, (executor.execute(job) for executor in executors)), None)


def _listing(step: Step, key: Key, digests: dict[str, str]) -> list[Entry]:
    """The entry by which a tuned step's key is narrowed before the step is looked for."""
    if not (output := step.kernel_list):
        return []
    return [Entry(FORMAT_VERSION, key.of_kernel_list().digest, {output: digests[output]}, 0.0)]
