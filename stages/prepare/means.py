"""Takes a mean before the product that it follows, which then has one row to compute in place of hundreds.

A mean commutes with whatever is linear: products, biases, scales, residual sums and views. A sum is a scaled mean.
"""

import itertools
import math
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from stages.prepare.editing import Shape
from stages.prepare.nodes import Input, attribute, inputs_of, only_reader, producer
from stages.prepare.operators import PRODUCTS, RESHAPES
from stages.prepare.writer import Results, Writer, rewrite

Spans = dict[int, tuple[int, int]]  # for each axis that is averaged, the start and the stop of the part that counts
Sources = list[Spans] | None  # the means of a node's first inputs that give that of its result, if there are such

_MEANS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")
_FARTHEST = 32  # nodes between a mean and its product


def take_means_early(model: ir.Model) -> None:
    if any(node.op_type in _MEANS for node in model.graph):
        rewrite(model, _rule)


def _rule(write: Writer, node: ir.Node) -> Results:
    if node.op_type not in _MEANS or write.dtype(value := node.inputs[0]).kind != "f":
        return None
    shape, given = write.shape(value), inputs_of(node, 2)[1]
    axes = write.value(given).tolist() if given else attribute(node, "axes", [])
    if not axes and not attribute(node, "noop_with_empty_axes"):
        axes = range(2 * (node.op_type == "GlobalAveragePool"), len(shape))
    spans = {axis % len(shape): (0, shape[axis]) for axis in axes if shape[axis] > 1}
    if not _spares_a_product(write, value, spans, _FARTHEST):
        return None
    result = _mean(write, value, spans)
    if node.op_type == "ReduceSum":  # float16 may not hold the count
        count, wide = math.prod(shape[axis] for axis in spans), np.promote_types(write.dtype(value), np.float32)
        result = write.cast(write("Mul", write.cast(result, wide), wide.type(count)), write.dtype(value))
    return result if attribute(node, "keepdims", 1) else write("Squeeze", result, sorted(x % len(shape) for x in axes))


def _sources(write: Writer, value: Input, spans: Spans) -> Sources:
    """A value that has another reader is computed in full anyway."""
    node = producer(value)
    if not spans or not node or not only_reader(value) or len(node.outputs) > 1 or node.op_type not in _SOURCES:
        return None
    return _SOURCES[node.op_type](write, node, spans)


def _spares_a_product(write: Writer, value: Input, spans: Spans, reach: int) -> bool:
    if not reach or not (node := producer(value)) or not (sources := _sources(write, value, spans)):
        return False
    if node.op_type in (*PRODUCTS, "Conv"):
        return True
    return any(_spares_a_product(write, *each, reach - 1) for each in zip(node.inputs, sources, strict=False))


def _mean(write: Writer, value: Input, spans: Spans) -> Input:
    """The averaged axes stay, with a length of 1."""
    shape, node = write.shape(value), producer(value)
    if node and _spares_a_product(write, value, spans, _FARTHEST):
        sources = itertools.zip_longest(node.inputs, _sources(write, value, spans) or ())
        inputs = [_mean(write, each, own) if own else each for each, own in sources]
        if node.op_type in RESHAPES:
            return write.reshape(inputs[0], [1 if axis in spans else side for axis, side in enumerate(shape)])
        return inputs[0] if node.op_type == "Slice" else write.shaped(write.copy(node, *inputs)[0])
    for axis, span in spans.items():
        value = value if span == (0, shape[axis]) else write.cut(value, axis, *span)
    return write.shaped(write.reduce("ReduceMean", value, sorted(spans)))


def _broadcast(write: Writer, node: ir.Node, operand: Input, spans: Spans) -> Spans:
    """Those of the result's spans along which an operand varies, by the operand's own axes."""
    shape = write.shape(operand)
    missing = write.rank(node.outputs[0]) - len(shape)
    return {axis - missing: span for axis, span in spans.items() if axis >= missing and shape[axis - missing] > 1}


def _of_a_sum(write: Writer, node: ir.Node, spans: Spans) -> Sources:
    is_float = write.dtype(node.inputs[0]).kind == "f"  # a Cast may read integers
    return [_broadcast(write, node, each, spans) for each in node.inputs] if is_float else None


def _of_a_scaling(write: Writer, node: ir.Node, spans: Spans) -> Sources:
    left, right = (_broadcast(write, node, each, spans) for each in node.inputs)
    return None if right and (left or node.op_type == "Div") else [left, right]


def _of_a_matmul(write: Writer, node: ir.Node, spans: Spans) -> Sources:
    """The left operand's last axis, and the right one's last but one, are summed over and are not the result's."""
    if min(ranks := [write.rank(each) for each in node.inputs]) < 2:
        return None
    left, right = (_broadcast(write, node, each, spans) for each in node.inputs)
    left.pop(ranks[0] - 1, None)
    right.pop(ranks[1] - 2, None)
    return None if left and right else [left, right]


def _of_a_gemm(write: Writer, node: ir.Node, spans: Spans) -> Sources:
    if set(spans) != {0}:
        return None
    biases = (_broadcast(write, node, each, spans) for each in node.inputs[2:])
    return [{int(bool(attribute(node, "transA"))): spans[0]}, {}, *biases]


def _of_a_channel_map(write: Writer, node: ir.Node, spans: Spans) -> Sources:
    """A 1x1 convolution and a batch normalisation treat every pixel alike."""
    if 1 in spans or attribute(node, "training_mode") or any(attribute(node, "pads", [])):
        return None
    is_pointwise = {1} >= {*write.shape(node.inputs[1])[2:], *attribute(node, "strides", [])}
    return [spans] if is_pointwise and (node.op_type == "Conv" or write.rank(node.inputs[1]) == 1) else None


def _of_a_transpose(write: Writer, node: ir.Node, spans: Spans) -> Sources:
    order = attribute(node, "perm") or range(write.rank(node.inputs[0]))[::-1]
    return [{order[axis]: span for axis, span in spans.items()}]


def _of_a_slice(write: Writer, node: ir.Node, spans: Spans) -> Sources:
    """A transformer leaves its class token out of the mean with such a slice."""
    value, starts, ends, axes, steps = inputs_of(node, 5)
    if not axes or (steps and (write.value(steps) != 1).any()):
        return None
    shape, moved = write.shape(value), dict(spans)
    for start, end, axis in zip(*(write.value(each).tolist() for each in (starts, ends, axes)), strict=True):
        if (axis := axis % len(shape)) not in spans:
            return None
        first = range(shape[axis])[start:end].start
        moved[axis] = first + spans[axis][0], first + spans[axis][1]
    return [moved]


def _of_a_reshape(write: Writer, node: ir.Node, spans: Spans) -> Sources:
    """Each run of axes that the reshape splits or joins must be averaged whole, or not at all."""
    old, new, found = write.shape(node.inputs[0]), write.shape(node.outputs[0]), {}
    for before, after in zip(_runs(old, new), _runs(new, old), strict=True):
        if len(before) == len(after) == 1 and after[0] in spans:
            found[before[0]] = spans[after[0]]
        elif all(spans.get(axis) == (0, new[axis]) for axis in after):
            found.update({axis: (0, old[axis]) for axis in before})
        elif any(axis in spans for axis in after):
            return None
    return [found]


def _runs(shape: Shape, other: Shape) -> list[list[int]]:
    """Groups the axes that are longer than 1, and ends a group wherever both shapes have covered as many values."""
    ends = set(itertools.accumulate(other, operator.mul))
    runs: list[list[int]] = [[]]
    for axis, covered in enumerate(itertools.accumulate(shape, operator.mul)):
        if shape[axis] > 1:
            runs[-1].append(axis)
            runs += [[]] * (covered in ends)
    return runs[:-1]


_SOURCES: dict[str, Callable[[Writer, ir.Node, Spans], Sources]] = {
    **dict.fromkeys(("Add", "Cast", "Contiguous", "Identity", "Neg", "Sub", "Sum"), _of_a_sum),
    **dict.fromkeys(("Div", "Mul"), _of_a_scaling),
    **dict.fromkeys(("BatchNormalization", "Conv"), _of_a_channel_map),
    **dict.fromkeys(RESHAPES, _of_a_reshape),
    "Gemm": _of_a_gemm,
    "MatMul": _of_a_matmul,
    "Slice": _of_a_slice,
    "Transpose": _of_a_transpose,
}
