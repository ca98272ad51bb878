"""The parameters of the stages that make validation's inputs and expected outputs. They hold nothing of a target."""

from dataclasses import dataclass, field

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.manifest import Coverage
from modelkiln_runtime.format.signature import Signature
from stages.protocol.params import File, Out, Params, Record, Uses


@dataclass(frozen=True)
class MakeReference(Params):
    stage, uses, memory, typical_s = "reference.stage", Uses.LIBRARIES, 3, 3

    input_ranges: dict[str, tuple[float, float]]
    expected: Out[File]
    footage: File | None = field(default=None, kw_only=True)  # the decoded clip, from which samples are taken
    seed: int = field(default=0, kw_only=True)  # the benchmarks draw other samples for the same files with this

    @property
    def holds_footage(self) -> bool:
        return self.footage is not None


@dataclass(frozen=True)
class Vision:
    """The vision model's reference, from whose outputs a policy's reference takes its features."""

    interface: Record[Interface]
    expected: File


@dataclass(frozen=True)
class Covered:
    """How much of a network its samples switch on."""

    coverage: Record[Coverage]
    is_whole: Record[bool]  # a twin's key holds only this, since the figures differ from model to model


@dataclass(frozen=True)
class NetworkReference(MakeReference):
    onnx: File
    interface: Record[Interface]
    signature: Record[Signature]
    driving: bool
    vision: Vision | None
    covered: Out[Covered]


@dataclass(frozen=True)
class FusedReference(MakeReference):
    sources: dict[str, File]  # by component
    wiring: Record[Wiring]
    vision_coverage: Record[Coverage] | None = None  # it tells which frames of the footage were chosen
