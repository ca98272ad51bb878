"""Serves a job from the local cache, or from the remote one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.outcome import State
from pipeline.project import Project
from pipeline.ways.job import Job, Served

if TYPE_CHECKING:
    from pipeline.remote.cache import RemoteCache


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
