"""What the pipeline and a device's agent say to each other, and how each finds out that the other is gone.

A connection begins with Open and Hello. Then, for each job:

    pipeline                    agent
    AgentJob                    Waiting, if another build has the device
                                FilesWanted, for the inputs and code that it lacks
    Chunk...                    StageEvent and Appended, as the stage goes on
                                WhatIsNext, meanwhile
    Upcoming                    FilesWanted, for a piece of a later job's input
    Chunk...                    Failed, which ends the job, or else Finished
    FilesWanted                 Chunk and Repeat...
    OutputsReceived

The agent may send CannotServe at any time, and then hangs up. Both ends always run the same version of this file.
"""

import contextlib
import dataclasses
import json
import os
import queue
import select
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, get_args

from modelkiln_runtime.format import records
from modelkiln_runtime.format.manifest import Blob
from stages.protocol.failures import StageFailure

GREETING = b"modelkiln agent\n"  # a login script may print anything before it
SILENCE_S = 60.0  # after so long without a byte, the link counts as dropped
_HEARTBEAT_S = 5
_LENGTHS = struct.Struct("<II")  # the sizes of a frame's JSON and payload; both are 0 in a heartbeat


@dataclass(frozen=True)
class Open:
    host: str  # the device, as messages should name it
    folder: str
    limit_bytes: int


@dataclass(frozen=True)
class Hello:
    folder: str  # as an absolute path
    machine: str
    cpu_features: tuple[str, ...]
    clang: str | None


@dataclass(frozen=True)
class FileList:
    """Files and folders, by their paths below some folder."""

    files: dict[str, Blob]
    folders: tuple[str, ...] = ()  # those that must exist even if they are empty

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.files.values())


@dataclass(frozen=True)
class AgentJob:
    id: str  # equal for jobs that have equal results
    request: str  # for a fork server, with the device's paths
    settings: dict[str, str]
    packages: dict[str, Blob]  # the file that holds each package's FileList, by the package's name
    inputs: FileList
    followed: dict[str, str]  # files that the stage appends to, each with the text that it starts with
    timeout_s: float  # for the stage alone
    ends_in_s: float  # from its arrival, with any wait for the device or for files


@dataclass(frozen=True)
class Waiting:
    pass


@dataclass(frozen=True)
class FilesWanted:
    offsets: dict[str, int]  # by sha256, how much of each file is there already
    known: tuple[str, ...] = ()  # the sha256 of other files that are there, and may hold the same weights
    most_bytes: int | None = None  # a limit for each file, where only a piece is wanted


@dataclass(frozen=True)
class Chunk:
    """Its payload is the next bytes of the first file that is still lacking. One with no payload ends that file."""


@dataclass(frozen=True)
class Repeat:
    """It stands for a Chunk whose bytes are in one of the `known` files."""

    sha256: str
    offset: int
    length: int


@dataclass(frozen=True)
class WhatIsNext:
    pass


@dataclass(frozen=True)
class Upcoming:
    files: tuple[Blob, ...]  # the large inputs of the jobs that are waiting


@dataclass(frozen=True)
class StageEvent:
    event: str


@dataclass(frozen=True)
class Appended:
    """Its payload is what the stage added to a file that is followed."""

    file: str


@dataclass(frozen=True)
class Finished:
    outputs: FileList
    seconds: float
    value: Any = None  # a query's answer
    provisional: str | None = None  # why the outputs may serve only this build


@dataclass(frozen=True)
class Failed:
    failure: StageFailure


@dataclass(frozen=True)
class OutputsReceived:
    pass


@dataclass(frozen=True)
class CannotServe:
    """The device can take no job at all."""

    cause: str


Message = (
    Open
    | Hello
    | AgentJob
    | Waiting
    | FilesWanted
    | Chunk
    | Repeat
    | WhatIsNext
    | Upcoming
    | StageEvent
    | Appended
    | Finished
    | Failed
    | OutputsReceived
)
M = TypeVar("M", bound=Message)
_KINDS = {kind.__name__: kind for kind in (*get_args(Message), CannotServe)}


class LinkDropped(BaseException):
    """It derives from BaseException, so that no `except Exception` in the agent can swallow it."""


class DeviceRefused(Exception):
    """The other end sent CannotServe."""


class _Stream(Protocol):
    def fileno(self) -> int: ...


class Wire:
    """Any thread may send, and one may receive. `on_drop` must unblock whoever is sending."""

    def __init__(self, reader: _Stream, writer: _Stream, on_drop: Callable[[], None]) -> None:
        self._reader, self._writer, self._on_drop = reader, writer, on_drop
        self._frames: queue.Queue[tuple[bytes, bytes] | None] = queue.Queue(16)
        self._sending, self.dropped = threading.Lock(), threading.Event()
        self.bytes_sent = self.bytes_received = 0

    def start(self) -> None:
        for work in (self._listen, self._send_heartbeats):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: Message | CannotServe, payload: bytes = b"") -> None:
        """Never fails. `receive` reports a dropped link, once it has returned the other end's last messages."""
        header = json.dumps([type(message).__name__, message], default=dataclasses.asdict).encode()
        self._write(_LENGTHS.pack(len(header), len(payload)) + header, payload)

    def receive(self, timeout_s: float | None = None) -> tuple[Message, bytes]:
        """Raises queue.Empty if the time runs out."""
        if (frame := self._frames.get(timeout=timeout_s)) is None:
            self._frames.put(None)
            raise LinkDropped
        name, fields = json.loads(frame[0])
        message: Message | CannotServe = records.decode(_KINDS[name], fields)
        if isinstance(message, CannotServe):
            raise DeviceRefused(message.cause)
        return message, frame[1]

    def expect(self, kind: type[M], timeout_s: float | None = None) -> tuple[M, bytes]:
        message, payload = self.receive(timeout_s)
        if not isinstance(message, kind):
            raise ValueError(f"expected {kind.__name__}, and got {type(message).__name__}")
        return message, payload

    def _write(self, *pieces: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):
            for piece in pieces:
                left = memoryview(piece)
                self.bytes_sent += len(left)
                while left:
                    left = left[os.write(self._writer.fileno(), left) :]

    def _send_heartbeats(self) -> None:
        while not self.dropped.wait(_HEARTBEAT_S):
            self._write(_LENGTHS.pack(0, 0))

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                header, payload = map(self._read, _LENGTHS.unpack(self._read(_LENGTHS.size)))
                if header:
                    self._frames.put((header, payload))
        self.dropped.set()
        self._on_drop()
        self._frames.put(None)

    def _read(self, size: int) -> bytes:
        left, watch = memoryview(data := bytearray(size)), select.poll()
        watch.register(self._reader, select.POLLIN)
        while left:
            if not watch.poll(SILENCE_S * 1000) or not (count := os.readv(self._reader.fileno(), [left])):
                raise ConnectionError
            left = left[count:]
        self.bytes_received += size
        return bytes(data)
