"""The operators that tinygrad computes rightly only for some values."""

import functools

import numpy as np
import onnx_ir as ir

from stages.prepare.nodes import attribute, attributes_of, constant, inputs_of, producer, set_input
from stages.prepare.writer import Results, Writer

_LAST_FINITE = np.nextafter(np.float32(65520), np.float32(0))  # float16 rounds any larger number to infinity


def argmin(write: Writer, node: ir.Node) -> Results:
    """tinygrad negates and looks for the largest, but the least integer of a type is its own negative."""
    if (dtype := write.dtype(value := node.inputs[0])).kind not in "iu":
        return None
    value = write.cast(value, np.int32 if dtype.itemsize < 4 else np.int64 if dtype == np.uint32 else dtype)
    all_ones = write.like(value, -1)
    return write("ArgMax", write("Sub", all_ones, value), **attributes_of(node))


def log_sum_exp(write: Writer, node: ir.Node) -> Results:
    """The largest value is taken out first, since its exponential may overflow."""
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
    return result if keepdims else write("Squeeze", result, axes or None)


def asinh(write: Writer, node: ir.Node) -> Results:
    """It is computed from the absolute value, since the usual formula cancels below zero."""
    size = write("Abs", value := node.inputs[0])
    root = write("Sqrt", write("Add", write("Mul", size, size), write.like(value, 1)))
    return write("Mul", write("Sign", value), write("Log", write("Add", size, root)))


def divide(write: Writer, node: ir.Node) -> Results:
    """An integer division by zero kills the process, and older tinygrads run a capture with weights of zero."""
    divisor = node.inputs[1]
    if write.dtype(divisor).kind in "iu" and (not constant(divisor) or write.rank(divisor)):
        set_input(
            node, 1, write("Where", write("Equal", divisor, write.like(divisor, 0)), write.like(divisor, 1), divisor)
        )
    return None


def wrap_around(write: Writer, node: ir.Node) -> Results:
    """C computes with small integers as larger ones, and tinygrad does not always cut the result back."""
    if (dtype := write.dtype(node.inputs[0])).kind not in "iu" or dtype.itemsize >= 4:
        return None
    wide, limits = np.int32 if dtype.itemsize == 1 else np.int64, np.iinfo(dtype)
    result = write("Sub", write(node.op_type, *(write.cast(each, wide) for each in node.inputs)), wide(limits.min))
    return write.cast(write("Add", write("Mod", result, wide(1 << limits.bits)), wide(limits.min)), dtype)


def power(write: Writer, node: ir.Node) -> Results:
    """Older tinygrads raise only floats."""
    base, exponent = node.inputs
    if (dtype := write.dtype(base)).kind not in "iu":
        return None
    if constant(exponent) and not write.rank(exponent) and (times := write.value(exponent)) in range(1, 9):
        return functools.reduce(lambda product, _: write("Mul", product, base), range(1, int(times)), base)
    result = write("Pow", write.cast(base, np.float32), write.cast(exponent, np.float32))
    return write.cast(write("Round", result), dtype)


def reduce_in_float32(write: Writer, node: ir.Node) -> Results:
    """tinygrad leaves the mean or length of integers a float, and older ones overflow in squaring float16."""
    dtype = write.dtype(node.inputs[0])
    if dtype.kind not in "iu" and (dtype.name, node.op_type) != ("float16", "ReduceL2"):
        return None
    wide = write.cast(node.inputs[0], np.float32)
    return write.cast(write(node.op_type, wide, *node.inputs[1:], **attributes_of(node)), dtype)


def is_infinite(write: Writer, node: ir.Node) -> Results:
    """A graph that asks this of a float16 value counts on its overflow, but tinygrad may keep the value in float32."""
    origin = node.inputs[0]
    while write.dtype(origin) != np.float16:
        if not (source := producer(origin)) or source.op_type not in ("Cast", "Identity"):
            return None
        origin = source.inputs[0]
    value = write.cast(node.inputs[0], np.float32)
    above, below = write("Greater", value, _LAST_FINITE), write("Less", value, -_LAST_FINITE)
    tests = [test for side, test in (("positive", above), ("negative", below)) if attribute(node, f"detect_{side}", 1)]
    return write("Or", tests[0], tests[-1]) if tests else None


def hard_swish(write: Writer, node: ir.Node) -> Results:
    """tinygrad clips by subtracting two large numbers, whose difference a narrow float loses."""
    if write.dtype(value := node.inputs[0]).itemsize > 2:
        return None
    return write("Mul", value, write("HardSigmoid", value, alpha=1 / 6, beta=0.5))


RULES = {
    **dict.fromkeys(("Abs", "Add", "Mul", "Neg", "Sub"), wrap_around),
    **dict.fromkeys(("Div", "Mod"), divide),
    **dict.fromkeys(("ReduceL2", "ReduceMean"), reduce_in_float32),
    "ArgMin": argmin,
    "Asinh": asinh,
    "HardSwish": hard_swish,
    "IsInf": is_infinite,
    "Pow": power,
    "ReduceLogSumExp": log_sum_exp,
}
