"""Takes steps' outputs from the caches, and gives them to the caches.

A tuned step is stored under its narrowed key, beside a second entry that lists its kernels. See pipeline/state/key.py.
"""

import contextlib
from contextlib import AbstractContextManager
from dataclasses import replace

from pipeline.cache.local import FORMAT_VERSION, CacheEntry
from pipeline.execute.executors import Executors
from pipeline.execute.job import Job, JobResult, Warn, first_result
from pipeline.execute.outcome import State
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.state import receipts
from pipeline.state.key import Key


class StepCaching:
    def __init__(self, project: Project, executors: Executors, warn: Warn) -> None:
        self._project, self._executors, self._warn = project, executors, warn

    def holding(self, job: Job) -> AbstractContextManager[object]:
        """Whoever holds a key first builds it, and the others then find it in the cache."""
        return self._project.cache.holding(job.key.digest) if job.step.params.cached else contextlib.nullcontext()

    def restore(self, job: Job) -> JobResult | None:
        receipt = receipts.read(self._project.paths.receipt(job.step.name))
        if not job.step.params.cached or (receipt and receipt.forgotten):
            return None
        if output := job.step.kernel_list:
            listing = replace(job, key=job.key.of_kernel_list(), outputs={output: f"{job.folder}/kernel_list"})
            if job.key.tuning and first_result(self._executors.restoring, listing):
                job = replace(job, key=job.key.narrowed(listing.outputs[output]))
        return first_result(self._executors.restoring, job)

    def store(self, job: Job, result: JobResult) -> None:
        if not job.step.params.cached or result.is_cached or result.provisional:
            return
        cache, entries = self._project.cache, _entries(job.step, job.final_key(), result.digests, result)
        try:
            for entry in entries:
                cache.store(entry, job.outputs)
        except OSError as error:
            self._warn(f"cannot write to the cache in {cache.folder} ({error.strerror}): building without it")

    def push(self, step: Step, result: JobResult | None = None) -> None:
        """Pushes a step that is up to date, if pushing was asked for. With no `result`, an earlier build ran it."""
        is_private = step.params.holds_footage and not self._project.registry.settings.cache.push_footage
        pushes = None if is_private else self._executors.pushes
        receipt = receipts.read(self._project.paths.receipt(step.name)) if pushes and step.params.cached else None
        if pushes and receipt and receipt.key and not receipt.provisional:
            is_new = bool(result and result.state is State.BUILT)
            cache_files = receipt.cache_files if is_new else ()
            pushes.add(_entries(step, receipt.key, receipt.outputs, receipt), step.outputs, is_new, cache_files)


def _entries(step: Step, key: Key, digests: dict[str, str], run: JobResult | receipts.Receipt) -> list[CacheEntry]:
    entries = [CacheEntry(FORMAT_VERSION, key.digest, digests, run.seconds, run.cache_files, run.notes)]
    if output := step.kernel_list:
        entries.append(CacheEntry(FORMAT_VERSION, key.of_kernel_list().digest, {output: digests[output]}, 0.0))
    return entries
