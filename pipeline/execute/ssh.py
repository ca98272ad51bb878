"""Runs the stages that need a target's hardware on the device that its `ssh` names."""

import threading
from collections.abc import Sequence

from pipeline.execute.job import Job, JobResult, Warn
from pipeline.execute.local import check_toolchain, result_of
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.ssh.connection import DeviceError
from pipeline.ssh.device import SshDevice
from pipeline.ssh.exchange import RemoteRun
from pipeline.target.fork_servers import Cancelled
from stages.protocol.messages import Note, Update
from stages.protocol.params import Uses


class SshExecutor:
    def __init__(
        self, project: Project, device: SshDevice, steps: Sequence[Step], stop: threading.Event, warn: Warn
    ) -> None:
        """`steps` are those of the build."""
        self._project, self._device, self._stop, self._warn = project, device, stop, warn
        needed = project.plan.with_needs(step for step in steps if step.params.uses is Uses.DEVICE)
        # If no cache has one of these steps, then none is likely to have what the device makes of its outputs.
        self._before_the_device = {step.name for step in needed if step.params.cached}
        self._one_at_a_time, self._has_failed = threading.Lock(), False

    def slots(self) -> int:
        return 1

    def close(self) -> None:
        self._device.close()

    def execute(self, job: Job) -> JobResult | None:
        step, key = job.step, job.key
        if step.params.uses is not Uses.DEVICE:
            if step.name in self._before_the_device:
                self._device.connect_early(self._show)
            return None
        check_toolchain(self._project, job, "the device")
        identity = key.digest if step.params.cached else job.folder
        run = RemoteRun(
            identity,
            step.params,
            key.inputs,
            job.outputs,
            job.folder,
            job.log,
            job.timeout_s,
            key.toolchain,
            job.on_update,
            job.deadline,
        )
        with self._one_at_a_time:
            if self._stop.is_set() or self._has_failed:  # only the first step reports that the device failed
                raise Cancelled
            job.started()
            try:
                finished = self._device.run(run)
            except DeviceError:
                self._has_failed = True
                raise
            finally:
                if self._device.change:
                    self._stop.set()
        return result_of(self._project, job, finished.seconds, finished.provisional)

    def _show(self, update: Update) -> None:
        """No step is waiting for the device yet, so its notes are the whole build's."""
        if isinstance(update, Note):
            self._warn(update.text)
