"""Serves a job by running its stage on this machine."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import facts_of, is_shared
from pipeline.digests import ABSENT
from pipeline.execute.job import Job, JobResult, Warn
from pipeline.execute.outcome import State
from pipeline.execute.scheduling import Capacity, Gpus
from pipeline.project import Project
from pipeline.target.fork_servers import Cancelled, ForkServers, Placement
from pipeline.target.toolchain import mismatch
from stages.protocol.messages import Request
from stages.protocol.params import Uses, relocated

if TYPE_CHECKING:
    from pipeline.cache.remote import RemoteCache


class LocalExecutor:
    def __init__(
        self,
        project: Project,
        servers: ForkServers,
        capacity: Capacity,
        gpus: Gpus,
        remote: "RemoteCache | None",
        stop: threading.Event,
    ) -> None:
        self._project, self._servers, self._capacity = project, servers, capacity
        self._remote, self._stop = remote, stop
        self._gpus = gpus

    def execute(self, job: Job) -> JobResult:
        project, step = self._project, job.step
        if step.params.uses is Uses.DEVICE:
            check_toolchain(project, job, "this machine")
        cache_files: list[str] = []

        def bring(name: str) -> None:
            cache_files.append(name)
            if self._remote:
                self._remote.bring(name, project.cache.folder)

        data_bytes = step.params.memory * job.input_bytes()
        on_gpu = bool(project.target.gpus) and step.params.uses is Uses.DEVICE
        gpus = self._gpus.used(int(data_bytes), job.rank) if on_gpu else contextlib.nullcontext()
        with gpus, self._capacity.reserved(int(data_bytes), job.rank):
            if self._stop.is_set():
                raise Cancelled
            if job.key.toolchain and (file := project.toolchains.upgraded()):  # its kernels would be cached wrongly
                raise KilnError(f"{file} was changed since the build began: run it again")
            job.started()
            start = time.monotonic()
            launch = project.launch(step.params.uses)
            placement = Placement(job.affinity, sole_process=on_gpu and not self._gpus.is_shared)
            reply = self._servers.run(launch, self._request(job), job.seconds_left(), job.on_update, bring, placement)
            seconds = time.monotonic() - start
        return replace(
            result_of(project, job, seconds, reply.provisional), cache_files=tuple(dict.fromkeys(cache_files))
        )

    def _request(self, job: Job) -> Request:
        os.mkdir(scratch := f"{job.folder}/scratch")
        params = relocated(job.step.params, job.step.inputs | job.outputs, job.key.inputs)
        return Request.of(params, job.key.toolchain, scratch, str(self._project.cache.folder), job.log)


def gpus_of(project: Project, servers: ForkServers, warn: Warn) -> Gpus:
    @contextlib.contextmanager
    def claim() -> Iterator[None]:
        """The lock keeps out builds in other folders, which this one cannot pause."""
        with contextlib.ExitStack() as stack:
            for gpu in project.target.gpus:
                visible = os.environ.get(facts_of(gpu).visible, "0").split(",")[0]
                waiting = partial(warn, f"another build is using the {gpu} device: waiting for its steps to end")
                stack.enter_context(project.cache.holding(f"{gpu}-{visible.replace('/', '-')}", waiting))
            yield

    return Gpus(is_shared(project.target.gpus, project.target.env), claim, servers)


def check_toolchain(project: Project, job: Job, machine: str) -> None:
    """A target may pin a toolchain that this machine does not have."""
    if differs := mismatch(job.key.toolchain, project.used_by(job.step, project.toolchains.found_here())):
        raise KilnError(f"{machine} lacks the target's toolchain ({differs}): build elsewhere, or pin this one")


def result_of(project: Project, job: Job, seconds: float, provisional: str | None) -> JobResult:
    """Checks and hashes the outputs of a stage that has succeeded."""
    if edited := project.edited_since(job.step, job.key):
        raise KilnError(f"{edited} was changed while the step ran: run it again")
    digests = project.digests.of(job.outputs)
    if lacking := [role for role in job.outputs if digests[role] == ABSENT]:
        raise KilnError(f"the stage ended without writing its {lacking[0]}")
    return JobResult(State.BUILT, digests, seconds, provisional=provisional)
