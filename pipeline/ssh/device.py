"""A target's device: one connection, made when it is first needed and again if it drops, and one job at a time."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import TypeVar

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import Blob
from pipeline.digests import Digests, files_in
from pipeline.registry.schema import Ssh
from pipeline.ssh.connection import Connection, DeviceError, DeviceUnreachable
from pipeline.ssh.exchange import Exchange, Package, RemoteRun
from pipeline.ssh.toolchain_lock import NAME as LOCK_NAME
from pipeline.ssh.toolchain_lock import ToolchainLock
from pipeline.ssh.transfer import is_large
from pipeline.ssh.wire import DeviceRefused, Finished, Hello, LinkDropped, Wire
from pipeline.target import environment
from pipeline.target.calls import answer_of
from pipeline.target.fork_servers import Cancelled, Listener
from pipeline.target.target import Target
from pipeline.target.toolchain import System, Toolchains, describe_devices, mismatch
from stages.protocol.code import PACKAGES, ROOT, source_files
from stages.protocol.describe import DescribeToolchain, ToolchainFacts
from stages.protocol.failures import StageFailed
from stages.protocol.messages import Note, Update
from stages.protocol.params import Query, flatten

T = TypeVar("T")
RECONNECT_S = 120.0  # long enough for a comma device to reboot
_MOST_DROPS = 8  # how often the link may drop during one job
_DESCRIBE_TIMEOUT_S = 300


class SshDevice:
    """Its methods may be called from many threads."""

    def __init__(self, target: Target, ssh: Ssh, digests: Digests, toolchains: Toolchains, lock: ToolchainLock) -> None:
        self._target, self._ssh, self._digests = target, ssh, digests
        self._toolchains, self._lock = toolchains, lock
        self._system = None if target.cross else lock.load()
        self._connection: Connection | None = None
        self._hello: Hello | None = None  # set once the connection is ready for jobs
        self._wires: list[Wire] = []  # one for each connection so far, to count the traffic
        self._expected: dict[object, dict[Blob, str]] = {}
        self._failure: DeviceError | None = None
        self._early: list[threading.Thread] = []
        self._one_at_a_time, self._closed = threading.RLock(), threading.Event()
        self.change: str | None = None  # how its toolchain turned out to differ from what `system` had said

    def system(self) -> System:
        """Returns the toolchain as it was last seen. Keys are made from it, so connecting later does not change it."""
        return self._system or self.refresh()

    def refresh(self) -> System:
        """Connects, and from then on answers with what it found."""
        with self._saying_change():
            self._system = self._connected(lambda: self._found, _print_notes)
        self.change = None
        return self._system

    def confirm(self) -> list[str]:
        """Asks the device before any key is made. If it does not answer, this returns a note on what is relied on."""
        if self._target.cross:
            return []
        try:
            self.refresh()
        except DeviceError as error:
            if day := self._system and self._lock.last_seen(self._system):
                relied = f"the toolchain of {self._target.name} is taken from {LOCK_NAME}"
                return [f"{relied}, and as far as this machine knows it was last seen on {day}; {error}"]
        return []

    def connect_early(self, on_event: Listener) -> None:
        """Connects in the background, for a job that is likely to come. Only such a job reports a failure."""

        def connect() -> None:
            with contextlib.suppress(KilnError, Cancelled, OSError):
                self._connected(lambda: None, on_event)

        if not self._wires:
            (thread := threading.Thread(target=connect, daemon=True)).start()
            self._early.append(thread)

    def run(self, run: RemoteRun) -> Finished:
        """Raises Cancelled if the keys were made for a toolchain that the device no longer has."""

        def work() -> Finished:
            if self.change and run.toolchain:
                raise Cancelled
            return self._exchange(run)

        with self._one_at_a_time:
            start, before = time.monotonic(), self._traffic()
            finished = self._connected(work, run.on_event)
            sent, received = (now - then for now, then in zip(self._traffic(), before, strict=True))
        overhead_s = max(time.monotonic() - start - finished.seconds, 0)
        with open(run.log, "a", encoding="utf-8") as log:
            log.write(f"ssh: sent {sent} bytes, received {received}, ")
            log.write(f"and took {overhead_s:.3f} s beside the stage's {finished.seconds:.3f} s\n")
        return finished

    @contextlib.contextmanager
    def expecting(self, inputs: Mapping[str, str], digests: Mapping[str, str]) -> Iterator[None]:
        """Surrounds a job and its wait. Its large inputs travel meanwhile, as the device works on others."""
        large = (each for each in files_in(inputs, digests) if is_large(each[1]))
        self._expected[job := object()] = {Blob(os.path.getsize(path), digests[name]): path for name, path in large}
        try:
            yield
        finally:
            del self._expected[job]

    def _upcoming(self) -> dict[Blob, str]:
        return {blob: path for files in list(self._expected.values()) for blob, path in files.items()}

    def call(self, query: Query[T], timeout_s: float = 3600, on_event: Listener | None = None) -> T:
        with self._saying_change():
            return self._call(self.run, query, timeout_s, on_event or _print_notes)

    def close(self) -> None:
        """Ends the job that is running."""
        self._closed.set()
        if connection := self._connection:
            connection.close()
        for thread in self._early:  # so that `change` is final
            thread.join()

    @contextlib.contextmanager
    def _saying_change(self) -> Iterator[None]:
        """Surrounds work outside a build. A build reports the change itself, as it starts again."""
        known = self.change
        try:
            yield
        finally:
            if self.change and self.change != known:
                _print_notes(Note(self.change))

    def _traffic(self) -> tuple[int, int]:
        return sum(link.bytes_sent for link in self._wires), sum(link.bytes_received for link in self._wires)

    def _call(
        self, perform: Callable[[RemoteRun], Finished], query: Query[T], timeout_s: float, on_event: Listener
    ) -> T:
        files = flatten(query)
        if taken := next(filter(os.path.lexists, files.outputs.values()), None):
            raise KilnError(f"{taken} is there already: name a new one")
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            digests = self._digests.of(files.inputs)
            run = RemoteRun(
                os.urandom(16).hex(), query, digests, files.outputs, folder, f"{folder}/log", timeout_s, {}, on_event
            )
            return answer_of(query, perform(run).value)

    def _connected(self, work: Callable[[], T], on_event: Listener) -> T:
        with self._one_at_a_time:
            try:
                return self._retrying(work, on_event)
            except StageFailed:
                raise
            except BaseException as error:
                self._hang_up()  # the agent may be in the middle of a job
                if isinstance(error, DeviceError | DeviceRefused):
                    self._failure = DeviceError(str(error))
                    raise self._failure from None
                raise

    def _retrying(self, work: Callable[[], T], on_event: Listener) -> T:
        host, retry_for_s = self._ssh.host, 0.0
        for _ in range(_MOST_DROPS):
            if self._failure:
                raise self._failure
            try:
                if not self._hello:
                    self._connect(retry_for_s, on_event)
                return work()
            except LinkDropped:
                reason, retry_for_s = self._hang_up(), RECONNECT_S
            if self._closed.is_set():
                raise Cancelled
            on_event(Note(f"the link to {host} dropped: connecting again"))
        raise DeviceError(f"the link to {host} dropped {_MOST_DROPS} times in one step ({reason}): check the device")

    def _connect(self, retry_for_s: float, on_event: Listener) -> None:
        deadline, pause_s = time.monotonic() + retry_for_s, 0.5
        while not self._hello:
            self._connection = Connection(self._ssh)
            self._wires.append(self._connection.wire)
            try:
                if self._closed.is_set():
                    raise Cancelled
                self._hello = self._connection.open()
            except DeviceUnreachable:
                if self._closed.wait(min(pause_s, max(deadline - time.monotonic(), 0))):
                    raise Cancelled from None
                if time.monotonic() >= deadline:
                    raise
                pause_s = min(2 * pause_s, 5)
        if not self._target.cross:  # a cross-build only verifies there, so its keys hold nothing of the device
            self._read_toolchain(self._hello, on_event)

    def _read_toolchain(self, hello: Hello, on_event: Listener) -> None:
        def describe(query: DescribeToolchain) -> ToolchainFacts:
            return self._call(self._exchange, query, _DESCRIBE_TIMEOUT_S, on_event)

        host = self._ssh.host
        if "CPU" in self._target.devices and not hello.clang:
            raise DeviceError(f"{host} has no clang, which tinygrad's CPU device needs: put one on its PATH")
        try:
            libraries = describe(DescribeToolchain(("numpy",))).libraries
            devices = describe_devices(self._target, describe)
        except StageFailed as error:
            raise DeviceError(f"on {host}: {error}") from None
        clang, features = (hello.clang, hello.cpu_features) if "CPU" in self._target.devices else (None, ())
        self._found = System(hello.machine, features, clang, libraries, devices)
        self._lock.save(self._found)
        if self._system and (change := mismatch(asdict(self._system), asdict(self._found))):
            self.change = f"the toolchain of {host} has changed ({change}), and {LOCK_NAME} now says so"

    def _exchange(self, run: RemoteRun) -> Finished:
        assert self._connection and self._hello
        settings = environment.settings(replace(self._target, machine=self._hello.machine))
        exchange = Exchange(self._connection.wire, self._ssh.host, self._hello.folder, run)
        return exchange.perform(self._packages, settings, self._upcoming)

    @cached_property
    def _packages(self) -> dict[str, Package]:
        ours = Package.of(ROOT, source_files(PACKAGES, self._digests.file))
        keyed = self._toolchains.keyed_tinygrad_files  # an old tree's ONNX reader lies beside the package
        files = {os.path.normpath(f"tinygrad/{name}"): sha256 for name, sha256 in keyed.items()}
        tinygrad = Package.of(os.path.dirname(self._toolchains.package), files)
        return dict.fromkeys(PACKAGES, ours) | {"tinygrad": tinygrad}

    def _hang_up(self) -> str:
        """Returns ssh's last error message."""
        connection, self._connection, self._hello = self._connection, None, None
        if connection:
            connection.close()
        return connection.last_error() if connection else ""


def _print_notes(update: Update) -> None:
    """Shows a stage's notes when there is no build, and so no display."""
    if isinstance(update, Note):
        print(update.text, file=sys.stderr, flush=True)
