"""Quantised networks, in both of the forms that onnxruntime's quantiser writes."""

import math

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper

from stages.prepare.nodes import Input, attribute, attributes_of, inputs_of, set_input
from stages.prepare.normalize.number_types import PACKED, PACKED_TYPE, unpack
from stages.prepare.writer import Refused, Results, Writer

CONTRIB = "com.microsoft"


def _spread(write: Writer, node: ir.Node, parameter: Input) -> Input:
    """A scale or a zero point, shaped so that it broadcasts against the node's first input."""
    if math.prod(sides := write.shape(parameter)) == 1:
        return write.reshape(parameter, []) if sides and len(sides) > write.rank(node.inputs[0]) else parameter
    shape = write.shape(node.inputs[0])
    axis, block = attribute(node, "axis", 1) % len(shape), attribute(node, "block_size", 0)
    if not block:
        return write.reshape(parameter, [-1, *[1] * (len(shape) - 1 - axis)])
    blocks = write("Expand", write("Unsqueeze", parameter, [axis + 1]), [*sides[: axis + 1], block, *sides[axis + 1 :]])
    return write.cut(write.reshape(blocks, [*sides[:axis], -1, *sides[axis + 1 :]]), axis, 0, shape[axis])


def quantize(write: Writer, node: ir.Node) -> Results:
    """tinygrad rounds a uint8's ties down, and ONNX to the even neighbour."""
    value, scale, zero = inputs_of(node, 3)
    code = zero and (zero.meta.get(PACKED_TYPE) or write.type(zero).tensor_type.elem_type)
    kind = ir.DataType(code or attribute(node, "output_dtype") or TensorProto.UINT8)
    dtype = np.dtype(PACKED.get(kind, kind.numpy()))
    if dtype.kind not in "iu":
        raise Refused(f"gives {dtype.name}, which tinygrad lacks: quantise the model to integers")
    steps = write(
        "Round", write("Div", *(write.cast(each, np.float32) for each in (value, _spread(write, node, scale))))
    )
    if zero:
        steps = write("Add", steps, write.cast(_spread(write, node, zero), np.float32))
    return write("Contiguous", write.cast(write("Clip", steps, np.float32(kind.min), np.float32(kind.max)), dtype))


def dequantize(write: Writer, node: ir.Node) -> Results:
    """It computes in float32, since an integer may be past what float16 holds."""
    value, scale, zero = inputs_of(node, 3)
    if write.dtype(value).kind not in "iu":
        raise Refused(f"reads {write.dtype(value).name}, which tinygrad lacks: quantise the model to integers")
    steps = write.cast(value, np.float32)
    if zero:
        steps = write("Sub", steps, write.cast(_spread(write, node, zero), np.float32))
    code = attribute(node, "output_dtype") or write.type(scale).tensor_type.elem_type
    scaled = write("Mul", steps, write.cast(_spread(write, node, scale), np.float32))
    return write.cast(scaled, helper.tensor_dtype_to_np_dtype(code))


def quantize_by_range(write: Writer, node: ir.Node) -> Results:
    """tinygrad's DynamicQuantizeLinear divides by zero where all values are zero."""
    value, nothing = node.inputs[0], np.float32(0)
    least = write("Min", write.reduce("ReduceMin", value, [], 0), nothing)
    span = write("Sub", write("Max", write.reduce("ReduceMax", value, [], 0), nothing), least)
    scale = write("Where", write("Equal", span, nothing), np.float32(1), write("Div", span, np.float32(255)))
    zero = write("QuantizeLinear", write("Neg", least), scale)
    return write("QuantizeLinear", value, scale, zero), scale, zero


def _requantized(write: Writer, result: Input, like: Input, scale: Input, zero: Input) -> Input:
    return write("QuantizeLinear", result, scale, zero or write.like(like, 0))


def convolve_integers(write: Writer, node: ir.Node) -> Results:
    """tinygrad would spread the weights' zero points along their last axis, and they are for the first."""
    value, weights, zero, weights_zero = inputs_of(node, 4)
    if weights_zero and not zero:
        set_input(node, 2, write.like(value, 0))
    if weights_zero and write.shape(weights_zero) not in ((), (1,)):
        set_input(node, 3, write.reshape(weights_zero, [-1, *[1] * (write.rank(weights) - 1)]))
    return None


def convolve(write: Writer, node: ir.Node) -> Results:
    """tinygrad's QLinearConv takes only images."""
    value, scale, zero, weights, weights_scale, weights_zero, out_scale, out_zero, bias = inputs_of(node, 9)
    channels = [-1, *[1] * (write.rank(weights) - 2)]
    sums = write("ConvInteger", value, weights, zero, weights_zero, **attributes_of(node))
    sums = write("Add", sums, write.reshape(bias, channels)) if bias else sums
    result = write(
        "Mul", write("Cast", sums, to=TensorProto.FLOAT), write.reshape(write("Mul", scale, weights_scale), channels)
    )
    return _requantized(write, result, value, out_scale, out_zero)


def multiply_integers(write: Writer, node: ir.Node) -> Results:
    """MatMulInteger's first zero point, if it is a vector, has a value for each row."""
    value, _, zero, other_zero = inputs_of(node, 4)
    if other_zero and not zero:
        set_input(node, 2, write.like(value, 0))
    elif zero and write.rank(zero) == 1 and write.shape(zero) != (1,):
        set_input(node, 2, write("Unsqueeze", zero, [1]))
    return None


def multiply(write: Writer, node: ir.Node) -> Results:
    """tinygrad's QLinearMatMul fails with textures. A vector of scales for the left operand has one for each row."""
    value, scale, zero, weights, weights_scale, weights_zero, out_scale, out_zero = node.inputs
    sums = write.cast(write("MatMulInteger", value, weights, zero, weights_zero), np.float32)
    scale = write("Unsqueeze", scale, [1]) if write.rank(scale) == 1 and write.shape(scale) != (1,) else scale
    factor = write("Mul", write.cast(scale, np.float32), write.cast(weights_scale, np.float32))
    return _requantized(write, write("Mul", sums, factor), value, write.cast(out_scale, np.float32), out_zero)


def between_quantizers(write: Writer, node: ir.Node) -> Results:
    """onnxruntime's QLinearAdd, QLinearSigmoid and the like: each is the plain operator, on dequantised values."""
    operator, inputs = node.op_type.removeprefix("QLinear"), list(node.inputs)
    settings = attributes_of(node, "channels_last", "opset")
    if operator == "Concat":
        inputs = inputs[2:] + inputs[:2]
    condition = [inputs.pop(0)] if operator == "Where" else []
    count, inputs = len(inputs) // 3, [*inputs, None]
    operands = [write("DequantizeLinear", *inputs[3 * at : 3 * at + 3]) for at in range(count)]
    order = (
        [0, write.rank(inputs[0]) - 1, *range(1, write.rank(inputs[0]) - 1)] if attribute(node, "channels_last") else []
    )
    result: Input
    if operator == "Softmax" and attribute(node, "opset", 13) < 13:
        rows = write("Softmax", write("Flatten", operands[0], axis=attribute(node, "axis", -1)), axis=1)
        result = write.reshape(rows, write.shape(operands[0]))
    else:
        result = write(operator, *condition, *(write.transpose(each, order) for each in operands), **settings)
    result = write.transpose(result, np.argsort(order).tolist())
    return _requantized(write, result, inputs[0], *inputs[3 * count : 3 * count + 2])


def gemm(write: Writer, node: ir.Node) -> Results:
    value, scale, zero, weights, weights_scale, weights_zero, bias, out_scale, out_zero = inputs_of(node, 9)
    left = write("Transpose", value) if attribute(node, "transA") else value
    right = write("Transpose", weights) if attribute(node, "transB") else weights
    sums = write("MatMulInteger", left, right, zero, weights_zero)
    sums = write("Cast", write("Add", sums, bias) if bias else sums, to=TensorProto.FLOAT)
    result = write(
        "Mul", sums, write("Mul", write("Mul", scale, weights_scale), np.float32(attribute(node, "alpha", 1)))
    )
    return _requantized(write, result, value, out_scale, out_zero) if out_scale else result


def multiply_by_blocks(write: Writer, node: ir.Node) -> Results:
    """MatMulNBits: each output's weights are packed into bytes, with a scale and a zero point for each block."""
    value, weights, scales, zeros, groups, bias = inputs_of(node, 6)
    bits, block, outputs = attribute(node, "bits", 4), attribute(node, "block_size"), attribute(node, "N")
    if groups or 8 % bits:
        return None
    blocks, dtype = -(-attribute(node, "K") // block), write.dtype(value)
    steps = write.reshape(write.cast(unpack(write, weights, bits), dtype), [outputs, blocks, block])
    if zeros and write.dtype(zeros) == np.uint8:
        zeros = write.cut(write.reshape(unpack(write, zeros, bits), [outputs, -1]), 1, 0, blocks)
    zeros = write.reshape(write.cast(zeros, dtype), [outputs, blocks, 1]) if zeros else write.like(value, 1 << bits - 1)
    rows = write("Mul", write("Sub", steps, zeros), write.reshape(scales, [outputs, blocks, 1]))
    rows = write.cut(write.reshape(rows, [outputs, -1]), 1, 0, attribute(node, "K"))
    product = write("MatMul", value, write.transpose(rows, [1, 0]))
    return write("Add", product, bias) if bias else product


_BETWEEN = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax", "Where")
RULES = {
    "ConvInteger": convolve_integers,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": quantize_by_range,
    "MatMulInteger": multiply_integers,
    "QLinearConv": convolve,
    "QLinearMatMul": multiply,
    "QuantizeLinear": quantize,
    **{f"{CONTRIB}.QLinear{operator}": between_quantizers for operator in _BETWEEN},
    f"{CONTRIB}.DequantizeLinear": dequantize,
    f"{CONTRIB}.MatMulNBits": multiply_by_blocks,
    f"{CONTRIB}.QGemm": gemm,
    f"{CONTRIB}.QuantizeLinear": quantize,
}
