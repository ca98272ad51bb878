"""The parameters of the stages that prepare and compile, and what a compile leaves."""

from dataclasses import dataclass, field
from typing import Any

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import Signature, warp_signature
from stages.protocol.capabilities import OWN_KERNELS, Capabilities
from stages.protocol.params import File, Out, Params, Record, Tuning, Uses
from stages.protocol.rewriting import Rewriting
from stages.protocol.variant import UNTUNED, GraphVariant, KernelVariant


@dataclass(frozen=True)
class Prepare(Params):
    stage, uses, memory = "validate.preparation", Uses.LIBRARIES, 3

    source: File
    normalized: File
    signature: Record[Signature]
    rewriting: Rewriting  # the target's default, which `variant` may change
    prepared: Out[File | None]  # needed only if the rewriting changes weights
    parts: Out[File]
    outline: Out[File | None] = None  # the normalised graph without its trained weights, from which a twin is made
    variant: Record[GraphVariant] = UNTUNED.graph


# These files are in the folder `parts`. `prepare` writes them so that a compile needs no ONNX library.
ARCHITECTURE = "architecture.json"
WHOLE = "whole.onnx"  # its large weights are references into the graph's own folder
WEIGHTLESS = "weightless.onnx"
SMALL_WEIGHTS = "weights.bin"


@dataclass(frozen=True)
class Weight(TensorSpec):
    name: str
    file: str | None  # in the graph's own folder; None for SMALL_WEIGHTS
    offset: int
    length: int


@dataclass(frozen=True)
class SectionEnd:
    """The end of a section of a deep graph, which tinygrad schedules before it sees the rest."""

    after: str  # the first result of the section's last node
    stored: tuple[str, ...]  # the values to compute, besides those that this node stores itself
    spent: tuple[str, ...]  # the results that the section is the last to read


@dataclass(frozen=True)
class Architecture:
    """A graph without its weights' values. Graphs that differ only in weights have one digest, and compile alike."""

    inputs: dict[str, TensorSpec]
    digest: str | None = None  # None where no weight could be taken out, and there is no WEIGHTLESS
    weights: tuple[Weight, ...] = ()  # in the order of their first use
    integers: dict[str, Any] = field(default_factory=dict)  # the values of the int64 constants, most of them shapes
    section_ends: tuple[SectionEnd, ...] = ()
    operators: tuple[str, ...] = ()  # each with the type that it reads, as in "Elu in float16"


@dataclass(frozen=True)
class Capture:
    """What later stages need in order to load and call a pickle."""

    signature: Signature
    container: str
    digest: str  # the hash of the output on the selftest's inputs, right after the compile
    capabilities: Capabilities  # those that the compile had
    architecture: str = ""  # a hash that is equal for pickles which differ only in their weights
    basics: tuple[str, ...] = ()  # the probe's basic checks that bear on it
    weights: tuple[tuple[int, int], ...] = ()  # as stages/compile/held_weights.py notes them


@dataclass(frozen=True)
class Compiled:
    artifact: File
    capture: Record[Capture]


@dataclass(frozen=True)
class NetworkFiles:
    """The files from which a component is compiled."""

    onnx: File
    parts: File
    signature: Record[Signature]


@dataclass(frozen=True)
class WarpSpec:
    kind: str  # driving_warp or monitoring_warp
    camera: tuple[int, int]
    model_size: tuple[int, int]

    @property
    def signature(self) -> Signature:
        return warp_signature(self.kind, self.camera, self.model_size)


@dataclass(frozen=True)
class Compile(Params):
    uses, memory, typical_s = Uses.DEVICE, 3, 12

    unit: Out[Compiled]
    container: str
    optimize: Tuning | None  # None leaves each kernel's options to tinygrad
    capabilities: Record[Capabilities]  # from the probe
    keeps_calls: bool = field(default=False, kw_only=True)  # whether it is for the sptg container
    variant: Record[KernelVariant] = field(default=UNTUNED.kernels, kw_only=True)

    def allowed(self) -> Capabilities:
        tuned = self.variant.read().own_kernels
        why = "the target's `optimize` is off" if tuned is None else "`tune` found the model faster without"
        unwanted = {} if (self.optimize if tuned is None else tuned) else dict.fromkeys(OWN_KERNELS, why)
        return self.capabilities.read().without(unwanted)

    def has_own_kernels(self) -> bool:
        return any(map(self.allowed().__contains__, OWN_KERNELS))

    def shortfalls(self) -> list[str]:
        had = self.unit.capture.read().capabilities
        return [*self.capabilities.read().shortfalls(), *had.shortfalls(known=self.allowed().disabled)]

    @property
    def tuning(self) -> Tuning | None:
        return self.optimize


@dataclass(frozen=True)
class CompileNetwork(Compile):
    stage = "compile.network"

    network: NetworkFiles


@dataclass(frozen=True)
class CompileWarp(Compile):
    stage = "compile.warp"

    warp: WarpSpec
    signature: Record[Signature] | None = None  # an export gives its own signature in place of the runtime's


@dataclass(frozen=True)
class CompileFused(Compile):
    stage = "compile.fused"

    wiring: Record[Wiring]
    networks: dict[str, NetworkFiles]  # by component
    signature: Record[Signature] | None = None  # an export gives its own signature in place of the runtime's
