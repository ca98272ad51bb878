"""The parameters of the stages that make and validate a twin. No input of theirs holds a trained weight."""

from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.format.toolchain import Toolchain
from stages.protocol.capabilities import Capabilities
from stages.protocol.compile import Capture, Compiled
from stages.protocol.params import File, Out, Params, Query, Record, Tuning, Uses
from stages.protocol.rewriting import Rewriting
from stages.protocol.variant import GraphVariant, KernelVariant

ON_THE_DEVICE = "twin_units"  # the folder of a build that `verify` takes them from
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
class TwinUnitFiles:
    """One compiled unit of a twin, with all that a device needs to check it."""

    folder: Path

    @property
    def compiled(self) -> Compiled:
        return Compiled(File(self.folder / "unit.pkl"), Record(self.folder / "capture.json", Capture))

    @property
    def cases(self) -> File:
        return File(self.folder / "cases.npz")

    @property
    def toolchain(self) -> Record[Toolchain]:
        return Record(self.folder / "toolchain.json", Toolchain)

    @property
    def wiring(self) -> Record[Wiring]:
        return Record(self.folder / "wiring.json", Wiring)


@dataclass(frozen=True)
class VerifyTwin(Query[bool]):
    """Checks a unit of a twin on this device. The answer is false if this machine cannot run it."""

    stage = "twin.verify"

    unit: File  # a TwinUnitFiles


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
    for_the_device: Out[File]  # it gets a TwinUnitFiles for each unit

    @property
    def tuning(self) -> Tuning | None:
        return self.optimize
