"""What a validation is given, and what it leaves for the release."""

import array
import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.manifest import Checks
from modelkiln_runtime.format.quantities import SliceError
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.format.times import Times
from stages.protocol.compile import Compiled
from stages.protocol.params import File, Out, Params, Record, Uses

if TYPE_CHECKING:
    from modelkiln_runtime.run.samples import Array

_KEPT_WHOLE = 32768  # more values than any driving model's output has
_MOST_VALUES = 8192  # a larger output is sampled down to this many values


@dataclass(frozen=True)
class Excerpt:
    """Every `stride`-th value of the flat output. The pipeline reads it without NumPy."""

    stride: int
    typecode: str  # a type code of the `array` module
    data: str  # base64

    @classmethod
    def of(cls, output: "Array") -> Self:
        stride = 1 if output.size <= _KEPT_WHOLE else -(-output.size // _MOST_VALUES)
        typecode = {"uint8": "B", "float32": "f"}.get(output.dtype.name, "d")
        return cls(stride, typecode, base64.b64encode(output.reshape(-1)[::stride].astype(typecode).tobytes()).decode())

    def values(self, span: slice) -> list[float]:
        """Returns the kept values that lie within a slice of the whole output."""
        first, last = (None if bound is None else -(-bound // self.stride) for bound in (span.start, span.stop))
        return list(map(float, array.array(self.typecode, base64.b64decode(self.data))[first:last]))


@dataclass(frozen=True)
class Answer:
    """What a unit gave for one input, and how far each value may be off. `diff` compares these."""

    outputs: dict[str, Excerpt]
    allowed: dict[str, Excerpt]

    @classmethod
    def of(cls, outputs: Mapping[str, "Array"], allowed: Mapping[str, "Array"]) -> Self:
        bounds = {name: Excerpt.of(allowed[name].astype("float32")) for name in outputs if name in allowed}
        return cls({name: Excerpt.of(output) for name, output in outputs.items()}, bounds)


@dataclass(frozen=True)
class Report:
    """The results of a validation that equal builds have in common. What varies between them is in Measurements."""

    artifact: str  # the sha256 of the file that was validated
    sources: tuple[str, ...]  # the sha256 of each ONNX file that it was validated against
    signature: Signature
    container: str
    checks: Checks
    kernels: int | None
    gflop: float | None


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel, or the sum of several. A figure is None where it could not be had."""

    name: str
    operations: int | None = None  # this and the next are tinygrad's estimates
    bytes_moved: int | None = None
    gated_reads: int | None = None  # the reads of a texture that depend on a condition
    ms: float | None = None
    launches: int = 1


def summed(name: str, launches: Iterable[Launch]) -> Launch:
    columns = zip(*(list(vars(each).values())[1:] for each in launches), strict=True)
    sums: list[Any] = [None if None in column else sum(column) for column in columns]
    return Launch(name, *(sums or (0, 0, 0, 0, 0)))


def with_times(launches: Sequence[Launch], times: Sequence[float] | None) -> tuple[Launch, ...]:
    if not launches or not times:
        return tuple(launches)
    return tuple(replace(launch, ms=ms) for launch, ms in zip(launches, times, strict=True))


def by_kernel(launches: Iterable[Launch]) -> list[Launch]:
    """Sums the launches that have one name. The slowest come first, or without times those that compute most."""
    groups: dict[str, list[Launch]] = {}
    for launch in launches:
        groups.setdefault(launch.name, []).append(launch)
    return sorted(starmap(summed, groups.items()), key=lambda each: (each.ms or 0, each.operations or 0), reverse=True)


@dataclass(frozen=True)
class Measurements:
    size: int
    step_ms: float | None
    host: str
    errors: dict[str, SliceError]
    outputs: dict[str, Excerpt] = field(default_factory=dict)  # the outputs on the selftest's inputs, for `diff`
    allowed: dict[str, Excerpt] = field(default_factory=dict)  # how far each of those values may be off, where known
    answers: dict[str, Answer] = field(default_factory=dict)  # for samples and frames, by a hash of their inputs
    launches: tuple[Launch, ...] = ()  # the kernels of one call, in order
    frames: dict[str, Times] = field(default_factory=dict)  # by camera, for the frames that end with this unit


@dataclass(frozen=True)
class UnitLimits:
    kernels: int | None = None
    step_ms: float | None = None
    timed_on: str | None = None  # a time that passed on one processor says nothing of another
    frame_ms: float | None = None
    is_a_frame: bool = False  # the model has no warp, so no drive times its frames or its kernels


@dataclass(frozen=True)
class Margins:
    """A value may be off by what the reference allows it, plus `rtol` of its size. `atol` replaces the former."""

    atol: float | None = None
    rtol: float | None = None


@dataclass(frozen=True)
class OwnTolerance:
    """The tolerance that a model's entry in the registry sets."""

    whole: Margins = Margins()
    slices: dict[str, Margins] = field(default_factory=dict)  # an output that has no slices goes by its own name
    driving: bool = False  # then `whole` does not loosen what steers or brakes
    widened: bool = False  # the target computes all of the model in float32, so nothing overflows


@dataclass(frozen=True)
class Validation:
    """One unit, and what it is checked against. An export's validation has one for each JIT in its files."""

    stage: ClassVar[str]

    unit: Compiled
    limits: UnitLimits
    for_the_device: Out[File | None]  # the expected outputs that a cross-build carries


@dataclass(frozen=True)
class NetworkValidation(Validation):
    stage = "validate.network"

    interface: Record[Interface]
    expected: File  # from `reference:<model>:<unit>`
    tolerance: OwnTolerance
    driving: bool


@dataclass(frozen=True)
class WarpValidation(Validation):
    stage = "validate.warp"

    camera: tuple[int, int]
    model_size: tuple[int, int]


@dataclass(frozen=True)
class FusedValidation(Validation):
    stage = "validate.fused"

    wiring: Record[Wiring]
    expected: File
    tolerance: OwnTolerance
    pose: bool = False  # whether to check the pose, since no network is validated alone


V = TypeVar("V", bound=Validation)


@dataclass(frozen=True)
class Validate(Params, Generic[V]):
    uses, memory, typical_s = Uses.DEVICE, 4, 3

    validation: V
    report: Out[Record[Report]]
    measurements: Out[Record[Measurements]]

    @property
    def stage(self) -> str:
        return self.validation.stage
