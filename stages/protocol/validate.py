"""What a validation is given, and what it leaves for the release."""

import array
import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Generic, Self, TypeVar

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.manifest import Checks
from modelkiln_runtime.format.quantities import SliceError
from modelkiln_runtime.format.signature import Signature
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
class Measurements:
    size: int
    step_ms: float | None
    host: str
    errors: dict[str, SliceError]
    outputs: dict[str, Excerpt] = field(default_factory=dict)  # the outputs on the selftest's inputs, for `diff`
    allowed: dict[str, Excerpt] = field(default_factory=dict)  # how far each of those values may be off, where known
    answers: dict[str, Answer] = field(default_factory=dict)  # for samples and frames, by a hash of their inputs


@dataclass(frozen=True)
class UnitLimits:
    kernels: int | None = None
    step_ms: float | None = None
    timed_on: str | None = None  # a time that passed on one processor says nothing of another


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
