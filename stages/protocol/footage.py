"""The parameters of the stages that read footage."""

from dataclasses import dataclass, field

from stages.protocol.compile import WarpSpec
from stages.protocol.params import File, Out, Params, Uses

FOOTAGE = "the footage"  # the name of its leg of a drive
# What a comma device calls each view's video in a segment's folder, the best first.
SEGMENT_FILES = {"road": ("fcamera.hevc", "qcamera.ts"), "wide": ("ecamera.hevc",), "driver": ("dcamera.hevc",)}


@dataclass(frozen=True)
class Overrides:
    """What the user's flags say of the footage. Each wins over its log."""

    focal_length: float | None = None
    calibration: list[float] | None = None
    inputs: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class DecodeFootage(Params):
    stage, uses, typical_s = "footage.decode", Uses.LIBRARIES, 5

    footage: File
    name: str  # the file's name, which tells its kind and its camera
    warps: tuple[WarpSpec, ...]  # the model's warps, of which one is chosen
    clip: Out[File]
