"""Brings one stale step up to date: restored if the cache has it, and run otherwise."""

import contextlib
import errno
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from modelkiln_runtime.errors import KilnError
from pipeline import receipts, tuned_keys
from pipeline.capacity import Capacity
from pipeline.digests import ABSENT, FOLDER, files_of
from pipeline.locks import locked
from pipeline.outcome import Observer, Outcome, State
from pipeline.placing import place, remove
from pipeline.plan.step import Step, Uses
from pipeline.project import Project
from pipeline.receipts import Fields
from pipeline.workers import Cancelled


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

    def __init__(self, project: Project, observer: Observer, options: Options) -> None:
        self._project, self._observer, self._options = project, observer, options
        self._capacity = Capacity(options.jobs)
        self._stopping = threading.Event()
        self._gpu = threading.Lock()

    def stop(self) -> None:
        """Steps that have not begun will not."""
        self._stopping.set()

    def update(self, step: Step) -> Outcome:
        project, fields = self._project, None
        try:
            fields = project.fields(step)
            os.makedirs(project.paths.scratch, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=project.paths.scratch, ignore_cleanup_errors=True) as folder:
                return self._update(step, fields, folder)
        except Cancelled:
            return Outcome(State.SKIPPED)
        except (KilnError, OSError) as error:
            if not self._options.keep_going:
                self.stop()
            return self._fail(step, fields, _cause(error))

    def _update(self, step: Step, fields: Fields, folder: str) -> Outcome:
        project = self._project
        outputs = {role: f"{folder}/{role}.out" for role in step.outputs}
        receipt = receipts.read(project.paths.receipt(step.name))
        may_restore = step.cached and not self._options.force and not (receipt and receipt.forgotten)
        # Whoever holds a key first builds it, and the others then find it in the cache.
        with project.cache.holding(fields.key) if step.cached else contextlib.nullcontext():
            listing = {"kernels": f"{folder}/listing"}
            if tuned_keys.is_tuned(fields) and project.cache.restore(tuned_keys.listing_key(fields), listing):
                fields = tuned_keys.narrowed(fields, listing["kernels"])
            if may_restore and (entry := project.cache.restore(fields.key, outputs)):
                state, digests, seconds = State.RESTORED, entry.outputs, entry.seconds
            else:
                state, seconds = State.BUILT, self._run(step, fields, outputs, folder)
                if edited := project.edited_since(step, fields):
                    raise KilnError(f"{edited} was changed while the step ran: run it again")
                digests = project.digests.of(outputs)
                if lacking := [role for role in outputs if digests[role] == ABSENT]:
                    raise KilnError(f"the stage ended without writing its {lacking[0]}")
                if tuned_keys.is_tuned(fields):
                    listing = {"kernels": outputs["kernels"]}
                    self._store(tuned_keys.listing_key(fields), listing, {"kernels": digests["kernels"]}, 0)
                    fields = tuned_keys.narrowed(fields, outputs["kernels"])
                if step.cached:
                    self._store(fields.key, outputs, digests, seconds)
        for role, path in step.outputs.items():
            place(outputs[role], path)
        project.digests.placed(step.outputs, digests)
        receipts.write(project.paths.receipt(step.name), fields=fields, outputs=digests, seconds=seconds)
        return Outcome(state, seconds)

    def _run(self, step: Step, fields: Fields, outputs: dict[str, str], folder: str) -> float:
        project, log = self._project, self._project.paths.log(step.name)
        inputs = project.inputs(step)
        os.mkdir(scratch := f"{folder}/scratch")
        request = {"stage": step.stage, "inputs": inputs, "digests": fields.inputs, "outputs": outputs}
        request |= {"params": step.params, "toolchain": fields.toolchain, "scratch": scratch}
        request["cache"] = str(project.cache.folder)
        with (
            self._device(step),
            self._capacity.reserved(int(step.memory * _size(inputs, fields)) if step.memory else 0),
        ):
            if self._stopping.is_set():
                raise Cancelled
            os.makedirs(os.path.dirname(log), exist_ok=True)
            remove(log)
            self._observer.started(step)
            start, timeout_s = time.monotonic(), project.registry.settings.timeout_s
            project.workers.run(
                project.launch(step.uses), request, log, timeout_s, lambda event: self._observer.heard(step, event)
            )
            return time.monotonic() - start

    @contextlib.contextmanager
    def _device(self, step: Step) -> Iterator[None]:
        """One step at a time on a GPU, also among builds in other folders."""
        target = self._project.target
        on_device = step.uses is Uses.DEVICE and not target.cross
        gpus = sorted({target.device, target.warp_device.split(":")[0]} - {"CPU"}) if on_device else []
        with contextlib.ExitStack() as stack:
            if gpus:
                stack.enter_context(self._gpu)
            for gpu in gpus:
                visible = os.environ.get(f"{gpu}_VISIBLE_DEVICES", "0").split(",")[0]
                stack.enter_context(self._project.cache.holding(f"{gpu}-{visible.replace('/', '-')}"))
            yield

    def _store(self, key: str, outputs: dict[str, str], digests: dict[str, str], seconds: float) -> None:
        cache = self._project.cache
        try:
            cache.store(key, outputs, digests, seconds)
        except OSError as error:
            self._observer.warn(f"cannot write to the cache in {cache.folder} ({error.strerror}): building without it")

    def _fail(self, step: Step, fields: Fields | None, cause: str) -> Outcome:
        paths = self._project.paths
        with contextlib.suppress(OSError):
            remove(paths.receipt(step.name))
            if step.kind != "release":  # nothing may build on what an earlier run left; a release stays as it was
                for path in step.outputs.values():
                    remove(path)
            receipts.write(paths.receipt(step.name), fields=fields, failure=cause)
        log = paths.log(step.name)
        return Outcome(State.FAILED, cause=cause, log=log if fields and os.path.exists(log) else None)


def _size(inputs: dict[str, str], fields: Fields) -> int:
    folders = [
        file for role, path in inputs.items() if fields.inputs[role] == FOLDER for _, file in files_of(role, path)
    ]
    return sum(os.path.getsize(path) for path in (*folders, *inputs.values()) if os.path.isfile(path))


def _cause(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full: free some space, and run again"
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)
