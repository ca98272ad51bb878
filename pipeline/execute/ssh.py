"""Runs the stages that need a target's hardware on the device that its `ssh` names."""

import threading

from pipeline.execute.job import Job, JobResult
from pipeline.execute.local import check_toolchain, result_of
from pipeline.project import Project
from pipeline.ssh.connection import DeviceError
from pipeline.ssh.device import SshDevice
from pipeline.ssh.exchange import RemoteRun
from pipeline.target.fork_servers import Cancelled
from stages.protocol.params import Uses


class SshExecutor:
    def __init__(self, project: Project, device: SshDevice, stop: threading.Event) -> None:
        self._project, self._device, self._stop = project, device, stop
        self._one_at_a_time, self._has_failed = threading.Lock(), False

    def slots(self) -> int:
        return 1

    def close(self) -> None:
        self._device.close()

    def execute(self, job: Job) -> JobResult | None:
        step, key = job.step, job.key
        if step.params.uses is not Uses.DEVICE:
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
