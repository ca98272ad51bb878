"""The operators that move, pick and place values."""

import math
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from stages.prepare.editing import Array
from stages.prepare.nodes import Input, attribute, attributes_of, constant, inputs_of, set_attribute, set_input
from stages.prepare.values import Unknown
from stages.prepare.writer import Refused, Results, Writer

_MOST_SLICES = 64  # tinygrad makes a slice of each constant index, and joins them
_FEWEST_LOOKED_UP = 9  # older tinygrads read fewer indices than this while they compile, even an input's
_REDUCTIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def gather(write: Writer, node: ir.Node) -> Results:
    """tinygrad takes constant indices only as a scalar or a flat list."""
    (value, indices), axis = node.inputs, attribute(node, "axis", 0)
    depth, count = write.rank(indices), math.prod(write.shape(indices))
    if count <= _MOST_SLICES:
        with suppress(Unknown):
            known = write.value(indices)
            if not count:
                return write.cut(value, axis, 0, 0) if depth == 1 else None
            if depth < 2:
                set_input(node, 1, indices if constant(indices) else write.operand(known))
                return None
            shape, axis = write.shape(value), axis % write.rank(value)
            flat = write("Gather", value, known.reshape(-1), axis=axis)
            return write.reshape(flat, [*shape[:axis], *known.shape, *shape[axis + 1 :]])
    if count < _FEWEST_LOOKED_UP or write.is_constant(indices):
        return write.take(value, indices, axis % write.rank(value))
    return None


def scatter(write: Writer, node: ir.Node) -> Results:
    """An assignment to a slice is exported as ScatterND, and tinygrad's writes into its input."""
    data, indices, updates = node.inputs
    shape, reduction = write.shape(data), attribute(node, "reduction", "none")
    if reduction not in ("none", *_REDUCTIONS):
        raise Refused("has a reduction that tinygrad lacks: export the model without it")
    *leading, depth = write.shape(indices)
    if not (count := math.prod(leading)):
        return data
    sides, rest = np.array(shape[:depth]), shape[depth:]
    cells, strides = math.prod(shape[:depth]), np.array([math.prod(shape[at + 1 : depth]) for at in range(depth)])
    known = None
    with suppress(Unknown):
        known = write.value(indices).reshape(count, depth) % sides
    if known is not None and (box := _box(known)):
        block = write.reshape(updates, [*(stop - start for start, stop in box), *rest])
        return _assign(write, data, block, box, _REDUCTIONS.get(reduction))
    rows, updates = write.reshape(data, [cells, math.prod(rest)]), write.reshape(updates, [count, math.prod(rest)])
    flat = write.reduce(
        "ReduceSum", write("Mul", write("Mod", write.reshape(indices, [count, depth]), sides), strides), [1]
    )
    if reduction != "none":
        targets = write("Expand", flat, [count, math.prod(rest)])
        return write.reshape(write("ScatterElements", rows, targets, updates, reduction=reduction), shape)
    last: Input
    if known is None:  # `last` gives each cell the last update that names it, or -1
        named = write("Equal", flat, np.arange(cells))
        last = write.reduce("ReduceMax", write("Where", named, np.arange(count)[:, None], np.int64(-1)), [0], 0)
    else:
        (table := np.full(cells, -1))[known @ strides] = np.arange(count)
        last = write.operand(table)
    is_kept = write("Unsqueeze", write("Less", last, np.int64(0)), [1])
    return write.reshape(write("Where", is_kept, rows, write.take(updates, last, 0)), shape)


def _box(indices: Array) -> list[tuple[int, int]] | None:
    """The range along each axis, if the indices run through a box in order."""
    starts, sides = indices[0], indices[-1] + 1 - indices[0]
    if (sides < 1).any() or math.prod(sides.tolist()) != len(indices):
        return None
    is_box = np.array_equal(indices - starts, np.indices(sides).reshape(len(sides), -1).T)
    return list(zip(starts.tolist(), (starts + sides).tolist(), strict=True)) if is_box else None


def _assign(
    write: Writer, data: Input, block: Input, box: list[tuple[int, int]], join: str | None, axis: int = 0
) -> Input:
    if axis == len(box):
        return write(join, data, block) if join else block
    (start, stop), side = box[axis], write.shape(data)[axis]
    if stop - start == side:
        return _assign(write, data, block, box, join, axis + 1)
    inner = _assign(write, write.cut(data, axis, start, stop), block, box, join, axis + 1)
    before, after = ([write.cut(data, axis, *span)] if span[0] < span[1] else [] for span in ((0, start), (stop, side)))
    return write("Concat", *before, inner, *after, axis=axis)


def pad(write: Writer, node: ir.Node) -> Results:
    """tinygrad cannot always cut where a pad is negative, and may misread a filler that is not a wide scalar."""
    value, given, filler, axes = inputs_of(node, 4)
    if filler and (dtype := write.dtype(filler)).name in ("uint8", "float16", "bfloat16"):
        if not write.value(filler).any():
            return write("Pad", value, given, None, axes, **attributes_of(node))
        wide = (write.cast(value, np.float32), given, write.cast(filler, np.float32), axes)
        return write.cast(write("Pad", *wide, **attributes_of(node)), dtype)
    if filler and write.rank(filler):
        set_input(node, 2, write.reshape(filler, []) if math.prod(write.shape(filler)) else None)
    if (pads := write.value(given)).min(initial=0) >= 0:
        return None
    before, after = np.minimum(pads, 0).reshape(2, -1)
    cuts = -before, np.where(after, after, np.iinfo(np.int64).max), write.cast(axes, np.int64) if axes else None
    if attribute(node, "mode", "constant") == "constant":
        return write("Slice", write("Pad", value, np.maximum(pads, 0), *node.inputs[2:]), *cuts)
    return write("Pad", write("Slice", value, *cuts), np.maximum(pads, 0), None, axes, **attributes_of(node))


def name_sliced_axes(write: Writer, node: ir.Node) -> Results:
    """If a Slice names no axes, tinygrad wants a start for every axis."""
    value, starts, ends, axes, steps = inputs_of(node, 5)
    return None if axes else write("Slice", value, starts, ends, np.arange(write.shape(starts)[0]), steps)


def count_axes_from_the_front(write: Writer, node: ir.Node) -> Results:
    """tinygrad squeezes and unsqueezes one axis after another, so those from the back shift."""
    if (axes := inputs_of(node, 2)[1]) and (known := write.value(axes)).size > 1 and known.min() < 0:
        rank = write.rank(node.inputs[0]) + known.size * (node.op_type == "Unsqueeze")
        set_input(node, 1, write.operand(known % rank))
    return None


def split(write: Writer, node: ir.Node) -> Results:
    """In an uneven split, ONNX makes only the last part smaller, but tinygrad spreads the shortfall."""
    if len(node.inputs) == 1 and (count := attribute(node, "num_outputs", 0)) > 2:
        side = write.shape(node.inputs[0])[attribute(node, "axis", 0)]
        if side % count:
            ends = np.minimum(np.arange(count + 1) * -(-side // count), side)
            set_input(node, 1, write.operand(np.diff(ends)))
            del node.attributes["num_outputs"]
    return None


def size(write: Writer, node: ir.Node) -> Results:
    """tinygrad's Size gives a Python number, which no other operator takes."""
    with suppress(Unknown):
        return write.operand(np.int64(math.prod(write.shape(node.inputs[0]))))
    return write.reduce("ReduceProd", write("Shape", node.inputs[0]), [], 0)


def fill(write: Writer, node: ir.Node) -> Results:
    """tinygrad cannot fill a scalar."""
    if (value := attribute(node, "value")) is not None and write.shape(node.inputs[0]) == (0,):
        return write.operand(value.numpy().reshape(()))
    return None


def eye(write: Writer, node: ir.Node) -> Results:
    """tinygrad's EyeLike ignores `k` for a square."""
    rows, columns = write.shape(node.inputs[0])
    ones = write("Equal", np.arange(rows)[:, None] + attribute(node, "k", 0), np.arange(columns))
    return write("Cast", ones, to=attribute(node, "dtype") or write.type(node.inputs[0]).tensor_type.elem_type)


def top(write: Writer, node: ir.Node) -> Results:
    """Unsorted results may come in any order, and tinygrad gives only sorted ones."""
    if attribute(node, "sorted") == 0:
        set_attribute(node, "sorted", 1)
    return None


def reverse_sequences(write: Writer, node: ir.Node) -> Results:
    """Each sequence of the batch is reversed up to its own length."""
    (value, lengths), time = node.inputs, attribute(node, "time_axis", 0)
    shape = write.shape(value)
    steps = np.arange(shape[time]).reshape(-1, *[1] * (len(shape) - 1 - time))
    mirrored = write("Sub", write.reshape(lengths, [-1, *[1] * (len(shape) - 2 + time)]), steps + 1)
    places = write("Where", write("Less", mirrored, np.int64(0)), steps, mirrored)
    return write("GatherElements", value, write("Expand", places, shape), axis=time)


RULES = {
    "ConstantOfShape": fill,
    "EyeLike": eye,
    "Gather": gather,
    "Pad": pad,
    "ReverseSequence": reverse_sequences,
    "ScatterND": scatter,
    "Size": size,
    "Slice": name_sliced_axes,
    "Split": split,
    "Squeeze": count_axes_from_the_front,
    "TopK": top,
    "Unsqueeze": count_axes_from_the_front,
}
