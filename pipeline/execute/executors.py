"""The executors of one build, in the order in which they are tried: the caches, another machine, and this one."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from modelkiln_runtime.errors import KilnError
from pipeline.cache import settings as remote_settings
from pipeline.cache.local import CacheEntry
from pipeline.execute.job import Executor, Job, JobResult, Machine, Warn
from pipeline.execute.local import LocalExecutor, gpus_of
from pipeline.execute.outcome import State
from pipeline.execute.scheduling import Capacity
from pipeline.plan.step import Step
from pipeline.project import Project
from stages.protocol.params import Uses

if TYPE_CHECKING:
    from pipeline.cache.remote import Pushes, RemoteCache
    from pipeline.ssh.device import SshDevice


def _restored(entry: CacheEntry, is_cached: bool) -> JobResult:
    return JobResult(State.RESTORED, entry.outputs, entry.seconds, is_cached, entry.cache_files, notes=entry.notes)


@dataclass(frozen=True)
class FromCache:
    project: Project

    def execute(self, job: Job) -> JobResult | None:
        entry = self.project.cache.restore(job.key.digest, job.outputs)
        return _restored(entry, is_cached=True) if entry else None


@dataclass(frozen=True)
class FromRemote:
    remote: "RemoteCache"

    def execute(self, job: Job) -> JobResult | None:
        entry = self.remote.restore(job.key.digest, job.outputs)
        return _restored(entry, is_cached=False) if entry else None


class Executors:
    """What is shared between machines is imported only where it is asked for."""

    def __init__(self, project: Project, jobs: int, warn: Warn, steps: Sequence[Step] = ()) -> None:
        """`steps` are those of the build, where they are known beforehand."""
        self._project, self._warn = project, warn
        self.stopping, self._closing = threading.Event(), contextlib.ExitStack()
        self.restoring: list[Executor] = [FromCache(project)]
        self.elsewhere: list[Executor] = []
        self.pushes: Pushes | None = None
        self.slots = jobs  # how many stages can run at once
        settings, address = remote_settings.read(project.registry), project.variables.cluster
        if project.device and not project.target.cross:
            self._use_ssh(project.device, steps)
        if address:
            settings = remote_settings.for_cluster(address, settings)
        self.remote = self._use_remote(settings) if settings else None
        capacity, gpus = Capacity(jobs, idle_bytes=project.servers.idle_bytes), gpus_of(project, project.servers, warn)
        self._closing.callback(gpus.close)
        self.here = LocalExecutor(project, project.servers, capacity, gpus, self.remote, self.stopping)
        self.has_one_device_process = bool(
            self.elsewhere or (project.target.gpus and not gpus.is_shared and not address)
        )

    def _use_remote(self, settings: remote_settings.Settings) -> "RemoteCache":
        from pipeline.cache.remote import Pushes, RemoteCache

        remote = RemoteCache(settings, self._warn)
        self.restoring.append(FromRemote(remote))
        if settings.push:
            self.pushes = Pushes(remote, self._project.cache.folder)
        self._closing.callback(remote.files.close)
        return remote

    def _use_ssh(self, device: "SshDevice", steps: Sequence[Step]) -> None:
        from pipeline.execute.ssh import SshExecutor

        if self._project.variables.cluster:
            raise KilnError(f"the target {self._project.target.name} builds over ssh, so it has no use for a cluster")
        self.add(SshExecutor(self._project, device, steps, self.stopping, self._warn))

    def add(self, machine: Machine) -> None:
        """It is offered each job before this machine is."""
        self._closing.callback(machine.close)
        self.elsewhere.append(machine)
        self.slots += machine.slots()

    def expecting(self, job: Job) -> contextlib.AbstractContextManager[None]:
        """Surrounds a job that has to run, and its wait for its turn."""
        device = self._project.device if job.step.params.uses is Uses.DEVICE and self.elsewhere else None
        return device.expecting(job.step.inputs, job.key.inputs) if device else contextlib.nullcontext()

    def stop(self) -> None:
        """Keeps any further step from starting."""
        self.stopping.set()

    def finish(self) -> None:
        """Waits for what is still being pushed."""
        if self.pushes and (failure := self.pushes.finish()):
            self._warn(failure)

    def close(self) -> None:
        """Ends all that is running, wherever it is."""
        self.stop()
        self._project.servers.close()
        self._closing.close()
