"""How each kind of unit is called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from .camera import nv12_layout
from .families import DRIVING, Wiring
from .interface import Interface, TensorSpec

# Where an argument lives: on the networks' device, on the warp's, or on tinygrad's NPY device.
COMPUTE, WARP, HOST = "compute", "warp", "host"
FLAT_NETWORK = "flat_network"  # a network that returns a tuple of flat tensors
PACKED = "packed_npy_inputs"
PREVIOUS = "previous hidden_state"  # a part of the packed tensor; no ONNX input is named with a space
CLAMPED_WARP = "clamped_monitoring_warp"  # it repeats the frame's border, where the usual one gives a constant
FRAMES, MATRICES = (
    ("frame", "big_frame"),
    ("tfm", "big_tfm"),
)  # a warp's arguments, the road camera's first
IMAGE_QUEUES = {"img_q": "img", "big_img_q": "big_img"}  # a warp may keep these queues, and give these images
# How a JIT gives its outputs: in a tuple, as one bare tensor, or by assigning the caller's OUTPUT_BUFFERS.
TUPLE, TENSOR, BUFFERS = "tuple", "tensor", "buffers"
OUTPUT_BUFFERS = "output_buffers"

T = TypeVar("T")


@dataclass(frozen=True)
class Argument(TensorSpec):
    place: str
    bound: int | None = None  # the number of rows that an integer input indexes


@dataclass(frozen=True)
class Block(Argument):
    """One tensor that holds the bytes of several arguments, back to back."""

    parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Convention:
    """How a fork passes a signature's arguments and takes its outputs, where that is not as the runtime does.

    A state is updated in place, unless it is among `successors` or `returns`.
    """

    names: dict[str, str] = field(default_factory=dict)  # the fork's, for arguments and outputs
    order: tuple[str, ...] = ()  # the arguments' names, if they go by position
    blocks: dict[str, Block] = field(default_factory=dict)  # by keyword
    views: tuple[str, ...] = ()  # the arguments and blocks that are views at offsets into one buffer
    results: str = TUPLE
    returns: tuple[str, ...] = ()  # the tuple's order, if it also has states, which the caller then passes again
    # Each state maps to the tensor that gets its next value. Among the output buffers, that is the state's own
    # memory. Otherwise it is one more keyword, and the caller swaps the two after each call.
    successors: dict[str, str] = field(default_factory=dict)

    def renamed(self, values: Mapping[str, T]) -> dict[str, T]:
        return {self.names.get(name, name): value for name, value in values.items()}


@dataclass(frozen=True)
class Signature:
    kind: str  # network, flat_network, step, driving_warp, monitoring_warp or clamped_monitoring_warp
    arguments: dict[str, Argument]
    outputs: dict[str, TensorSpec]
    packed: dict[str, int] = field(default_factory=dict)  # the parts of the packed tensor, and their sizes
    convention: Convention | None = None
    camera: tuple[int, int] | None = None  # the frames' size, for a fused model that also warps

    @property
    def loose(self) -> set[str]:
        """The arguments for which any tensor will do. A fork copies the others into a block or a view, which stays."""
        convention = self.convention or Convention()
        return set(self.arguments).difference(convention.views, *(each.parts for each in convention.blocks.values()))

    @property
    def is_warp(self) -> bool:
        return self.kind.endswith("warp")

    @property
    def monitors(self) -> bool:
        return self.kind.endswith("monitoring_warp")

    @property
    def positional(self) -> bool:
        """Where it has no convention."""
        return self.monitors

    @property
    def place(self) -> str:
        """Where it runs."""
        return self.arguments["frame"].place if self.is_warp else COMPUTE


def _widened(dtype: str) -> str:
    return "float32" if "float" in dtype else dtype


def network_signature(component: str, interface: Interface, bounds: Mapping[str, int] | None = None) -> Signature:
    def dtype_of(name: str, spec: TensorSpec) -> str:
        return "uint8" if component in DRIVING and "img" in name else _widened(spec.dtype)

    arguments = {
        name: Argument(spec.shape, dtype_of(name, spec), COMPUTE if "img" in name else HOST, (bounds or {}).get(name))
        for name, spec in interface.inputs.items()
    }
    outputs = {
        name: TensorSpec(spec.shape, "float32" if len(interface.outputs) == 1 else _widened(spec.dtype))
        for name, spec in interface.outputs.items()
    }
    return Signature("network", arguments, outputs)


def warp_signature(kind: str, camera: Sequence[int], model_size: Sequence[int]) -> Signature:
    frame = Argument((nv12_layout(*camera).size,), "uint8", WARP)
    matrix = Argument((3, 3), "float32", HOST)
    width, height = model_size
    if kind != "driving_warp":
        return Signature(kind, {"frame": frame, "tfm": matrix}, {"warped": TensorSpec((1, width * height), "uint8")})
    arguments = {"frame": frame, "big_frame": frame, "tfm": matrix, "big_tfm": matrix}
    return Signature(kind, arguments, {"warped": TensorSpec((2, 6, height // 2, width // 2), "uint8")})


def fused_signature(wiring: Wiring) -> Signature:
    """The caller owns the queues and states, and the step updates them in place."""
    width, height = wiring.model_size
    arguments = {"warped": Argument((2, 6, height // 2, width // 2), "uint8", WARP)}
    arguments |= {queue.name: Argument(queue.spec.shape, queue.spec.dtype, COMPUTE) for queue in wiring.queues}
    for name in wiring.states:
        state = network_signature("supercombo", wiring.interfaces["supercombo"]).arguments[name]
        arguments[name] = Argument(state.shape, state.dtype, COMPUTE)
    packed = {wiring.desire: wiring.inputs[wiring.desire].shape[-1]} if wiring.desire else {}
    packed |= {name: spec.size for name, spec in wiring.given.items()}
    if packed:
        arguments[PACKED] = Argument((sum(packed.values()),), "float32", HOST)
    outputs = {name: TensorSpec((1, interface.width), "float32") for name, interface in wiring.interfaces.items()}
    return Signature("step", arguments, outputs, packed)
