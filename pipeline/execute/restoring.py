"""Serves a job from the local cache, or from the remote one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.execute.job import Job, Served
from pipeline.execute.outcome import State
from pipeline.project import Project

if TYPE_CHECKING:
    from pipeline.cache.remote import RemoteCache


@dataclass(frozen=True)
class FromCache:
    project: Project

    def serve(self, job: Job) -> Served | None:
        entry = self.project.cache.restore(job.fields.key, job.outputs)
        return Served(State.RESTORED, entry.outputs, entry.seconds, is_cached=True) if entry else None


@dataclass(frozen=True)
class FromRemote:
    remote: "RemoteCache"

    def serve(self, job: Job) -> Served | None:
        entry = self.remote.restore(job.fields.key, job.outputs)
        return Served(State.RESTORED, entry.outputs, entry.seconds) if entry else None
