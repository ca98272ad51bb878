"""A target's device: one connection, made when it is first needed and again if it drops, and one job at a time."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from typing import TypeVar

from modelkiln_runtime.errors import KilnError
from pipeline.digests import Digests
from pipeline.registry.schema import Ssh
from pipeline.ssh.connection import Connection, DeviceError, Unreachable
from pipeline.ssh.exchange import Exchange, Package, Run
from pipeline.ssh.toolchain_cache import Memory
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
_DROPS = 8  # of the link, in one job
_DESCRIBE_TIMEOUT_S = 300


class Device:
    """Its methods may be called from many threads."""

    def __init__(self, target: Target, ssh: Ssh, digests: Digests, toolchains: Toolchains, memory: Memory) -> None:
        self._target, self._ssh, self._digests = target, ssh, digests
        self._toolchains, self._memory = toolchains, memory
        self._system = memory.recall()
        self._connection: Connection | None = None
        self._hello: Hello | None = None  # once the connection is ready for jobs
        self._wires: list[Wire] = []  # of every connection so far
        self._failure: DeviceError | None = None
        self._turn, self._closed = threading.RLock(), threading.Event()
        self.change: str | None = None  # how its toolchain turned out to differ from what `system` had said

    def system(self) -> System:
        """As it was last seen. Connecting later does not change the answer, since keys are made from it."""
        return self._system or self.refresh()

    def refresh(self) -> System:
        """Connects, and from then on answers with what it found."""
        self._system, self.change = self._connected(lambda: self._found, _print_notes), None
        return self._system

    def run(self, run: Run) -> Finished:
        """Raises Cancelled if the keys were made for a toolchain that the device no longer has."""

        def work() -> Finished:
            if self.change and run.toolchain:
                raise Cancelled
            return self._exchange(run)

        with self._turn:
            start, before = time.monotonic(), self._traffic()
            finished = self._connected(work, run.heard)
            sent, received = (now - then for now, then in zip(self._traffic(), before, strict=True))
        beside_s = max(time.monotonic() - start - finished.seconds, 0)
        with open(run.log, "a", encoding="utf-8") as log:
            log.write(f"ssh: sent {sent} bytes, received {received}, ")
            log.write(f"and took {beside_s:.3f} s beside the stage's {finished.seconds:.3f} s\n")
        return finished

    def call(self, query: Query[T], timeout_s: float = 3600, heard: Listener | None = None) -> T:
        return self._call(self.run, query, timeout_s, heard or _print_notes)

    def close(self) -> None:
        """Ends the job that is running."""
        self._closed.set()
        if connection := self._connection:
            connection.close()

    def _traffic(self) -> tuple[int, int]:
        return sum(line.bytes_sent for line in self._wires), sum(line.bytes_received for line in self._wires)

    def _call(self, perform: Callable[[Run], Finished], query: Query[T], timeout_s: float, heard: Listener) -> T:
        files = flatten(query)
        if taken := next(filter(os.path.lexists, files.outputs.values()), None):
            raise KilnError(f"{taken} is there already: name a new one")
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            digests = self._digests.of(files.inputs)
            run = Run(
                os.urandom(16).hex(), query, digests, files.outputs, folder, f"{folder}/log", timeout_s, {}, heard
            )
            return answer_of(query, perform(run).value)

    def _connected(self, work: Callable[[], T], heard: Listener) -> T:
        with self._turn:
            try:
                return self._through_drops(work, heard)
            except StageFailed:
                raise
            except BaseException as error:
                self._hang_up()  # it may be in the middle of a job
                if isinstance(error, DeviceError | DeviceRefused):
                    self._failure = DeviceError(str(error))
                    raise self._failure from None
                raise

    def _through_drops(self, work: Callable[[], T], heard: Listener) -> T:
        host, patience_s = self._ssh.host, 0.0
        for _ in range(_DROPS):
            if self._failure:
                raise self._failure
            try:
                if not self._hello:
                    self._connect(patience_s, heard)
                return work()
            except LinkDropped:
                reason, patience_s = self._hang_up(), RECONNECT_S
            if self._closed.is_set():
                raise Cancelled
            heard(Note(f"the link to {host} dropped: connecting again"))
        raise DeviceError(f"the link to {host} dropped {_DROPS} times in one step ({reason}): check the device")

    def _connect(self, patience_s: float, heard: Listener) -> None:
        deadline, pause_s = time.monotonic() + patience_s, 0.5
        while not self._hello:
            self._connection = Connection(self._ssh)
            self._wires.append(self._connection.wire)
            try:
                if self._closed.is_set():
                    raise Cancelled
                self._hello = self._connection.open()
            except Unreachable:
                if self._closed.wait(min(pause_s, max(deadline - time.monotonic(), 0))):
                    raise Cancelled from None
                if time.monotonic() >= deadline:
                    raise
                pause_s = min(2 * pause_s, 5)
        if not self._target.cross:  # its keys hold nothing of the device, which only verifies
            self._read_toolchain(self._hello, heard)

    def _read_toolchain(self, hello: Hello, heard: Listener) -> None:
        def describe(query: DescribeToolchain) -> ToolchainFacts:
            return self._call(self._exchange, query, _DESCRIBE_TIMEOUT_S, heard)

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
        self._memory.keep(self._found)
        if self._system and (change := mismatch(asdict(self._system), asdict(self._found))):
            self.change = f"the toolchain of {host} has changed ({change})"

    def _exchange(self, run: Run) -> Finished:
        assert self._connection and self._hello
        settings = environment.settings(replace(self._target, machine=self._hello.machine))
        exchange = Exchange(self._connection.wire, self._ssh.host, self._hello.folder, run)
        return exchange.carry_out(self._packages, settings)

    @cached_property
    def _packages(self) -> dict[str, Package]:
        ours = Package.of(ROOT, source_files(PACKAGES, self._digests.file))
        keyed = self._toolchains.keyed_tinygrad_files  # an old tree's ONNX reader lies beside the package
        files = {os.path.normpath(f"tinygrad/{name}"): sha256 for name, sha256 in keyed.items()}
        tinygrad = Package.of(os.path.dirname(self._toolchains.package), files)
        return dict.fromkeys(PACKAGES, ours) | {"tinygrad": tinygrad}

    def _hang_up(self) -> str:
        """Returns the last that ssh had to say."""
        connection, self._connection, self._hello = self._connection, None, None
        if connection:
            connection.close()
        return connection.last_words() if connection else ""


def _print_notes(update: Update) -> None:
    """Outside a build, which has a display for them."""
    if isinstance(update, Note):
        print(update.text, file=sys.stderr, flush=True)
