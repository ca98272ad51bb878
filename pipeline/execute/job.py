"""One request for a step's outputs, and what every executor gives back."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, Self

from modelkiln_runtime.errors import DISK_FULL, full_disk
from modelkiln_runtime.files import StrPath
from pipeline.digests import files_in
from pipeline.execute.outcome import State
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.state.key import Key
from pipeline.target.fork_servers import Listener

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Job:
    step: Step  # with all of its inputs
    key: Key
    outputs: dict[str, str]  # in `folder`; the caller puts them in place
    folder: str
    log: str
    timeout_s: float
    started: Callable[[], None] = lambda: None
    on_update: Listener = lambda update: None
    affinity: str | None = None  # equal for jobs that can reuse each other's work
    rank: int = 0  # its place in the plan, so that what all models wait for, such as a long drive, begins early
    deadline: float = math.inf  # by `time.monotonic`; unlike `timeout_s`, it comes nearer while the job waits

    @classmethod
    def of(cls, project: Project, step: Step, key: Key, folder: str) -> Self:
        """A job that nobody watches, and whose log goes with its folder."""
        outputs = {name: f"{folder}/{index}.out" for index, name in enumerate(step.outputs)}
        timeout_s = project.registry.settings.timeout_s
        return cls(step.with_found_inputs(project.digests), key, outputs, folder, f"{folder}/log", timeout_s)

    def final_key(self) -> Key:
        """Call it once the outputs are written. A tuned step has then listed its kernels, and depends on no others."""
        return self.key.narrowed(self.outputs[self.step.kernel_list]) if self.step.kernel_list else self.key

    def seconds_left(self) -> float:
        """How long its stage may take, if that starts now."""
        return min(self.timeout_s, self.deadline - time.monotonic())

    def input_bytes(self) -> int:
        return sum(os.path.getsize(path) for _, path in files_in(self.step.inputs, self.key.inputs))


@dataclass(frozen=True)
class JobResult:
    state: State
    digests: dict[str, str]
    seconds: float  # how long the stage took, wherever and whenever it ran
    is_cached: bool = False  # the local cache has it already
    cache_files: tuple[
        str, ...
    ] = ()  # the kernels and templates that the stage looked for, as paths in the local cache
    provisional: str | None = None  # why the outputs may serve only this build
    notes: tuple[str, ...] = ()  # what the stage told the user


class Executor(Protocol):
    def execute(self, job: Job) -> JobResult | None:
        """Writes the job's outputs, or leaves the job to the next executor. A KilnError fails the step."""


class Machine(Executor, Protocol):
    """An executor that runs stages elsewhere: a device, or a cluster."""

    def slots(self) -> int:
        """How many stages it runs at once."""

    def close(self) -> None:
        """Ends the stages that are running."""


def first_result(executors: Iterable[Executor], job: Job) -> JobResult | None:
    return next(filter(None, (executor.execute(job) for executor in executors)), None)


def scratch_folder(project: Project) -> tempfile.TemporaryDirectory[str]:
    """It is on the same disk as the outputs' places, so that they can be renamed into them."""
    os.makedirs(project.paths.scratch, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=project.paths.scratch, ignore_cleanup_errors=True)


def no_room_in(*folders: StrPath) -> str:
    """A failed write seldom tells its file, and a failed copy tells its source, so this names the fullest folder."""
    fullest = min(filter(os.path.isdir, folders), key=lambda folder: shutil.disk_usage(folder).free, default=folders[0])
    return f"{fullest}: {DISK_FULL}"


def cause_of(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    return full_disk(error) or (f"{error.filename}: {error.strerror}" if error.filename else str(error))
