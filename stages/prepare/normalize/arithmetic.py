"""The operators that tinygrad computes rightly only for some values."""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.prepare.nodes import Input, attribute, attributes_of, constant, inputs_of, producer, set_input
from stages.prepare.writer import Results, Writer

_LAST_FINITE = np.nextafter(np.float32(65520), np.float32(0))  # float16 rounds any larger number to infinity


def argmin(write: Writer, node: ir.Node) -> Results:
    """tinygrad negates and looks for the largest, but the least integer of a type is its own negative."""
    if (dtype := write.dtype(value := node.inputs[0])).kind not in "iu":
        return None
    value = write.cast(value, np.int32 if dtype.itemsize < 4 else np.int64 if dtype == np.uint32 else dtype)
    all_ones = write.like(value, -1)
    return write("ArgMax", write("Sub", all_ones, value), **attributes_of(node))


def in_float32(write: Writer, node: ir.Node) -> Results:
    """In float16, tinygrad's formula for the operator overflows or loses most of its digits."""
    if write.dtype(node.inputs[0]) != np.float16:
        return None
    wide = (write.cast(x, np.float32) if x and write.dtype(x) == np.float16 else x for x in node.inputs)
    return [write.cast(each, np.float16) for each in write.copy(node, *wide)]


def log_sum_exp(write: Writer, node: ir.Node) -> Results:
    """The largest value is taken out first, since its exponential may overflow."""
    value, given = inputs_of(node, 2)
    axes, keepdims = (
        write.value(given).tolist() if given else attribute(node, "axes", []),
        attribute(node, "keepdims", 1),
    )
    if not axes and attribute(node, "noop_with_empty_axes"):
        return value
    if write.dtype(value) == np.float16:
        return in_float32(write, node)
    limit = 3e38  # an infinity less itself would be NaN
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
    wide = np.int32 if dtype.itemsize == 1 else np.int64
    return _wrapped(write, write(node.op_type, *(write.cast(each, wide) for each in node.inputs)), dtype)


def _wrapped(write: Writer, value: Input, dtype: np.dtype[Any]) -> Input:
    wide, limits = write.dtype(value).type, np.iinfo(dtype)
    above_least = write("Mod", write("Sub", value, wide(limits.min)), wide(1 << limits.bits))
    return write.cast(write("Add", above_least, wide(limits.min)), dtype)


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


def near_zero(write: Writer, node: ir.Node) -> Results:
    """Log1p and Expm1. Near zero a series keeps the digits that adding or subtracting 1 would lose."""
    dtype = write.dtype(node.inputs[0])
    value = write.cast(node.inputs[0], np.float64 if dtype == np.float64 else np.float32)
    one, powers = write.like(value, 1), range(1, 19 if dtype == np.float64 else 9)
    if node.op_type == "Log1p":
        plain, terms = write("Log", write("Add", value, one)), [(-1) ** (power + 1) / power for power in powers]
    else:
        plain, terms = write("Sub", write("Exp", value), one), [1 / math.factorial(power) for power in powers]
    is_small = write("Less", write("Abs", value), write.like(value, 1 / 8))
    return write.cast(write("Where", is_small, write("Mul", value, write.polynomial(value, terms)), plain), dtype)


def running_product(write: Writer, node: ir.Node) -> Results:
    """Each round multiplies every value by the one that lies twice as far back as in the round before."""
    value, shape = node.inputs[0], write.shape(node.inputs[0])
    axis, is_reversed = write.value(node.inputs[1]).item() % len(shape), attribute(node, "reverse")

    def shifted(value: Input, places: int) -> Input:
        ones = write("Expand", write.like(value, 1), [*shape[:axis], places, *shape[axis + 1 :]])
        return write.cut(write("Concat", ones, value, axis=axis), axis, 0, shape[axis])

    value = write.reverse(value, axis) if is_reversed else value
    value = shifted(value, 1) if attribute(node, "exclusive") else value
    for power in range((shape[axis] - 1).bit_length()):
        value = write("Contiguous", write("Mul", value, shifted(value, 1 << power)))
    return write.reverse(value, axis) if is_reversed else value


def shift_bits(write: Writer, node: ir.Node) -> Results:
    """A shift multiplies or divides by a power of two, and one by the type's width or more leaves only the sign."""
    value, amount = node.inputs
    bits, wide = 8 * (dtype := write.dtype(value)).itemsize, np.uint64 if dtype.itemsize > 4 else np.uint32
    places = write("Clip", amount, write.like(amount, 0), write.like(amount, bits - 1))
    is_within = write("Equal", places, amount)
    factor = write.take(write.operand(np.array([1 << each for each in range(bits)], wide)), places, 0)
    if attribute(node, "direction") == "LEFT":
        product = write("Where", is_within, write("Mul", write.cast(value, wide), factor), wide(0))
        return write.cast(product, dtype) if bits >= 32 else _wrapped(write, write.cast(product, np.int64), dtype)
    # With its bits flipped, a negative number is divided as a positive one.
    signs = write.like(value, 0)
    if dtype.kind == "i":
        signs = write("Where", write("Less", value, signs), write.like(value, -1), signs)
    quotient = write("Div", write.cast(write("BitwiseXor", value, signs), wide), factor)
    return write("BitwiseXor", write.cast(write("Where", is_within, quotient, wide(0)), dtype), signs)


RULES = {
    **dict.fromkeys(("Abs", "Add", "Mul", "Neg", "Sub"), wrap_around),
    **dict.fromkeys(("Div", "Mod"), divide),
    **dict.fromkeys(("ReduceL2", "ReduceMean"), reduce_in_float32),
    **dict.fromkeys(("Expm1", "Log1p"), near_zero),
    **dict.fromkeys(("Atan", "Erf", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), in_float32),
    "ArgMin": argmin,
    "Asinh": asinh,
    "BitShift": shift_bits,
    "CumProd": running_product,
    "HardSwish": hard_swish,
    "IsInf": is_infinite,
    "Pow": power,
    "ReduceLogSumExp": log_sum_exp,
}
