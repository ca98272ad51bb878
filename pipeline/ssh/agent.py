"""Serves one connection on the device: takes a job's files, has a fork server run it, and hands back what it made.

It ends, with all that it started, as soon as the connection does.
"""

import contextlib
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
from pipeline.ssh.folder import Folder
from pipeline.ssh.wire import DeviceRefused, Finished, Job, LinkDropped, Listing, Wire
from pipeline.target.fork_servers import WARM_WAIT_S, ForkServers, Placement
from pipeline.target.launch import Launch, server_launch
from stages.protocol.failures import failure_of
from stages.protocol.messages import Request, Update, encode_event

_LOG_INTERVAL_S = 0.2
_HANG_UP = {signal.SIGHUP, signal.SIGTERM}


def serve() -> None:
    reader, writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)
    writer.write(wire.GREETING)
    for number in _HANG_UP:
        signal.signal(number, _hang_up)
    main = threading.get_ident()
    line = Wire(reader, writer, lambda: signal.pthread_kill(main, signal.SIGHUP))
    with contextlib.suppress(LinkDropped):
        with _undisturbed():  # threads inherit that, so only this one is ever interrupted
            line.start()
        try:
            _Agent(line).serve()
        except (DeviceRefused, comma.DeviceNeeded) as refusal:
            line.send(wire.Refused(str(refusal)))


def _hang_up(*_: object) -> None:
    for number in _HANG_UP:
        signal.signal(number, signal.SIG_IGN)
    raise LinkDropped


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANG_UP)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANG_UP)


class _Agent:
    def __init__(self, line: Wire) -> None:
        self._line, self._servers = line, ForkServers()
        opened, _ = line.expect(wire.Open)
        self._host, self._folder = opened.host, Folder(opened)
        self._listings: dict[Blob, Listing] = {}

    def serve(self) -> None:
        if not importlib.util.find_spec("numpy"):
            raise DeviceRefused(
                f"{sys.executable} on {self._host} has no NumPy: give the target's `ssh` a `python` that has it"
            )
        try:
            self._folder.claim()
            self._line.send(self._hello())
            while True:
                job, _ = self._line.expect(Job)
                with locked(self._folder.lock, lambda: self._line.send(wire.Waiting())):
                    self._serve(job)
                    self._serve_while_warm()
        except OSError as error:
            raise self._folder.no_room() if full_disk(error) else self._folder.unusable(error) from None
        finally:
            self._servers.close()

    def _serve_while_warm(self) -> None:
        """A warm process holds memory and the GPU. It waits only briefly for a job, and other builds wait with it."""
        while self._servers.idle_bytes():
            try:
                job, _ = self._line.expect(Job, WARM_WAIT_S)
            except queue.Empty:
                self._servers.end_warm()
            else:
                self._serve(job)

    def _hello(self) -> wire.Hello:
        clang = None
        with contextlib.suppress(KilnError):
            clang = host.clang_version()
        return wire.Hello(self._folder.path, host.machine(), host.cpu_features(), clang)

    def _serve(self, job: Job) -> None:
        folder = self._folder
        folder.clear(job.packages.values())  # after a power cut, or another build
        try:
            self._hand_over(folder.result(job.id) or self._run(job))
            folder.drop_result(job.id)
        except comma.DeviceNeeded:
            raise
        except KilnError as error:
            if str(error) == DISK_FULL:
                raise folder.no_room() from None
            self._line.send(wire.Failed(failure_of(error)))
        finally:
            folder.clear(job.packages.values())
        folder.make_room(0, ())

    def _run(self, job: Job) -> Finished:
        comma.check_parked(self._host)
        launch = self._prepare(job)
        request, start = Request.decode(job.request.encode()), time.monotonic()
        with self._sending_logs(job):
            reply = self._servers.run(
                launch, request, job.timeout_s, self._relay, placement=Placement(sole_process=True)
            )
            seconds = time.monotonic() - start
        with _undisturbed():
            finished = Finished(self._folder.take_outputs(), seconds, reply.value, reply.provisional)
            self._folder.keep_result(job.id, finished)
        return finished

    def _prepare(self, job: Job) -> Launch:
        folder, needed = self._folder, list(job.packages.values())
        self._receive(needed)
        for file in set(needed) - self._listings.keys():
            self._listings[file] = records.read(Listing, Path(folder.blobs.path(file.sha256)))
        listings = [job.inputs, *(self._listings[file] for file in needed)]
        needed_files = [*needed, *(blob for listing in listings for blob in listing.files.values())]
        self._receive(needed_files, sum(blob.size for blob in job.inputs.files.values()))
        folder.begin(job.inputs)
        for name, text in job.followed.items():
            Path(folder.path, name).write_text(text, encoding="utf-8")
        packages = {name: folder.package(file) for name, file in job.packages.items()}
        if folder.unpack({file: self._listings[file] for file in needed}):
            self._servers.close()
            self._servers = ForkServers(Guard(self._host, packages["modelkiln_runtime"]))
        own = folder.environment() | {"PYTHONUSERBASE": site.getuserbase()}  # which would move with HOME
        return server_launch(sys.executable, packages, own | job.settings)

    def _receive(self, needed: list[Blob], input_bytes: int = 0) -> None:
        lacking = self._folder.blobs.lacking(needed)
        if lacking or comma.has_openpilot():
            self._folder.make_room(sum(lacking.values()), needed, input_bytes)
        self._folder.blobs.receive(self._line, lacking)

    def _relay(self, update: Update) -> None:
        self._line.send(wire.Heard(encode_event(update).decode()))

    @contextlib.contextmanager
    def _sending_logs(self, job: Job) -> Iterator[None]:
        """Sends what the stage appends to its log and other files."""
        ended = threading.Event()
        sent = {name: len(text.encode()) for name, text in job.followed.items()}

        def send_news() -> None:
            for name in sent:
                with open(f"{self._folder.path}/{name}", "rb") as file:
                    file.seek(sent[name])
                    if news := file.read():
                        self._line.send(wire.Appended(name), news)
                        sent[name] += len(news)

        def follow() -> None:
            while not ended.wait(_LOG_INTERVAL_S):
                send_news()
            send_news()

        with _undisturbed():
            (thread := threading.Thread(target=follow, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            if not self._line.dropped.is_set():
                thread.join()

    def _hand_over(self, finished: Finished) -> None:
        self._line.send(finished)
        sources = {blob.sha256: self._folder.blobs.path(blob.sha256) for blob in finished.outputs.files.values()}
        while isinstance(lacking := self._line.receive()[0], wire.Lacking):
            transfer.send(self._line, lacking, sources, lambda done, total: None)
