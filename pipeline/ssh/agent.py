"""Serves one connection on the device: receives a job's files, has a fork server run it, and sends back its outputs.

It ends, with all that it started, as soon as the connection does.
"""

import contextlib
import fcntl
import importlib.util
import os
import queue
import signal
import site
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from modelkiln_runtime.comma import state as comma
from modelkiln_runtime.comma.guard import Guard
from modelkiln_runtime.errors import DISK_FULL, KilnError, full_disk
from modelkiln_runtime.files import locked
from modelkiln_runtime.format import records
from modelkiln_runtime.format.manifest import Blob
from modelkiln_runtime.run import host
from pipeline.ssh import transfer, wire
from pipeline.ssh.folder import DeviceFolder
from pipeline.ssh.wire import AgentJob, DeviceRefused, FileList, Finished, LinkDropped, Wire
from pipeline.target.fork_servers import WARM_WAIT_S, ForkServers, Placement
from stages.protocol.failures import failure_of
from stages.protocol.launch import Launch, server_launch
from stages.protocol.messages import Request, Update, encode_event

_LOG_INTERVAL_S = 0.2
_HANG_UP = {signal.SIGHUP, signal.SIGTERM}


def serve() -> None:
    reader, writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # through a pipe of the usual size, a file costs sshd twice the work
            fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, transfer.LARGE_BYTES)
    writer.write(wire.GREETING)
    for number in _HANG_UP:
        signal.signal(number, _hang_up)
    main = threading.get_ident()
    link = Wire(reader, writer, lambda: signal.pthread_kill(main, signal.SIGHUP))
    with contextlib.suppress(LinkDropped):
        with _hang_up_deferred():  # new threads inherit the blocked signals, so only the main one is interrupted
            link.start()
        try:
            _Agent(link).serve()
        except (DeviceRefused, comma.DeviceNeeded) as refusal:
            link.send(wire.CannotServe(str(refusal)))


def _hang_up(*_: object) -> None:
    for number in _HANG_UP:
        signal.signal(number, signal.SIG_IGN)
    raise LinkDropped


@contextlib.contextmanager
def _hang_up_deferred() -> Iterator[None]:
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANG_UP)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANG_UP)


class _Agent:
    def __init__(self, link: Wire) -> None:
        self._link, self._servers = link, ForkServers()
        opened, _ = link.expect(wire.Open)
        self._host, self._folder = opened.host, DeviceFolder(opened)
        self._listings: dict[Blob, FileList] = {}
        self._deadline = 0.0  # that of the present job

    def serve(self) -> None:
        if not importlib.util.find_spec("numpy"):
            raise DeviceRefused(
                f"{sys.executable} on {self._host} has no NumPy: give the target's `ssh` a `python` that has it"
            )
        try:
            self._folder.claim()
            self._link.send(self._hello())
            while True:
                job = self._next_job()
                with locked(self._folder.lock, lambda: self._link.send(wire.Waiting())):
                    self._serve(job)
                    self._serve_while_warm()
        except OSError as error:
            raise self._folder.no_room() if full_disk(error) else self._folder.unusable(error) from None
        finally:
            self._servers.close()

    def _next_job(self, wait_s: float | None = None) -> AgentJob:
        job, _ = self._link.expect(AgentJob, wait_s)
        self._deadline = time.monotonic() + job.ends_in_s
        return job

    def _serve_while_warm(self) -> None:
        """A warm process holds memory and the GPU. It waits only briefly for a job, and other builds wait with it."""
        while self._servers.idle_bytes():
            try:
                job = self._next_job(WARM_WAIT_S)
            except queue.Empty:
                self._servers.end_warm()
            else:
                self._serve(job)

    def _hello(self) -> wire.Hello:
        clang = None
        with contextlib.suppress(KilnError):
            clang = host.clang_version()
        return wire.Hello(self._folder.path, host.machine(), host.cpu_features(), clang)

    def _serve(self, job: AgentJob) -> None:
        folder = self._folder
        folder.clear(job.packages.values())  # a power cut or another build may have left files
        try:
            self._send_outputs(job, folder.result(job.id) or self._run(job))
            folder.drop_result(job.id)
        except comma.DeviceNeeded:
            raise
        except KilnError as error:
            if str(error) == DISK_FULL:
                raise folder.no_room() from None
            self._link.send(wire.Failed(failure_of(error)))
        finally:
            with _hang_up_deferred():  # after its last job, the pipeline hangs up at once
                folder.clear(job.packages.values())
                folder.make_room(0, ())

    def _run(self, job: AgentJob) -> Finished:
        comma.check_parked(self._host)
        launch = self._prepare(job)
        request, start = Request.decode(job.request.encode()), time.monotonic()
        with self._meanwhile(job):
            timeout_s = min(job.timeout_s, self._deadline - start)
            reply = self._servers.run(launch, request, timeout_s, self._relay, placement=Placement(sole_process=True))
            seconds = time.monotonic() - start
        with _hang_up_deferred():
            finished = Finished(self._folder.take_outputs(), seconds, reply.value, reply.provisional)
            self._folder.keep_result(job.id, finished)
        return finished

    def _prepare(self, job: AgentJob) -> Launch:
        folder, needed = self._folder, list(job.packages.values())
        self._receive(needed)
        for file in set(needed) - self._listings.keys():
            self._listings[file] = records.read(FileList, Path(folder.blobs.path(file.sha256)))
        packages = {name: folder.package(file) for name, file in job.packages.items()}
        if unchecked := {file: self._listings[file] for file in needed if not folder.is_checked(file)}:
            self._servers.close()
            self._servers = ForkServers(Guard(self._host, packages["modelkiln_runtime"]))
        absent = {file: listing for file, listing in unchecked.items() if not folder.check(file, listing)}
        needed_files = [*needed, *(blob for each in (job.inputs, *absent.values()) for blob in each.files.values())]
        self._receive(needed_files, job.inputs.size)
        folder.begin(job.inputs)
        for name, text in job.followed.items():
            Path(folder.path, name).write_text(text, encoding="utf-8")
        for file, listing in absent.items():
            folder.unpack(file, listing)
        own = folder.environment() | {"PYTHONUSERBASE": site.getuserbase()}  # or it would follow the new HOME
        return server_launch(sys.executable, packages, folder.bytecode, own | job.settings)

    def _receive(self, needed: list[Blob], input_bytes: int = 0) -> None:
        lacking = self._folder.blobs.lacking(needed)
        if sum(lacking.values()) >= transfer.LARGE_BYTES or comma.has_openpilot():  # each job ends with it too
            self._folder.make_room(sum(lacking.values()), needed, input_bytes)
        self._folder.blobs.receive(self._link, lacking, lambda done, total: comma.check_parked(self._host))

    def _relay(self, update: Update) -> None:
        self._link.send(wire.StageEvent(encode_event(update).decode()))

    @contextlib.contextmanager
    def _meanwhile(self, job: AgentJob) -> Iterator[None]:
        """Sends what the stage appends to its log and other files, and fetches the inputs of later jobs."""
        ended = threading.Event()
        sent = {name: len(text.encode()) for name, text in job.followed.items()}

        def send_appended() -> None:
            for name in sent:
                with open(f"{self._folder.path}/{name}", "rb") as file:
                    file.seek(sent[name])
                    if appended := file.read():
                        self._link.send(wire.Appended(name), appended)
                        sent[name] += len(appended)

        def follow() -> None:
            pieces = self._fetching_ahead(job)
            with contextlib.suppress(LinkDropped):
                while not ended.wait(_LOG_INTERVAL_S if self._servers.is_timing or not next(pieces, False) else 0):
                    send_appended()
            send_appended()

        with _hang_up_deferred():
            (thread := threading.Thread(target=follow, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            if not self._link.dropped.is_set():
                thread.join()

    def _fetching_ahead(self, job: AgentJob) -> Iterator[bool]:
        """Each turn takes only a moment, and yields whether there may be more to fetch. It evicts nothing."""
        blobs, tried = self._folder.blobs, set(job.inputs.files.values())
        while True:
            self._link.send(wire.WhatIsNext())
            for blob in (each for each in self._link.expect(wire.Upcoming)[0].files if each not in tried):
                tried.add(blob)
                with contextlib.suppress(OSError):  # the job that needs the file meets the error again
                    if (lacking := blobs.lacking([blob])) and self._folder.has_room(lacking[blob.sha256], job.inputs):
                        while blobs.receive_piece(self._link, blob):
                            yield True
                yield True
            yield False

    def _send_outputs(self, job: AgentJob, finished: Finished) -> None:
        self._link.send(finished)
        files = *job.inputs.files.values(), *finished.outputs.files.values()
        sources = {blob.sha256: self._folder.blobs.path(blob.sha256) for blob in files}
        while isinstance(lacking := self._link.receive()[0], wire.FilesWanted):
            transfer.send(self._link, lacking, sources, lambda done, total: None)
