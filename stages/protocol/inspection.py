"""What the inspection of a released unit is given, and what it leaves for the report."""

from dataclasses import dataclass

from modelkiln_runtime.format.signature import Signature
from stages.protocol.params import File, Out, Params, Record, Uses


@dataclass(frozen=True)
class KernelTime:
    name: str
    launches: int
    ms: float  # the time of all its launches together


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
    kernels: tuple[KernelTime, ...]  # the slowest first
    untimed: str | None  # the reason, if no kernel could be timed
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
    timed_on: str
    findings: Out[Record[Findings]]
