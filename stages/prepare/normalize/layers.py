"""Layers that are exported with settings which tinygrad does not have."""

import numpy as np
from onnx import NodeProto

from stages.prepare.editing import attribute
from stages.prepare.normalize.writer import Refused, Results, Writer, attributes_of, drop_attributes, inputs_of


def dropout(write: Writer, node: NodeProto) -> Results:
    value, ratio, training = inputs_of(node, 3)
    if training and write.value(training) and (not ratio or write.value(ratio)):
        raise Refused("drops values at random, so nothing could validate it: export the model in evaluation mode")
    return [value, *(write("Expand", np.True_, write.shape(value)) for _ in node.output[1:])]


def compute_in_float32(write: Writer, node: NodeProto) -> Results:
    """A normalisation may ask for another type for its statistics, and tinygrad has only the default."""
    drop_attributes(node, "stash_type")
    return None


def layer_norm(write: Writer, node: NodeProto) -> Results:
    """Older trees need a bias."""
    if len(node.input) == 2:
        node.input.append(write.like(node.input[1], 0))
    return compute_in_float32(write, node)


def group_norm(write: Writer, node: NodeProto) -> Results:
    """Before opset 21, its scale and bias have a value for each group, not for each channel."""
    if write.opset >= 21:
        return compute_in_float32(write, node)
    shape = write.shape(node.input[0])
    groups = write.reshape(node.input[0], [shape[0], attribute(node, "num_groups"), -1])
    result = write("InstanceNormalization", groups, *node.input[1:], epsilon=attribute(node, "epsilon"))
    return write.reshape(result, shape)


def standardize(write: Writer, node: NodeProto) -> Results:
    """MeanVarianceNormalization, whose `axes` tinygrad does not take."""
    value, axes = node.input[0], attribute(node, "axes", [0, 2, 3])
    centred = write("Sub", value, write.reduce("ReduceMean", value, axes))
    deviation = write("Sqrt", write.reduce("ReduceMean", write("Mul", centred, centred), axes))
    return write("Div", centred, write("Add", deviation, write.like(value, attribute(node, "epsilon", 1e-9))))


def hardmax(write: Writer, node: NodeProto) -> Results:
    """Older trees lack it."""
    shape = write.shape(value := node.input[0])
    axis = attribute(node, "axis", -1) % len(shape)
    places = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return write.cast(write("Equal", write("ArgMax", value, axis=axis), places), write.dtype(value))


def across_channels(write: Writer, node: NodeProto) -> Results:
    """tinygrad's LRN takes only images."""
    if len(shape := write.shape(node.input[0])) == 4:
        return None
    return write.reshape(write("LRN", write.reshape(node.input[0], [*shape[:2], -1, 1]), **attributes_of(node)), shape)


def unit_length(write: Writer, node: NodeProto) -> Results:
    """LpNormalization leaves a row of zeros as it is."""
    value = node.input[0]
    length = write.reduce(f"ReduceL{attribute(node, 'p', 2)}", value, [attribute(node, "axis", -1)])
    is_zero = write("Equal", length, write.like(value, 0))
    return write("Div", value, write("Where", is_zero, write.like(value, 1), length))


RULES = {
    "Dropout": dropout,
    "GroupNormalization": group_norm,
    "Hardmax": hardmax,
    "LayerNormalization": layer_norm,
    "LpNormalization": unit_length,
    "LRN": across_channels,
    "MeanVarianceNormalization": standardize,
    "RMSNormalization": compute_in_float32,
}
