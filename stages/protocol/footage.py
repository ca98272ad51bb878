"""The parameters of the stages that check a model on footage. Only the one that drives needs the device."""

from dataclasses import dataclass

from modelkiln_runtime.format.families import Wiring
from stages.protocol.compile import Compiled, WarpSpec
from stages.protocol.params import File, Out, Params, Record, Uses
from stages.protocol.validate import OwnTolerance

# What a comma device calls each view's video in a segment's folder, the best first.
SEGMENT_FILES = {"road": ("fcamera.hevc", "qcamera.ts"), "wide": ("ecamera.hevc",), "driver": ("dcamera.hevc",)}


@dataclass(frozen=True)
class DecodeFootage(Params):
    stage, uses, typical_s = "footage.decode", Uses.LIBRARIES, 5

    footage: File
    name: str  # the file's name, which tells its kind and its camera
    warps: tuple[WarpSpec, ...]  # the model's warps, of which one is chosen
    clip: Out[File]


@dataclass(frozen=True)
class DriveFootage(Params):
    stage, uses, memory, typical_s = "footage.drive", Uses.DEVICE, 2, 10

    clip: File
    wiring: Record[Wiring]
    units: dict[str, Compiled]
    own_tolerance: OwnTolerance
    log: Out[File]
    tolerance: Out[File]  # with the target's precision, so that the judge needs nothing of the target


@dataclass(frozen=True)
class Drive:
    """The files that are needed to judge a drive through footage."""

    clip: File
    log: File
    tolerance: File
    wiring: Record[Wiring]
    sources: dict[str, File]  # by component


@dataclass(frozen=True)
class JudgeFootage(Params):
    stage, uses, memory, typical_s = "footage.judge", Uses.LIBRARIES, 4, 10

    drive: Drive
    passed: Out[Record[dict[str, str]]]  # the sha256 of each unit that was driven


@dataclass(frozen=True)
class FindFailedFrames(Params):
    """Finds the component that failed on footage, and writes the judged frames as samples for the search for a node."""

    stage, uses, cached, memory = "footage.failed_frames", Uses.LIBRARIES, False, 4

    drive: Drive
    component: Out[Record[str]]
    expected: Out[File]
