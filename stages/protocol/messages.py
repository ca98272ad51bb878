"""What passes between the pipeline and a stage's process: a request one way, and events the other, a line for each."""

import base64
import dataclasses
import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, get_args

from modelkiln_runtime.format import records
from modelkiln_runtime.format.toolchain import Toolchain
from stages.protocol.failures import StageFailure
from stages.protocol.params import Params, flatten

_PICKLE_PROTOCOL = 5  # fixed, since a target may have another Python
END_WARM = b"\n"  # sent in place of a request, this makes a server end its warm process and answer with Exited


@dataclass(frozen=True)
class Context:
    """What a stage's `run` gets besides its parameters."""

    toolchain: dict[str, Any]  # the part of the toolchain that the stage uses
    scratch: Path  # a folder that is removed after the request
    cache: Path  # the local cache, shared with other builds
    # The capabilities that an earlier attempt at this request failed in, each with why.
    without: dict[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def tools(self) -> Toolchain:
        """The whole toolchain, which only a stage that uses or describes the device is given."""
        return records.decode(Toolchain, self.toolchain)

    @property
    def tinygrad_commit(self) -> str | None:
        """Only a stage that describes the toolchain is told the commit."""
        return self.toolchain.get("tinygrad_commit")

    @property
    def tinygrad_is_edited(self) -> bool:
        """Whether its checkout differs from that commit."""
        return bool(self.toolchain.get("tinygrad_is_edited"))


def pack(params: Params) -> str:
    return base64.b64encode(pickle.dumps(params, _PICKLE_PROTOCOL)).decode()


def unpack(packed: str) -> Params:
    params: Params = pickle.loads(base64.b64decode(packed))
    return params


@dataclass(frozen=True)
class Request:
    stage: str
    packed: str  # the parameters, which only the stage's own process unpacks
    toolchain: dict[str, Any]
    scratch: str
    cache: str
    log: str
    outputs: list[str]
    without: dict[str, str] = field(default_factory=dict)  # as in Context

    @classmethod
    def of(cls, params: Params, toolchain: Mapping[str, Any], scratch: str, cache: str, log: str) -> Self:
        return cls(
            params.stage, pack(params), dict(toolchain), scratch, cache, log, [*flatten(params).outputs.values()]
        )

    @property
    def kind(self) -> str:
        """The stage's folder, such as `compile`. A warm process serves only requests of one kind."""
        return self.stage.partition(".")[0]

    @property
    def context(self) -> Context:
        return Context(self.toolchain, Path(self.scratch), Path(self.cache), without=self.without)

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Self:
        return cls(**json.loads(line))


@dataclass(frozen=True)
class Progress:
    done: int
    total: int | None
    unit: str


@dataclass(frozen=True)
class Note:
    """A line for the user."""

    text: str
    is_of_stage: bool = False  # the stage itself said it, so a build that restores its outputs says it again


@dataclass(frozen=True)
class Want:
    """Asks the pipeline to bring a file from the remote cache into the local one. The stage waits for an empty line."""

    name: str


@dataclass(frozen=True)
class Alone:
    """Asks the pipeline to pause every other stage, and waits for an empty line. With `is_on` false, they resume."""

    is_on: bool


@dataclass(frozen=True)
class Provisional:
    """The run met a fault that may be temporary. Its outputs serve this build, but are not kept for a later one."""

    reason: str


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Returned:
    """The answer to a Query."""

    value: Any


@dataclass(frozen=True)
class Raised:
    failure: StageFailure


@dataclass(frozen=True)
class Exited:
    """The last event of a request whose process has ended."""

    status: int


@dataclass(frozen=True)
class StaysWarm:
    """The last event of a request that succeeded, and whose process waits for another."""

    resident_bytes: int


Update = Progress | Note  # what a display shows
Event = Progress | Note | Want | Alone | Provisional | Started | Returned | Raised | Exited | StaysWarm
_EVENTS = {kind.__name__: kind for kind in get_args(Event)}


def encode_event(event: Event) -> bytes:
    return json.dumps([type(event).__name__, dataclasses.asdict(event)]).encode() + b"\n"


def decode_event(line: bytes) -> Event:
    name, fields = json.loads(line)
    event: Event = records.decode(_EVENTS[name], fields)
    return event
