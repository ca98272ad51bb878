"""How each kind of unit is called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .camera import nv12_layout
from .families import DRIVING, Wiring
from .interface import Interface, TensorSpec

# Where an argument lives: on the networks' device, on the warp's, or on tinygrad's NPY device.
COMPUTE, WARP, HOST = "compute", "warp", "host"
FLAT_NETWORK = "flat_network"  # a network that returns a tuple of flat tensors
PACKED = "packed_npy_inputs"
PREVIOUS = "previous hidden_state"  # a part of the packed tensor; no ONNX input is named with a space


@dataclass(frozen=True)
class Argument(TensorSpec):
    place: str
    bound: int | None = None  # the number of rows that an integer input indexes


@dataclass(frozen=True)
class Signature:
    kind: str  # network, flat_network, step, driving_warp or monitoring_warp
    arguments: dict[str, Argument]
    outputs: dict[str, TensorSpec]
    packed: dict[str, int] = field(default_factory=dict)  # the parts of the packed tensor, and their sizes

    @property
    def is_warp(self) -> bool:
        return self.kind.endswith("warp")

    @property
    def positional(self) -> bool:
        return self.kind == "monitoring_warp"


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
    if kind == "monitoring_warp":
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
