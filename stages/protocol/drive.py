"""The parameters of the stages that drive what ships, frame after frame."""

from dataclasses import dataclass

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.times import Times
from stages.protocol.compile import Compiled
from stages.protocol.params import File, Out, Params, Record, Uses
from stages.protocol.validate import Answer, OwnTolerance

# A long drive's files are not in its key, so the code that made them is.
COMPILERS = ("stages.compile.fused", "stages.compile.network", "stages.compile.warp")


@dataclass(frozen=True)
class Itinerary:
    """All that decides a model's drive, and what it should give."""

    sources: dict[str, File]  # by component
    wiring: Record[Wiring]
    cameras: tuple[tuple[int, int], ...]
    input_ranges: dict[str, tuple[float, float]]
    footage: File | None  # from `fetch:<model>:footage`
    seed: int = 0  # all models have the same, so that `diff` can compare any two; only benchmarks change it


@dataclass(frozen=True)
class DriveReference(Params):
    stage, uses, memory, typical_s = "reference.drive", Uses.LIBRARIES, 3, 3

    itinerary: Itinerary
    route: Out[File]
    expected: Out[File]

    @property
    def holds_footage(self) -> bool:
        return self.itinerary.footage is not None


@dataclass(frozen=True)
class FindFailedFrames(Params):
    """Writes the judged frames as one component's samples, for the search for a node."""

    stage, uses, cached, memory = "diagnosis.failed_frames", Uses.LIBRARIES, False, 4

    reference: Itinerary
    cause: str  # the failure's message, which names a frame
    component: str
    expected: Out[File]


@dataclass(frozen=True)
class Course:
    """A drive, and what it is judged by. It serves the model's own units and each of its exports."""

    wiring: Record[Wiring]
    route: File
    expected: File
    tolerance: OwnTolerance


@dataclass(frozen=True)
class DriveOutputs:
    for_the_device: File  # the drive that the release carries, for `verify`
    architecture: Record[str]  # a hash of all that was driven, but for its weights


@dataclass(frozen=True)
class Driven:
    """What the drive of a model's own units leaves for the release. Each table is by unit."""

    artifacts: dict[str, str]  # the sha256 of each file that was loaded
    passed: dict[str, tuple[str, ...]]
    answers: dict[str, dict[str, Answer]]


@dataclass(frozen=True)
class Timed:
    """What the timing of whole frames leaves for the release. Each table is by unit."""

    frames: dict[str, dict[str, Times]]  # by camera, under a frame's last unit
    checked: dict[str, bool]  # where there is a limit: whether the unit's frames could be held to it
    kernel_ms: dict[str, tuple[float, ...]]  # the time of each launch
    step_ms: dict[str, float | None]  # the time of one call, for a unit whose own validation held it to no limit
    host: str


@dataclass(frozen=True)
class FrameTiming:
    """Weights do not change a frame's time, so the long drive takes it once for an architecture."""

    cameras: tuple[tuple[int, int], ...]
    limit_ms: float | None
    timed_on: str | None  # as in UnitLimits
    timed: Out[Record[Timed]]


@dataclass(frozen=True)
class OwnUnits:
    units: dict[str, Compiled]
    course: Course


@dataclass(frozen=True)
class DriveUnits(Params):
    stage, uses, memory, typical_s = "validate.drive", Uses.DEVICE, 2, 3

    own: OwnUnits
    outputs: Out[DriveOutputs]
    driven: Out[Record[Driven]]


@dataclass(frozen=True)
class DriveLong(Params):
    """The first model of an architecture is driven, and the cache then answers for all the others."""

    stage, uses, memory, typical_s, example = "validate.drive", Uses.DEVICE, 2, 10, "own"

    own: OwnUnits
    architecture: Record[str]
    frames: Out[Record[int]]
    timing: FrameTiming | None

    @property
    def plugins(self) -> tuple[str, ...]:
        return COMPILERS
