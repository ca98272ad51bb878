"""The parameters of the stages that make and validate a twin. No input of theirs holds a trained weight."""

from dataclasses import dataclass

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import Signature
from stages.protocol.capabilities import Capabilities
from stages.protocol.params import File, Out, Params, Record, Tuning, Uses
from stages.protocol.rewriting import Rewriting
from stages.protocol.variant import GraphVariant, KernelVariant

# An outline is an ONNX file whose trained weights have no values. It has one of these two properties.
DIGEST = "digest"  # the model's architecture, once it is prepared for the target
OBSTACLE = "obstacle"  # why it can have no twin


@dataclass(frozen=True)
class TwinVerdict:
    is_needed: bool
    not_made: str | None = None  # why the check could not be made


@dataclass(frozen=True)
class TwinComponent:
    outline: File
    signature: Record[Signature]
    is_covered: Record[bool]  # whether the model's own samples switch all of it on


@dataclass(frozen=True)
class MakeTwin(Params):
    stage, uses = "twin.make", Uses.LIBRARIES

    components: dict[str, TwinComponent]
    wiring: Record[Wiring]
    input_ranges: dict[str, tuple[float, float]]
    rewriting: Rewriting
    variant: Record[GraphVariant]
    likes: tuple[str, ...]  # the kinds of unit that need expected outputs: components, and the fused model
    twin: Out[File]


@dataclass(frozen=True)
class TwinUnit:
    """One of the model's compiles, which is repeated with the twin's weights."""

    like: str
    signature: Record[Signature] | None
    container: str
    keeps_calls: bool


@dataclass(frozen=True)
class ValidateTwin(Params):
    stage, uses, memory = "twin.validate", Uses.DEVICE, 4

    twin: File
    wiring: Record[Wiring]
    units: dict[str, TwinUnit]
    optimize: Tuning | None
    variant: Record[KernelVariant]
    capabilities: Record[Capabilities]
    verdict: Out[Record[TwinVerdict]]

    @property
    def tuning(self) -> Tuning | None:
        return self.optimize
