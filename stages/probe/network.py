"""The small network that the probe compiles, and its right outputs.

It has what could go wrong in a real one: a convolution, whose weights become textures on some devices; a stored
activation; a value computed from a weight alone; a shape read from a constant; and a state that each call updates.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from tinygrad import Tensor

from modelkiln_runtime.check import chain
from modelkiln_runtime.check.small_graphs import node, onnx_file
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import COMPUTE, HOST, Argument, Signature
from modelkiln_runtime.run.samples import Array
from stages.compile.compiler import Recipe
from stages.compile.runner import PreparedNetwork, Runner
from stages.protocol.compile import SMALL_WEIGHTS, WEIGHTLESS, WHOLE, Architecture, Weight

_IMAGE, _RESULT = (1, 4, 96, 96), (1, 32)
SCRATCH_BYTES = 96 * 96 * 32 * 2  # the activation, even in float16
FEWEST_KERNELS = 3  # for the activation, the output and the state
SIGNATURE = Signature(
    "network",
    {"x": Argument(_IMAGE, "float32", HOST), "total": Argument(_RESULT, "float32", COMPUTE)},
    {"y": TensorSpec(_RESULT, "float32")},
)
CHAIN_LENGTHS = (1, 104)  # the first is quick to call, and the second passes 2**17 launches in a segment's calls
_NODES = (  # the operator, its output, and its inputs
    "Conv mixed x filters",
    "Relu active mixed",
    "Contiguous stored active",
    "GlobalMaxPool peaks stored",
    "Reshape row peaks shape",
    "Mul squares roots roots",
    "Contiguous gains squares",
    "Mul y row gains",
)


def _weights(seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    return {"filters": random.random((32, 4, 1, 1), "f4") - 0.3, "roots": random.random(_RESULT, "f4") + 1}


def expected(seed: int, inputs: Mapping[str, Array]) -> tuple[Array, Array]:
    """The output, and the state afterwards."""
    filters, roots = _weights(seed).values()
    mixed = filters.reshape(32, 4) @ inputs["x"].reshape(4, -1)
    y = np.maximum(mixed, 0).max(axis=1) * roots**2
    return y, inputs["total"] + y


def recipe(folder: Path, seed: int) -> Recipe:
    weights, offset, entries = _weights(seed), 0, []
    for name, values in weights.items():
        entries.append(Weight(values.shape, "float32", name, None, offset, values.nbytes))
        offset += values.nbytes
    folder.mkdir(exist_ok=True)
    (folder / SMALL_WEIGHTS).write_bytes(b"".join(values.tobytes() for values in weights.values()))
    (folder / WHOLE).write_bytes(_onnx_file(weights))
    (folder / WEIGHTLESS).write_bytes(_onnx_file({}))
    architecture = Architecture({"x": TensorSpec(_IMAGE, "float32")}, "probe", tuple(entries))
    return Recipe(
        SIGNATURE, _build, {"probe": PreparedNetwork(folder, folder, architecture, SIGNATURE, {"": str(seed)})}
    )


def _build(runners: Mapping[str, Runner]) -> Callable[..., Tensor]:
    def step(x: Tensor, total: Tensor) -> Tensor:
        y = runners["probe"]({"x": x})["y"].realize()
        total.assign((total + y).contiguous().realize()).realize()  # through a copy, as a fused model does it
        return y

    return step


def chained(device: str, length: int) -> Recipe:
    return Recipe(chain.SIGNATURE, lambda runners: chain.function(device, length), relevant=length)


def _onnx_file(weights: Mapping[str, Array]) -> bytes:
    nodes, constants = (node(*text.split()) for text in _NODES), {**weights, "shape": np.array(_RESULT, np.int64)}
    return onnx_file(nodes, constants, TensorSpec(_IMAGE, "float32"), TensorSpec(_RESULT, "float32"))
