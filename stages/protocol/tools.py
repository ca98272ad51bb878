"""What commands have a child process do or find out, outside any step."""

from dataclasses import dataclass, field

from modelkiln_runtime.verify import Verdict
from stages.protocol.params import File, Out, Query


@dataclass(frozen=True)
class Pinned:
    sha256: str
    size: int
    external_data: dict[str, str]


@dataclass(frozen=True)
class Pin(Query[dict[str, Pinned]]):
    """Downloads and hashes files: each component's `urls`, or else the first kind of model in `search` that exists."""

    stage = "tools.pin"

    urls: dict[str, str] = field(default_factory=dict)
    search: tuple[dict[str, list[str]], ...] = ()


@dataclass(frozen=True)
class Download(Query[None]):
    stage = "tools.download"

    url: str
    most_bytes: int
    file: Out[File]


@dataclass(frozen=True)
class Verify(Query[Verdict]):
    stage = "tools.verify"

    release: File
    measurements: Out[File | None] = None  # a copy of the release's file, with a cross-build's pass updated
    outlasts: bool = True  # as `modelkiln_runtime.verify.verify` takes it


@dataclass(frozen=True)
class CopyTuned(Query[int]):
    """Copies a release with timed work-group sizes, and returns the number of kernels that were tuned."""

    stage = "tools.tuned_copy"

    release: File
    copy: Out[File]
