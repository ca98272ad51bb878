"""What the inspection of a released unit is given, and what it leaves for the report."""

from dataclasses import dataclass

from modelkiln_runtime.format.signature import Signature
from stages.protocol.params import File, Out, Params, Record, Uses


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    pixels: str  # base64 of Y, U and V for each pixel


@dataclass(frozen=True)
class View:
    name: str
    frame: Picture
    corners: tuple[tuple[float, float], ...]  # the corners, in `frame`, of the area that the matrix selects
    warped: Picture


@dataclass(frozen=True)
class Findings:
    buffers: tuple[tuple[int, ...], ...]  # for each launch of a kernel, the fingerprints of what it is given
    views: tuple[View, ...]


@dataclass(frozen=True)
class Inspect(Params):
    stage, uses = "tools.inspection.unit", Uses.DEVICE

    pieces: tuple[File, ...]  # the unit's file, or its parts
    container: str
    signature: Signature
    key: str | None  # this and the next are as a BundledUnit has them
    retargetable: bool
    camera: tuple[int, int] | None  # only a warp has one
    model_size: tuple[int, int]
    findings: Out[Record[Findings]]


@dataclass(frozen=True)
class Layer:
    name: str
    size: int  # the number of values in the weight by which it was recognised


@dataclass(frozen=True)
class NameLayers(Params):
    stage, uses, memory = "tools.inspection.layers", Uses.LIBRARIES, 1

    weights: File  # this and the next are as NetworkFiles has them
    parts: File
    layers: Out[Record[dict[str, Layer]]]  # by a weight's fingerprint
