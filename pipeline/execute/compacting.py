"""Keeps the bytes of large files once under build/: equal files are links, and those that no release holds are deltas.

A release and a user's source are never linked to anything, since people edit those in place.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import cast

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import remove, replacing
from pipeline import deltas
from pipeline.cache.local import is_large, link
from pipeline.digests import files_in, files_of
from pipeline.execute.job import Job, JobResult, scratch_folder
from pipeline.plan.release_step import ReleaseStep
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.state import receipts

_PACKED_KINDS = ("prepare", "compile", "split")


class Compactor:
    """Files are unpacked before a step is updated, so no step meets a delta or replaces the base of a useful one."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._locks: dict[str, threading.Lock] = {}
        self._unpacked: dict[str, set[str]] = {}  # by model, the steps whose outputs are whole or being replaced

    @cached_property
    def _steps(self) -> dict[str, list[Step]]:
        """The steps that write under build/, by model."""
        steps = collections.defaultdict[str, list[Step]](list)
        for step in self._project.plan.steps.values():
            steps[step.model] += [] if isinstance(step, ReleaseStep) else [step]
        return steps

    @cached_property
    def _outputs(self) -> set[str]:
        return {path for steps in self._steps.values() for step in steps for path in step.outputs.values()}

    def link_equals(self, job: Job, result: JobResult) -> None:
        """Replaces each new output by a link to an equal one, in the cache or of another step."""
        project, digests = self._project, result.digests
        if result.is_cached or isinstance(job.step, ReleaseStep):
            return
        for name, path in files_in(job.outputs, digests):
            if not is_large(path) or os.stat(path).st_nlink > 1:
                continue
            known = project.digests.last_seen_at(digests[name])
            ours = (each for each in known if not self._outputs.isdisjoint([each, *map(str, Path(each).parents)]))
            for other in (project.cache.blob_path(digests[name]), *ours):
                with contextlib.suppress(OSError):  # it is gone, or on another disk
                    if self._is_whole(other, digests[name]) and os.stat(other).st_dev == os.stat(path).st_dev:
                        with replacing(path) as temporary:
                            link(other, temporary)
                        break

    def _is_whole(self, path: str, digest: str) -> bool:
        return not os.path.islink(path) and not deltas.read(path) and self._project.digests.file(path) == digest

    def _written(self, steps: Iterable[Step]) -> Iterator[tuple[str, str]]:
        """Yields the path and the digest of each file that these steps' receipts list."""
        for step in steps:
            written = receipts.written(self._project.paths.receipt(step.name))
            written = {name: digest for name, digest in written.items() if name.partition("/")[0] in step.outputs}
            yield from ((path, written[name]) for name, path in files_in(step.outputs, written))

    def _packable(self, model: str) -> list[Step]:
        return [step for step in self._steps[model] if step.kind in _PACKED_KINDS]

    @contextlib.contextmanager
    def _replacing(self, path: str) -> Iterator[str]:
        """A temporary file that a kill left inside a step's output folder would be taken for the user's own."""
        with scratch_folder(self._project) as folder:
            yield (temporary := f"{folder}/new")
            if os.path.exists(temporary):
                os.replace(temporary, path)

    def _shipped(self, model: str) -> list[str]:
        return cast(ReleaseStep, self._project.plan.steps[f"release:{model}"]).shipped

    def _concerns(self, step: Step, packed: Step) -> bool:
        """Whether `packed` must be unpacked for the step. Any diagnosis may read the prepared graphs.

        A new base leaves the old parts of no use, and they are most often replaced without ever being read.
        """
        is_read = not {*step.inputs.values()}.isdisjoint(packed.outputs.values())
        writes_a_base = not {*step.outputs.values()}.isdisjoint(self._shipped(step.model))
        return is_read or packed.kind == "prepare" or (writes_a_base and packed.kind != "split")

    def unpack(self, step: Step) -> None:
        """It goes by the disk, because a delta stands for its file in a key even when its receipt is gone."""
        with self._locks.setdefault(step.model, threading.Lock()):
            unpacked = self._unpacked.setdefault(step.model, set())
            unpacked.add(step.name)
            for packed in self._packable(step.model):
                if packed.name not in unpacked and self._concerns(step, packed):
                    self._unpack_outputs(packed)
                    unpacked.add(packed.name)

    def _unpack_outputs(self, step: Step) -> None:
        for output in step.outputs.values():
            for path in [file for _, file in files_of("", output)] if os.path.isdir(output) else [output]:
                if delta := deltas.read(path):
                    self._expand(path, delta)

    def _expand(self, path: str, delta: deltas.Delta) -> None:
        project = self._project
        with self._replacing(path) as temporary:
            if project.digests.file(path) == delta.digest:
                if not delta.expand(delta.base_of(path), temporary):
                    remove(path)
                    raise KilnError(f"{delta.base_of(path)} was changed during the build: run it again")
            elif not project.cache.copy_out(delta.digest, temporary):  # its base has changed, so its step is stale
                remove(temporary)
                remove(path)
                return
        project.digests.placed({"": path}, {"": delta.digest})

    def pack(self, model: str) -> None:
        """Call it when none of the model's steps is running or being pushed. If it fails, only space is lost."""
        with self._locks.setdefault(model, threading.Lock()):
            if not self._unpacked.pop(model, None):
                return
        shipped = tuple(f"{path}/" for path in self._shipped(model))

        def large(files: Iterable[tuple[str, str]], is_shipped: bool) -> dict[str, str]:
            chosen = ((path, digest) for path, digest in files if f"{path}/".startswith(shipped) == is_shipped)
            return {path: digest for path, digest in chosen if is_large(path) and self._is_whole(path, digest)}

        with contextlib.suppress(OSError):
            bases = large(self._written(self._steps[model]), is_shipped=True)
            left = large(self._written(self._packable(model)), is_shipped=False)
            left = {path: each for path, each in left.items() if each not in bases.values()}  # those are links
            for base_path in sorted(bases, key=os.path.getsize, reverse=True):
                if left:
                    with deltas.Base(base_path, bases[base_path]) as base:
                        left = {path: each for path, each in left.items() if not self._shrink(path, each, base)}

    def _shrink(self, path: str, digest: str, base: deltas.Base) -> bool:
        if delta := base.delta_of(path, digest):
            with self._replacing(path) as temporary:
                delta.write(temporary)
            self._project.cache.shrink(delta)
        return delta is not None
