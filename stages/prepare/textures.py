"""Restates the products that tinygrad cannot take with textures, in forms that still use textures.

With `IMAGE`, it computes every product as a convolution of images, and knows only some ways to pair up batches.
"""

import math

import numpy as np
import onnx_ir as ir

from stages.prepare.nodes import Input, attribute, attributes_of, inputs_of, producer
from stages.prepare.operators import ELEMENTWISE
from stages.prepare.writer import Results, Writer

_LISTS = {"strides": 1, "dilations": 1, "output_padding": 0}  # a convolution's settings for each side, and the default
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def fit_to_textures(model: ir.Model) -> None:
    scores = _scores(model.graph)

    def rule(write: Writer, node: ir.Node) -> Results:
        if node.op_type == "Cast" and node.outputs[0] in scores:
            return _unrounded(write, node)
        if node.op_type == "MatMul" and node.outputs[0] in scores and (scaled := _scaled_last(write, node)):
            return scaled
        return _RULES[node.op_type](write, node) if node.op_type in _RULES else None

    Writer(model, rule, recursive=True).run()


def _scores(graph: ir.Graph) -> set[Input]:
    """Finds the values that reach a softmax through elementwise operators alone."""
    found = set[Input]()
    for node in reversed(graph):
        if node.op_type == "Softmax" or (node.op_type in ELEMENTWISE and node.outputs[0] in found):
            found.update(node.inputs)
    return found


def _unrounded(write: Writer, cast: ir.Node) -> Results:
    """A product of textures comes out in float32, whatever its type in the graph. ONNX's definition of attention casts
    the scores to the type that they already have, which would round them, and a softmax magnifies that error.
    """
    to = attribute(cast, "to")
    is_idle = to in _HALVES and to == write.type(cast.inputs[0]).tensor_type.elem_type
    return write("Identity", cast.inputs[0]) if is_idle else None


def _scaled_last(write: Writer, product: ir.Node) -> Input:
    """That definition also scales the queries and the keys, which textures would then round. As they were, they fit."""
    scalings = [node for node in map(producer, product.inputs) if node and node.op_type == "Mul"]
    if len(scalings) < 2 or any(write.shape(each.inputs[1]) not in ((), (1,)) for each in scalings):
        return None
    if write.dtype(product.inputs[0]) != np.float16:
        return None
    (queries, first), (keys, second) = (each.inputs for each in scalings)
    return write("Mul", write("Mul", write("MatMul", queries, keys), first), second)


def _matmul(write: Writer, node: ir.Node) -> Results:
    """tinygrad is right only if the right operand is a matrix, or has just the last batch axes of the left one."""
    left, right = node.inputs
    shape, (*batch, _, _) = write.result_shape(node), (1, 1, *write.shape(right))
    if write.rank(right) == 1:
        return write.reshape(write("MatMul", left, write.reshape(right, [-1, 1])), shape)
    if write.rank(left) == 1:
        return write.reshape(write("MatMul", write.reshape(left, [1, -1]), right), shape)
    if write.dtype(left).kind != "f":  # a texture would round large integers
        return write.summed_product(left, right)
    depth = max((place for place, side in enumerate(reversed(batch), 1) if side > 1), default=0)
    wanted = (*shape[:-2], *write.shape(left)[-2:]), (*shape[-2 - depth : -2], *write.shape(right)[-2:])
    if write.shape(left) == wanted[0] and math.prod(write.shape(right)) == math.prod(wanted[1]):
        return None
    return write("MatMul", *(write("Expand", *each) for each in zip(node.inputs, wanted, strict=True)))


def _of_bytes(write: Writer, node: ir.Node) -> Results:
    """MatMulInteger and ConvInteger. A texture holds their operands exactly, and its sums are floats."""
    operands = []
    for value, zero in zip(node.inputs[:2], inputs_of(node, 4)[2:], strict=True):
        wide = write.cast(value, np.float32)
        operands.append(write("Sub", wide, write.cast(zero, np.float32)) if zero else wide)
    return write.cast(write(node.op_type.removesuffix("Integer"), *operands, **attributes_of(node)), np.int32)


def _settings(node: ir.Node, sides: int) -> dict[str, list[int]]:
    lists = {name: attribute(node, name) or [default] * sides for name, default in _LISTS.items()}
    pads = attribute(node, "pads") or [0] * 2 * sides
    return lists | {"before": pads[:sides], "after": pads[sides:]}


def _convolve(write: Writer, node: ir.Node, image: Input, weights: Input, settings: dict[str, list[int]]) -> Input:
    lists = {name: settings[name] for name in _LISTS if name != "output_padding" or node.op_type == "ConvTranspose"}
    pads, group = settings["before"] + settings["after"], attribute(node, "group")
    return write(node.op_type, image, weights, *node.inputs[2:], pads=pads, group=group, **lists)


def _convolution(write: Writer, node: ir.Node) -> Results:
    """A line becomes an image of one row, and a volume a batch of images."""
    image, weights = node.inputs[:2]
    if (sides := write.rank(weights) - 2) == 2:
        return None
    settings = _settings(node, sides)
    if sides > 2:
        return (_by_layers if node.op_type == "Conv" else _by_spreading)(write, node, settings)
    settings = {name: [_LISTS.get(name, 0), *each] for name, each in settings.items()}
    row = _convolve(write, node, write("Unsqueeze", image, [2]), write("Unsqueeze", weights, [2]), settings)
    return write("Squeeze", row, [2])


def _by_layers(write: Writer, node: ir.Node, settings: dict[str, list[int]]) -> Input:
    """Each layer of the result is a convolution whose channels are those of all the layers in its window."""
    volume, weights = node.inputs[:2]
    (batch, _, _, *rest), (outputs, _, deep, *window) = write.shape(volume), write.shape(weights)
    _, _, layers, *new = write.result_shape(node)
    own, others = {name: x[0] for name, x in settings.items()}, {name: x[1:] for name, x in settings.items()}
    padded = write("Pad", volume, [size for end in ("before", "after") for size in (0, 0, own[end], *[0] * len(rest))])
    padded, span = write("Unsqueeze", padded, [2]), (layers - 1) * own["strides"] + 1
    starts = range(0, deep * own["dilations"], own["dilations"])
    taps = write("Concat", *(write("Slice", padded, [at], [at + span], [3], [own["strides"]]) for at in starts), axis=2)
    inner = range(4, 4 + len(rest))
    images = write.reshape(write.transpose(taps, [0, 3, 1, 2, *inner]), [batch * layers, -1, *rest])
    result = _convolve(write, node, images, write.reshape(weights, [outputs, -1, *window]), others)
    return write.transpose(write.reshape(result, [batch, layers, outputs, *new]), [0, 2, 1, *(x - 1 for x in inner)])


def _by_spreading(write: Writer, node: ir.Node, settings: dict[str, list[int]]) -> Input:
    """A transposed convolution is a plain one, with a mirrored window, over its input with zeros in between."""
    volume, weights = node.inputs[:2]
    (batch, inputs, *sides), (_, outputs, *window) = write.shape(volume), write.shape(weights)
    groups, axes, strides = attribute(node, "group", 1), list(range(2, 2 + len(sides))), np.array(settings["strides"])
    apart = write.reshape(volume, [batch, inputs, *(each for side in sides for each in (side, 1))])
    gaps = [0, 0, *(each for stride in settings["strides"] for each in (0, stride - 1))]
    spread = write.reshape(write("Pad", apart, [0] * len(gaps) + gaps), [batch, inputs, *(strides * sides)])
    reach = (np.array(window) - 1) * settings["dilations"]
    margins = reach + settings["output_padding"]
    padded = write("Pad", spread, [0, 0, *reach, 0, 0, *margins])
    ends = (np.array(sides) - 1) * strides + 1 + reach + margins - settings["after"]
    grouped = write.transpose(write.reshape(weights, [groups, inputs // groups, outputs, -1]), [0, 2, 1, 3])
    mirrored = write.reshape(write.reverse(grouped, 3), [groups * outputs, -1, *window])
    cut = write("Slice", padded, settings["before"], ends, axes)
    return write("Conv", cut, mirrored, *node.inputs[2:], group=groups, dilations=settings["dilations"])


_RULES = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), _of_bytes),
    "MatMul": _matmul,
}
