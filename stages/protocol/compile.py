"""The parameters of the stages that prepare, compile and tune, and what a compile leaves."""

from dataclasses import dataclass

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import Signature, warp_signature
from stages.protocol.params import File, Out, Params, Record, Tuning, Uses


@dataclass(frozen=True)
class Prepare(Params):
    stage, uses, memory = "prepare.stage", Uses.TINYGRAD, 1

    source: File
    kind: str  # of device: cpu or gpu
    prepared: Out[File]


@dataclass(frozen=True)
class Capture:
    """What later stages need in order to load and call a pickle."""

    signature: Signature
    container: str
    digest: str  # of the compile-time output, on the selftest's inputs


@dataclass(frozen=True)
class Compiled:
    artifact: File
    capture: Record[Capture]


@dataclass(frozen=True)
class Network:
    """A component as it is compiled."""

    onnx: File
    signature: Record[Signature]


@dataclass(frozen=True)
class Warp:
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

    @property
    def tuning(self) -> Tuning | None:
        return self.optimize


@dataclass(frozen=True)
class CompileNetwork(Compile):
    stage = "compile.network"

    network: Network


@dataclass(frozen=True)
class CompileWarp(Compile):
    stage = "compile.warp"

    warp: Warp


@dataclass(frozen=True)
class CompileFused(Compile):
    stage = "compile.fused"

    wiring: Record[Wiring]
    networks: dict[str, Network]  # by component
    signature: Record[Signature] | None = None  # an export's, in place of the runtime's own


@dataclass(frozen=True)
class Tune(Params):
    stage, uses, cached, memory = "tune", Uses.DEVICE, False, 4

    networks: dict[str, Network]
    warps: tuple[Warp, ...]
    file: str  # the user's tuning file, which is added to and never replaced
    target: str
    seconds: float
