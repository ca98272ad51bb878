"""Does at build time the arithmetic that involves only weights."""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto, helper

from stages.prepare.editing import Array, Constant, Graph, attribute

_LARGEST_COMPUTED = 1 << 22  # elements; results of arithmetic are held in memory
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


def _folded(graph: Graph, node: NodeProto) -> Constant | None:
    operands = [graph.constants[name] for name in node.input]
    first, shape = operands[0], graph.shapes.get(node.output[0], (None,))
    if node.op_type == "Identity":
        return first
    if node.op_type == "Transpose":
        return first.transpose(attribute(node, "perm") or range(len(first.shape))[::-1])
    if node.op_type in ("Flatten", "Reshape", "Squeeze", "Unsqueeze") and None not in shape:
        return first.reshape([size or 0 for size in shape])
    if first.dtype.kind != "f":
        return None
    if node.op_type == "Cast" and np.dtype(helper.tensor_dtype_to_np_dtype(attribute(node, "to"))) == np.float16:
        return first.astype(np.float16)
    if node.op_type in _ARITHMETIC and all(operand.size <= _LARGEST_COMPUTED for operand in operands):
        with np.errstate(all="ignore"):
            return Constant.of(np.asarray(_ARITHMETIC[node.op_type](*(operand.read() for operand in operands))))
    return None


def fold_constants(graph: Graph) -> None:
    """Replaces views and arithmetic of constants with their results."""
    for node in graph.take_nodes():
        is_constant = node.input and all(name in graph.constants for name in node.input)
        if is_constant and node.output[0] not in graph.outputs and (result := _folded(graph, node)):
            graph.constants[node.output[0]] = result
        else:
            graph.nodes.append(node)


def _scale_and_shift(graph: Graph, node: NodeProto, value: str, weights: Constant) -> tuple[Array, Array] | None:
    """For a node that does `value * scale + shift` with constants for each channel."""
    channels, others = weights.shape[0], [name for name in node.input if name != value]
    if not others or not all(name in graph.constants for name in others):
        return None
    operands = [graph.constants[name] for name in others]
    if node.op_type == "BatchNormalization" and len(node.output) == 1 and not attribute(node, "training_mode"):
        if any(operand.shape != (channels,) for operand in operands) or node.input[0] != value:
            return None
        gain, offset, mean, variance = (operand.read().astype(np.float64) for operand in operands)
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scale, offset - mean * scale
    per_channel = (channels, *[1] * (len(weights.shape) - 2))
    if node.op_type in ("Add", "Mul") and operands[0].shape in ((), (1,), per_channel, (1, *per_channel)):
        vector = np.broadcast_to(operands[0].read().astype(np.float64).reshape(-1), channels)
        return (vector, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), vector)
    return None


def _scaled(weights: Constant, scale: Array) -> Constant:
    factors = scale.astype(weights.dtype).reshape(-1, *[1] * (len(weights.shape) - 1))
    return Constant(weights.shape, weights.dtype, lambda: weights.read() * factors)


def fold_scales(graph: Graph) -> None:
    """Folds batch normalisation, and each channel's scale and shift, into the convolution before them.

    Weights in float16 are left alone: scaling would round them a second time.
    """
    only_readers, absorbed = graph.only_readers(), set()
    for node in graph.take_nodes():
        if node.output[0] in absorbed:
            continue
        graph.nodes.append(node)
        if node.op_type != "Conv" or not all(name in graph.constants for name in node.input[1:]):
            continue
        while (weights := graph.constants[node.input[1]]).dtype == np.float32 and node.output[0] in only_readers:
            reader = only_readers[node.output[0]]
            if (found := _scale_and_shift(graph, reader, node.output[0], weights)) is None:
                break
            scale, shift = found
            bias = graph.constants[node.input[2]].read() * scale + shift if len(node.input) > 2 else shift
            folded = _scaled(weights, scale), Constant.of(bias.astype(np.float32))
            node.input[1:] = [graph.add_constant(constant) for constant in folded]
            node.output[0] = reader.output[0]
            absorbed.add(reader.output[0])
