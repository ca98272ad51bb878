"""The operators that read an image at places which the graph computes. Places and weights are float32."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy import float32, int32

from stages.prepare.nodes import Input, attribute, inputs_of
from stages.prepare.writer import Results, Writer

_Taps = list[tuple[Input, Input]]  # the positions along one side that make up each value, with their weights
_FARTHEST = float32(1 << 30)  # a place beyond this would overflow an int32
_CUBIC = -0.75  # the coefficient of Keys's kernel


def _taps(write: Writer, places: Input, mode: str) -> _Taps:
    places = write("Clip", places, -_FARTHEST, _FARTHEST)
    if mode == "nearest":
        return [(write.cast(write("Round", places), int32), write.operand(float32(1)))]
    floor = write("Floor", places)
    after, taps = write("Sub", places, floor), _Taps()
    for offset in (-1, 0, 1, 2) if "cubic" in mode else (0, 1):
        far = write("Sub", after, float32(offset)) if offset <= 0 else write("Sub", float32(offset), after)
        cubic = [1, 0, -_CUBIC - 3, _CUBIC + 2] if offset in (0, 1) else np.multiply(_CUBIC, [-4, 8, -5, 1])
        weight = write.polynomial(far, cubic if "cubic" in mode else [1, -1])
        taps.append((write("Add", write.cast(floor, int32), int32(offset)), weight))
    return taps


def _inside(write: Writer, taps: _Taps, side: int, padding: str, corners: bool = False) -> _Taps:
    """Moves positions into the image. With `corners`, a reflection does not repeat the outermost value."""
    moved: _Taps = []
    for position, weight in taps:
        if padding == "reflection":
            period = max(1, 2 * (side - corners))
            position = write("Mod", position, int32(period))
            position = write("Min", position, write("Sub", int32(period - (not corners)), position))
        within = write("Clip", position, int32(0), int32(side - 1))
        if padding == "zeros":
            weight = write("Where", write("Equal", within, position), weight, float32(0))
        moved.append((within, weight))
    return moved


def _sample(write: Writer, image: Input, sides: Sequence[_Taps], items: Input = None) -> Input:
    """The taps have a row of places for each of the batch's `items`, by default for all in turn.

    The result has the axes row, place and channel.
    """
    shape = write.shape(image)
    pixels = write.reshape(write.transpose(image, [0, *range(2, len(shape)), 1]), [-1, shape[1]])
    pixels, terms = write("Contiguous", pixels), []
    items = write.reshape(write.cast(items or write.operand(np.arange(shape[0])), int32), [-1, 1])
    for corner in itertools.product(*sides):
        index = items
        for side, (position, _) in zip(shape[2:], corner, strict=True):
            index = write("Add", write("Mul", index, int32(side)), position)
        weight = functools.reduce(functools.partial(write, "Mul"), (weight for _, weight in corner))
        values = write.cast(write.take(pixels, write("Contiguous", index), 0), float32)
        terms.append(write("Mul", values, write("Unsqueeze", weight, [-1])))
    return write("Contiguous", write.cast(write("Sum", *terms), write.dtype(image)))


def grid_sample(write: Writer, node: ir.Node) -> Results:
    image, grid = node.inputs
    if write.dtype(image).name not in ("float16", "float32", "bfloat16"):
        return None
    (batch, channels, *sides), corners = write.shape(image), bool(attribute(node, "align_corners"))
    points, taps = write.reshape(write.cast(grid, float32), [batch, -1, len(sides)]), []
    for axis, side in enumerate(sides):
        share = write("Gather", points, np.int64(len(sides) - 1 - axis), axis=2)  # a grid lists x first
        places = write.polynomial(share, [(side - 1) / 2, (side - corners) / 2])
        own = _taps(write, places, attribute(node, "mode", "linear"))
        taps.append(_inside(write, own, side, attribute(node, "padding_mode", "zeros"), corners))
    result = write.transpose(_sample(write, image, taps), [0, 2, 1])
    return write.reshape(result, [batch, channels, *write.shape(grid)[1:-1]])


def deform_conv(write: Writer, node: ir.Node) -> Results:
    """It samples each window's moved places, and then a 1x1 convolution takes those as its channels."""
    image, weights, offsets, bias, mask = inputs_of(node, 5)
    (batch, channels, *sides), (outputs, _, *window) = write.shape(image), write.shape(weights)
    new, rows, taps = write.shape(offsets)[2:], batch * attribute(node, "offset_group", 1), []
    moves = write.reshape(write.cast(offsets, float32), [rows, math.prod(window), len(sides), -1])
    strides, dilations = (attribute(node, name) or [1] * len(sides) for name in ("strides", "dilations"))
    for axis, (side, pad) in enumerate(zip(sides, attribute(node, "pads") or [0] * len(sides), strict=False)):
        within = float32(np.indices(window)[axis].reshape(-1, 1) * dilations[axis] - pad)
        places = write("Add", write("Gather", moves, np.int64(axis), axis=2), within)
        places = write("Add", places, float32(np.indices(new)[axis].reshape(-1) * strides[axis]))
        taps.append(_inside(write, _taps(write, write.reshape(places, [rows, -1]), "linear"), side, "zeros"))
    values = _sample(write, write.reshape(image, [rows, -1, *sides]), taps)
    values = write("Mul", values, write.reshape(mask, [rows, -1, 1])) if mask else values
    columns = write.reshape(write.transpose(values, [0, 2, 1]), [batch, channels * math.prod(window), *new])
    pointwise = write.reshape(weights, [outputs, -1, *[1] * len(sides)])
    return write("Conv", columns, pointwise, bias, group=attribute(node, "group"))


def roi_align(write: Writer, node: ir.Node) -> Results:
    """Without a `sampling_ratio`, each box would decide how many places it reads. Runtimes disagree on `max`."""
    (image, boxes, items), ratio = node.inputs, attribute(node, "sampling_ratio", 0)
    if ratio < 1 or attribute(node, "mode", "avg") != "avg":
        return None
    usual = "half_pixel" if write.opset >= 16 else "output_half_pixel"
    is_centred = attribute(node, "coordinate_transformation_mode", usual) == "half_pixel"
    boxes = write.polynomial(write.cast(boxes, float32), [-0.5 * is_centred, attribute(node, "spatial_scale", 1)])
    new, taps = [attribute(node, f"output_{name}", 1) for name in ("height", "width")], []
    for axis, side in enumerate(write.shape(image)[2:]):
        start, end = (write.cut(boxes, 1, at - axis, at - axis + 1) for at in (1, 3))  # a box lists x first
        length = write("Sub", end, start)
        shares = (np.indices(np.multiply(new, ratio))[axis].reshape(-1) + 0.5) / (new[axis] * ratio)
        steps = write("Mul", length if is_centred else write("Max", length, float32(1)), float32(shares))
        places = write("Add", start, steps)
        is_near = write("Equal", write("Clip", places, float32(-1), float32(side)), places)
        own = _inside(write, _taps(write, places, "linear"), side, "border")
        taps.append(_Taps((position, write("Where", is_near, weight, float32(0))) for position, weight in own))
    bins = write.reshape(_sample(write, image, taps, items), [write.shape(boxes)[0], new[0], ratio, new[1], ratio, -1])
    return write.transpose(write.reduce("ReduceMean", bins, [2, 4], keepdims=0), [0, 3, 1, 2])


RULES = {"DeformConv": deform_conv, "GridSample": grid_sample, "RoiAlign": roi_align}
