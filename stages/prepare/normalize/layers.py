"""Layers that are exported with settings which tinygrad does not have."""

import numpy as np
import onnx_ir as ir

from stages.prepare.nodes import attribute, attributes_of, drop_attributes, inputs_of, set_input
from stages.prepare.writer import Refused, Results, Writer


def dropout(write: Writer, node: ir.Node) -> Results:
    value, ratio, training = inputs_of(node, 3)
    if training and write.value(training) and (not ratio or write.value(ratio)):
        raise Refused("drops values at random, so nothing could validate it: export the model in evaluation mode")
    return [value, *(write("Expand", np.True_, write.shape(value)) for _ in node.outputs[1:])]


def drop_stash_type(write: Writer, node: ir.Node) -> Results:
    """A normalisation may ask for another type for its statistics, and tinygrad has only the default."""
    drop_attributes(node, "stash_type")
    return None


def layer_norm(write: Writer, node: ir.Node) -> Results:
    """Older tinygrads need a bias."""
    if len(node.inputs) == 2:
        set_input(node, 2, write.like(node.inputs[1], 0))
    return drop_stash_type(write, node)


def group_norm(write: Writer, node: ir.Node) -> Results:
    """Before opset 21, its scale and bias have a value for each group, not for each channel."""
    if write.opset >= 21:
        return drop_stash_type(write, node)
    shape = write.shape(node.inputs[0])
    groups = write.reshape(node.inputs[0], [shape[0], attribute(node, "num_groups"), -1])
    result = write("InstanceNormalization", groups, *node.inputs[1:], epsilon=attribute(node, "epsilon"))
    return write.reshape(result, shape)


def standardize(write: Writer, node: ir.Node) -> Results:
    """tinygrad does not take MeanVarianceNormalization's `axes`. In float16 its epsilon would round to 0."""
    own, axes = write.dtype(node.inputs[0]), attribute(node, "axes", [0, 2, 3])
    value = write.cast(node.inputs[0], np.promote_types(own, np.float32))
    centred = write("Sub", value, write.reduce("ReduceMean", value, axes))
    deviation = write("Sqrt", write.reduce("ReduceMean", write("Mul", centred, centred), axes))
    divisor = write("Add", deviation, write.like(value, attribute(node, "epsilon", 1e-9)))
    return write.cast(write("Div", centred, divisor), own)


def hardmax(write: Writer, node: ir.Node) -> Results:
    """Older tinygrads lack it."""
    shape = write.shape(value := node.inputs[0])
    axis = attribute(node, "axis", -1) % len(shape)
    places = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return write.cast(write("Equal", write("ArgMax", value, axis=axis), places), write.dtype(value))


def across_channels(write: Writer, node: ir.Node) -> Results:
    """tinygrad's LRN takes only images."""
    if len(shape := write.shape(node.inputs[0])) == 4:
        return None
    return write.reshape(write("LRN", write.reshape(node.inputs[0], [*shape[:2], -1, 1]), **attributes_of(node)), shape)


def unit_length(write: Writer, node: ir.Node) -> Results:
    """LpNormalization leaves a row of zeros as it is."""
    value = node.inputs[0]
    length = write.reduce(f"ReduceL{attribute(node, 'p', 2)}", value, [attribute(node, "axis", -1)])
    is_zero = write("Equal", length, write.like(value, 0))
    return write("Div", value, write("Where", is_zero, write.like(value, 1), length))


def rms_norm(write: Writer, node: ir.Node) -> Results:
    """onnxruntime fuses a norm into SimplifiedLayerNormalization. Its second result serves only training."""
    (value, gain), rank = node.inputs, write.rank(node.inputs[0])
    wide = write.cast(value, np.float32)
    mean = write.reduce("ReduceMean", write("Mul", wide, wide), range(attribute(node, "axis", -1) % rank, rank))
    scale = write("Reciprocal", write("Sqrt", write("Add", mean, np.float32(attribute(node, "epsilon", 1e-5)))))
    return [write("Mul", write.cast(write("Mul", wide, scale), write.dtype(gain)), gain), scale][: len(node.outputs)]


def skip_rms_norm(write: Writer, node: ir.Node) -> Results:
    """The same, of a residual sum. That sum is its fourth result."""
    if any(each.uses() or each.is_graph_output() for each in node.outputs[1:3]):
        return None
    value, skip, gain, bias = inputs_of(node, 4)
    total = write("Sum", *(write.cast(each, np.float32) for each in (value, skip, bias) if each))
    result = write("SimplifiedLayerNormalization", total, gain, epsilon=attribute(node, "epsilon", 1e-12))
    return [result, None, None, write.cast(total, write.dtype(value))][: len(node.outputs)]


def quick_gelu(write: Writer, node: ir.Node) -> Results:
    value, slope = node.inputs[0], attribute(node, "alpha", 1.702)
    return write("Mul", value, write("Sigmoid", write("Mul", value, write.like(value, slope))))


RULES = {
    "Dropout": dropout,
    "GroupNormalization": group_norm,
    "Hardmax": hardmax,
    "LayerNormalization": layer_norm,
    "LpNormalization": unit_length,
    "LRN": across_channels,
    "MeanVarianceNormalization": standardize,
    "RMSNormalization": drop_stash_type,
    "SimplifiedLayerNormalization": rms_norm,
    "com.microsoft.QuickGelu": quick_gelu,
    "com.microsoft.SkipSimplifiedLayerNormalization": skip_rms_norm,
}
