"""The parameters of the stages that read what a model takes and gives."""

from dataclasses import dataclass

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import Bounds, Interface
from modelkiln_runtime.format.signature import Signature
from stages.protocol.params import File, Out, Params, Record, Uses


@dataclass(frozen=True)
class ReadComponent(Params):
    stage, uses = "metadata.component", Uses.TINYGRAD

    component: str
    onnx: File
    output_slices: tuple[tuple[str, Bounds], ...]  # this is not a dict, because the order is part of the key
    input_shapes: dict[str, tuple[int, ...]]
    metadata: Out[File]
    interface: Out[Record[Interface]]
    signature: Out[Record[Signature]]
    normalized: Out[File]  # the graph, whose large weights are references into the source's folder
    default_shapes: tuple[str, ...] = ()  # those of `input_shapes` that count only if they fit the file
    has_default_slices: bool = False  # if so, the file's own slices win


@dataclass(frozen=True)
class WireFamily(Params):
    stage = "metadata.family"

    interfaces: dict[str, Record[Interface]]  # by component
    model_size: tuple[int, int]
    frame_skip: int | None
    named_inputs: dict[str, list[str]]  # the inputs that the model must have, by the registry's key that names them
    input_ranges: dict[str, tuple[float, float]]
    tolerated: tuple[str, ...]  # the slices that have a tolerance of their own
    wiring: Out[Record[Wiring]]
    anonymous: Out[Record[Wiring] | None] = None  # the same without checkpoints, for steps that all models share
