"""The operators that tinygrad computes rightly only for some values."""

import numpy as np
from onnx import NodeProto

from stages.prepare.editing import attribute
from stages.prepare.normalize.writer import Results, Writer, attributes_of, inputs_of


def argmin(write: Writer, node: NodeProto) -> Results:
    """tinygrad negates and looks for the largest, but the least integer of a type is its own negative."""
    if (dtype := write.dtype(value := node.input[0])).kind not in "iu":
        return None
    value = write.cast(value, np.int32 if dtype.itemsize < 4 else np.int64 if dtype == np.uint32 else dtype)
    all_ones = write.like(value, -1)
    return write("ArgMax", write("Sub", all_ones, value), **attributes_of(node))


def log_sum_exp(write: Writer, node: NodeProto) -> Results:
    """With the largest value taken out first, since its exponential may overflow."""
    value, given = inputs_of(node, 2)
    axes, keepdims = (
        write.value(given).tolist() if given else attribute(node, "axes", []),
        attribute(node, "keepdims", 1),
    )
    if not axes and attribute(node, "noop_with_empty_axes"):
        return value
    limit = 65504 if write.dtype(value) == np.float16 else 3e38  # an infinity less itself would be NaN
    most = write("Clip", write.reduce("ReduceMax", value, axes), write.like(value, -limit), write.like(value, limit))
    total = write.reduce("ReduceSum", write("Exp", write("Sub", value, most)), axes)
    result = write("Add", write("Log", total), most)
    return result if keepdims else write("Squeeze", result, axes or "")


def asinh(write: Writer, node: NodeProto) -> Results:
    """By symmetry, since the usual formula cancels below zero."""
    size = write("Abs", value := node.input[0])
    root = write("Sqrt", write("Add", write("Mul", size, size), write.like(value, 1)))
    return write("Mul", write("Sign", value), write("Log", write("Add", size, root)))


RULES = {"ArgMin": argmin, "Asinh": asinh, "ReduceLogSumExp": log_sum_exp}
