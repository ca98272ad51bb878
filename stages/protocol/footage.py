"""The parameters of the stages that read footage."""

from dataclasses import dataclass, field

from stages.protocol.compile import WarpSpec
from stages.protocol.params import File, Out, Params, Query, Uses

FOOTAGE = "the footage"  # the name of its leg of a drive
HISTORY_FRAMES = 140  # 7 s, which fill the longest history of any model
FED_BACK = ("prev_desired_curv", "prev_desired_curvs")  # the inputs that take a model's own last curvatures
CARS_CURVATURE = "desired_curvature"  # a decoded clip has what the car desired under this name, among its inputs


def curvature_ages(rows: int, frame_skip: int) -> range:
    """For each row of `prev_desired_curv`, oldest first: how many frames before the last one it was desired."""
    return range(0, rows * frame_skip, frame_skip)[::-1] if rows < 99 else range(rows)[::-1]


@dataclass(frozen=True)
class Overrides:
    """What the user's flags say of the footage. Each wins over its log."""

    focal_length: float | None = None
    calibration: list[float] | None = None
    inputs: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class DeviceFile:
    path: str  # on the device
    place: str  # in the folder that holds the copy of the footage
    size: int
    modified: int


@dataclass(frozen=True)
class ListFootage(Query[tuple[tuple[DeviceFile, ...], ...]]):
    """Lists the files of each segment that are worth copying, or the one file that the footage is."""

    stage = "footage.on_device"

    path: str


@dataclass(frozen=True)
class CopyFootage(Query[None]):
    stage = "footage.on_device"

    files: tuple[DeviceFile, ...]
    folder: Out[File]


@dataclass(frozen=True)
class DecodeFootage(Params):
    stage, uses, typical_s, holds_footage = "footage.decode", Uses.LIBRARIES, 5, True

    footage: File
    name: str  # the file's name, which tells its kind and its camera
    warps: tuple[WarpSpec, ...]  # the model's warps, of which one is chosen
    clip: Out[File]
    segment: str = ""  # the one to take, where `footage` is a folder of downloads from several
