"""Three ways to bring a component in. Each makes a folder with model.onnx and its external data."""

from dataclasses import dataclass, field

from stages.protocol.params import File, Out, Params, Unkeyed, Uses


@dataclass(frozen=True)
class FetchLocal(Params):
    stage, cached = "fetch.local", False

    onnx: Out[File]
    label: str  # the file as the user knows it
    sha256: str | None
    pieces: tuple[File, ...]  # the file, or its parts
    index: File | None = None  # the parts' index file, which holds the whole file's hash
    external: dict[str, File] = field(default_factory=dict)
    external_sha256: dict[str, str] = field(default_factory=dict)  # the registry's pins


@dataclass(frozen=True)
class FetchRemote(Params):
    stage, cached = "fetch.remote", False  # the stage keeps its downloads in the cache itself

    onnx: Out[File]
    urls: Unkeyed[tuple[str, ...]]  # the hash says what is fetched, and a URL may hold credentials
    sha256: str
    size: int | None = None
    external: dict[str, str] = field(default_factory=dict)  # the sha256 of each file of external data


@dataclass(frozen=True)
class Synthesize(Params):
    stage, uses = "synthetic.build", Uses.LIBRARIES

    onnx: Out[File]
    family: str
    component: str
    seed: int
    size: str
