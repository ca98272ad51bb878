"""The pipeline's side of one job on a device: its files go there, and its events and outputs come back."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from modelkiln_runtime.files import locked
from modelkiln_runtime.format.manifest import Blob
from pipeline.digests import FOLDER, files_in
from pipeline.ssh import folder, transfer, wire
from pipeline.ssh.wire import FileList, Finished, Wire
from pipeline.target.fork_servers import Listener
from stages.protocol.failures import StageFailed
from stages.protocol.messages import Note, Progress, Request, decode_event
from stages.protocol.params import Params, flatten, relocated

_JOURNAL = f"{folder.WORK}/journal"


@dataclass(frozen=True)
class Package:
    """A Python package that is sent to the device: a list of its files, and where to read each."""

    listing: Blob
    sources: dict[str, str | bytes]  # the path or content of each file, and of the listing, by its hash

    @classmethod
    def of(cls, root: str, files: Mapping[str, str]) -> Self:
        """`files` has the hash of each, by its path below `root`."""
        blobs = {name: Blob(os.path.getsize(f"{root}/{name}"), files[name]) for name in sorted(files)}
        text = json.dumps(dataclasses.asdict(FileList(blobs))).encode()
        listing = Blob(len(text), hashlib.sha256(text).hexdigest())
        return cls(listing, {listing.sha256: text, **{files[name]: f"{root}/{name}" for name in files}})


@dataclass(frozen=True)
class RemoteRun:
    """One run of a stage, with this machine's paths."""

    id: str  # equal for runs that have equal results
    params: Params
    digests: dict[str, str]  # the hash of each input
    outputs: dict[str, str]  # the path at which each output is to arrive
    scratch: str
    log: str
    timeout_s: float
    toolchain: dict[str, Any]  # empty for a query
    on_event: Listener
    deadline: float = math.inf  # by `time.monotonic`


class Exchange:
    def __init__(self, link: Wire, host: str, root: str, run: RemoteRun) -> None:
        """`root` is the device's folder."""
        self._link, self._host, self._root, self._run = link, host, root, run
        self._inputs = flatten(run.params).inputs
        self._slots = {name: str(index) for index, name in enumerate([*self._inputs, *run.outputs])}
        self._device_paths = {name: f"{root}/{folder.INPUTS}/{self._slots[name]}" for name in self._inputs}
        self._device_paths |= {name: f"{root}/{folder.OUTPUTS}/{self._slots[name]}" for name in run.outputs}
        self._journal = run.params.journal and getattr(run.params, run.params.journal)
        self._unfinished_line = b""

    def perform(
        self, packages: Mapping[str, Package], settings: dict[str, str], upcoming: Callable[[], dict[Blob, str]]
    ) -> Finished:
        """Raises KilnError if the stage fails. The agent is then ready for the next job, as it is after a success.

        `upcoming` gives the paths of later jobs' inputs, which the agent may ask for while the stage runs.
        """
        files = dict(files_in(self._inputs, self._run.digests))
        sources: dict[str, str | bytes] = {self._run.digests[name]: path for name, path in files.items()}
        for package in packages.values():
            sources |= package.sources
        self._link.send(self._job(files, {name: package.listing for name, package in packages.items()}, settings))
        while True:
            match self._link.receive():
                case wire.Waiting(), _:
                    self._run.on_event(Note(f"another build is using {self._host}: waiting for its step to end"))
                case wire.FilesWanted() as lacking, _:
                    count = (lambda done, total: None) if lacking.most_bytes else self._counter("MiB sent")
                    transfer.send(self._link, lacking, sources, count)
                case wire.WhatIsNext(), _:
                    ahead = upcoming()
                    sources |= {blob.sha256: path for blob, path in ahead.items()}
                    self._link.send(wire.Upcoming(tuple(ahead)))
                case wire.StageEvent(event), _ if isinstance(update := decode_event(event.encode()), Progress | Note):
                    self._run.on_event(update)
                case wire.Appended(file), appended:
                    self._append(file, appended)
                case wire.Failed(failure), _:
                    raise StageFailed(dataclasses.replace(failure, cause=self._with_own_paths(failure.cause)))
                case Finished() as finished, _:
                    self._receive_outputs(finished.outputs, files)
                    return dataclasses.replace(finished, value=self._with_own_paths(finished.value))

    def _job(self, files: dict[str, str], packages: dict[str, Blob], settings: dict[str, str]) -> wire.AgentJob:
        run, root, followed = self._run, self._root, {folder.LOG: ""}
        params: Any = relocated(run.params, self._device_paths, run.digests)
        if run.params.journal and self._journal:
            params = dataclasses.replace(params, **{run.params.journal: f"{root}/{_JOURNAL}"})
            followed[_JOURNAL] = ""
            with contextlib.suppress(FileNotFoundError):
                followed[_JOURNAL] = Path(self._journal).read_text(encoding="utf-8")
        request = Request.of(
            params, run.toolchain, *(f"{root}/{name}" for name in (folder.SCRATCH, folder.CACHE, folder.LOG))
        )
        blobs = {self._slot(name): Blob(os.path.getsize(path), run.digests[name]) for name, path in files.items()}
        folders = tuple(self._slots[name] for name in self._inputs if run.digests[name] == FOLDER)
        identity = hashlib.sha256(repr((run.id, packages, settings)).encode()).hexdigest()
        text, inputs, ends_in_s = request.encode().decode(), FileList(blobs, folders), run.deadline - time.monotonic()
        return wire.AgentJob(identity, text, settings, packages, inputs, followed, run.timeout_s, ends_in_s)

    def _slot(self, name: str) -> str:
        """Returns the path on the device, below the inputs' folder, of an input or of a file inside one.

        An input's own name may hold slashes too.
        """
        whole = max((each for each in self._inputs if f"{name}/".startswith(f"{each}/")), key=len)
        return self._slots[whole] + name.removeprefix(whole)

    def _append(self, file: str, appended: bytes) -> None:
        if file == folder.LOG:
            with open(self._run.log, "ab") as log:
                log.write(appended)
        elif self._journal:  # whole lines only, since the link may drop
            lines, end, self._unfinished_line = (self._unfinished_line + appended).rpartition(b"\n")
            with locked(self._journal), open(self._journal, "ab") as journal:
                journal.write(lines + end)

    def _receive_outputs(self, outputs: FileList, inputs: Mapping[str, str]) -> None:
        known = {self._run.digests[name]: path for name, path in inputs.items() if transfer.is_large(path)}
        blobs, arrived = transfer.BlobStore(f"{self._run.scratch}/received"), f"{self._run.scratch}/arrived"
        blobs.receive(self._link, blobs.lacking(outputs.files.values()), self._counter("MiB received"), known)
        are_distinct = len(set(outputs.files.values())) == len(outputs.files)
        blobs.lay_out(outputs, arrived, os.rename if are_distinct else shutil.copyfile)
        for name, path in self._run.outputs.items():
            if os.path.exists(output := f"{arrived}/{self._slots[name]}"):
                shutil.move(output, path)
        self._link.send(wire.OutputsReceived())

    def _counter(self, unit: str) -> transfer.OnProgress:
        shown = 0

        def count(done: int, total: int) -> None:
            nonlocal shown
            if total > transfer.LARGE_BYTES and done >> 20 > shown:
                self._run.on_event(Progress(shown := done >> 20, total >> 20, unit))

        return count

    def _with_own_paths(self, value: Any) -> Any:
        """Replaces the device's paths with this machine's, in a value that the user will see."""
        text, own = json.dumps(value), self._inputs | self._run.outputs
        for name in sorted(own, key=lambda name: -len(self._device_paths[name])):
            text = text.replace(json.dumps(self._device_paths[name])[1:-1], json.dumps(own[name])[1:-1])
        return json.loads(text)
