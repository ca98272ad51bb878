"""Does at build time the arithmetic that involves only weights."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from stages.prepare.editing import Array, Tensor, array_of, converted, lazy, reshaped, shape_of, transposed
from stages.prepare.nodes import Input, attribute, constant, constants, known_shape, only_reader, set_input
from stages.prepare.operators import RESHAPES
from stages.prepare.writer import Results, Writer, rewrite

_LARGEST_COMPUTED = 1 << 22  # elements; results of arithmetic are held in memory
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


def fold_constants(model: ir.Model) -> None:
    """Replaces views and arithmetic of constants with their results."""
    rewrite(model, lambda write, node: write.operand(_folded(node)))


def _folded(node: ir.Node) -> Tensor | Array | None:
    if not (operands := constants(node.inputs)) or node.outputs[0].is_graph_output():
        return None
    first, shape = operands[0], known_shape(node.outputs[0])
    if node.op_type == "Identity":
        return first
    if node.op_type == "Transpose":
        return transposed(first, attribute(node, "perm") or range(len(shape_of(first)))[::-1])
    if node.op_type in RESHAPES and shape is not None and all(shape):
        return reshaped(first, shape)
    if first.dtype.numpy().kind != "f":
        return None
    if node.op_type == "Cast" and attribute(node, "to") == ir.DataType.FLOAT16:
        return converted(first, ir.DataType.FLOAT16)
    if node.op_type in _ARITHMETIC and all(operand.size <= _LARGEST_COMPUTED for operand in operands):
        with np.errstate(all="ignore"):
            return _ARITHMETIC[node.op_type](*map(array_of, operands))
    return None


def fold_scales(model: ir.Model) -> None:
    """Folds batch normalisation, and each channel's scale and shift, into the convolution before them.

    Weights in float16 are left alone: scaling would round them a second time.
    """
    rewrite(model, _into_convolution)


def _into_convolution(write: Writer, node: ir.Node) -> Results:
    value = next((each for each in node.inputs if not constant(each)), None)
    if not value or not (layer := value.producer()) or layer.op_type != "Conv" or not only_reader(value):
        return None
    if not (parameters := constants(layer.inputs[1:])) or (weights := parameters[0]).dtype != ir.DataType.FLOAT:
        return None
    if not (found := _scale_and_shift(node, value, shape := shape_of(weights))):
        return None
    scale, shift = found
    factors = scale.astype(np.float32).reshape(-1, *[1] * (len(shape) - 1))
    bias = array_of(parameters[1]) * scale + shift if len(parameters) > 1 else shift
    set_input(layer, 1, write.operand(lazy(shape, weights.dtype, lambda: array_of(weights) * factors)))
    set_input(layer, 2, write.operand(bias.astype(np.float32)))
    return value


def _scale_and_shift(node: ir.Node, value: Input, weights_shape: tuple[int, ...]) -> tuple[Array, Array] | None:
    """Returns them if the node computes `value * scale + shift`, with constants for each channel."""
    if not (operands := constants([each for each in node.inputs if each is not value])):
        return None
    channels = weights_shape[0]
    if node.op_type == "BatchNormalization" and len(node.outputs) == 1 and not attribute(node, "training_mode"):
        if any(shape_of(operand) != (channels,) for operand in operands) or node.inputs[0] is not value:
            return None
        gain, offset, mean, variance = (array_of(operand).astype(np.float64) for operand in operands)
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scale, offset - mean * scale
    per_channel = (channels, *[1] * (len(weights_shape) - 2))
    if node.op_type in ("Add", "Mul") and shape_of(operands[0]) in ((), (1,), per_channel, (1, *per_channel)):
        vector = np.broadcast_to(array_of(operands[0]).astype(np.float64).reshape(-1), channels)
        return (vector, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), vector)
    return None
