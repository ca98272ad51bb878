"""Resize, as tables of the input positions that each output position reads, one axis after another.

tinygrad's own takes only the last two axes and some of the modes, and works positions out on the device, where they
may round the other way. They are float32 here, as in onnxruntime.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from stages.prepare.editing import Array
from stages.prepare.nodes import Input, attribute, inputs_of
from stages.prepare.writer import Refused, Results, Writer

_HALF = np.float32(0.5)
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Side:
    axis: int
    old: int
    new: int
    scale: np.float32
    region: tuple[np.float32, np.float32]


def resize(write: Writer, node: ir.Node) -> Results:
    value, dtype = node.inputs[0], write.dtype(node.inputs[0])
    is_nearest, sides = attribute(node, "mode", "nearest") == "nearest", _sides(write, node)
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if all(side.new == side.old for side in sides) and not crops:
        return value
    value = value if is_nearest or dtype.kind not in "iu" else write.cast(value, np.float32)
    for side in reversed(sides):
        if side.scale == 1 and not crops:
            continue
        places, spread = _places(node, side), [side.new, *[1] * (write.rank(value) - 1 - side.axis)]
        if is_nearest:
            nearest = _NEAREST[attribute(node, "nearest_mode", "round_prefer_floor")](places)
            value = _pick(write, value, side, nearest)
        else:
            terms = [
                write("Mul", _pick(write, value, side, tap), write.like(value, weights.reshape(spread)))
                for tap, weights in zip(*_taps(node, side, places), strict=True)
                if weights.any()
            ]
            value = write("Sum", *terms)
        if crops and (outside := (places < 0) | (places > side.old - 1)).any():
            fill = write.like(value, attribute(node, "extrapolation_value", 0))
            value = write("Where", outside.reshape(spread), fill, value)
    if dtype.kind in "iu" and not is_nearest:
        limits = (write.like(value, limit) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        return write.cast(write("Clip", value, *limits), dtype)
    return value


def _sides(write: Writer, node: ir.Node) -> list[_Side]:
    shape = write.shape(node.inputs[0])
    axes = [axis % len(shape) for axis in attribute(node, "axes") or range(len(shape))]
    _, region, scales, sizes = inputs_of(node, 4)
    old = np.array([shape[axis] for axis in axes], np.float32)
    if sizes and (new := write.value(sizes)).size:
        factors = new.astype(np.float32) / old
        if (policy := attribute(node, "keep_aspect_ratio_policy", "stretch")) != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            new = np.floor(factors * old + _HALF)
    else:
        factors = write.value(scales).astype(np.float32)
        new = factors * old
    corners = np.repeat(np.array([0, 1], np.float32), len(axes))
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        corners = write.value(region).astype(np.float32)
    return [
        _Side(axis, shape[axis], int(new[at]), factors[at], (corners[at], corners[at + len(axes)]))
        for at, axis in enumerate(axes)
    ]


def _places(node: ir.Node, side: _Side) -> Array:
    """Where each output position lies in the input."""
    steps, (start, end) = np.arange(side.new, dtype=np.float32), side.region
    last, gaps = np.float32(side.old - 1), np.float32(max(1, side.new - 1))
    centred = (steps + _HALF) / side.scale - _HALF
    places = {
        "half_pixel": centred,
        "pytorch_half_pixel": centred * (side.new > 1),
        "half_pixel_symmetric": centred + side.old / 2 * (1 - side.new / (side.scale * side.old)),
        "asymmetric": steps / side.scale,
        "tf_half_pixel_for_nn": (steps + _HALF) / side.scale,
        "align_corners": steps * last / gaps,
        "tf_crop_and_resize": start * last + (steps + _HALF * (side.new == 1)) * (end - start) * last / gaps,
    }
    if (mode := attribute(node, "coordinate_transformation_mode", "half_pixel")) not in places:
        raise Refused("has a coordinate_transformation_mode that ONNX does not define: export the model again")
    return np.asarray(places[mode], np.float64)


def _taps(node: ir.Node, side: _Side, places: Array) -> tuple[Array, Array]:
    """Positions and their weights, with a row for each term of the sum."""
    is_cubic, narrowing = (
        attribute(node, "mode") == "cubic",
        min(1, float(side.scale)) if attribute(node, "antialias") else 1,
    )
    reach = math.ceil((2 if is_cubic else 1) / narrowing)
    taps = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
    far = np.abs(taps - places) * narrowing
    weights = np.maximum(0, 1 - far)
    if is_cubic:  # Keys's kernel
        a = attribute(node, "cubic_coeff_a", -0.75)
        weights = np.select(
            [far <= 1, far < 2], [(a + 2) * far**3 - (a + 3) * far**2 + 1, a * (far - 1) * (far - 2) ** 2]
        )
    if attribute(node, "exclude_outside"):
        weights *= (taps >= 0) & (taps < side.old)
    totals = weights.sum(axis=0)
    return taps, weights / np.where(totals == 0, 1, totals)


def _pick(write: Writer, value: Input, side: _Side, positions: Array) -> Input:
    """Takes these positions along one axis. Even steps and plain repeats become views, which cost nothing."""
    indices = np.clip(positions, 0, side.old - 1).astype(np.int64)
    shape, axis, steps = list(write.shape(value)), side.axis, np.unique(np.diff(indices))
    if len(steps) == 1 and steps[0] > 0:
        return write("Slice", value, indices[:1], indices[-1:] + 1, [axis], steps)
    times = side.new // side.old
    if np.array_equal(indices, np.repeat(np.arange(side.old), times)):
        repeated = write(
            "Expand", write("Unsqueeze", value, [axis + 1]), [*shape[: axis + 1], times, *shape[axis + 1 :]]
        )
        return write.reshape(repeated, [*shape[:axis], side.new, *shape[axis + 1 :]])
    return write.take(value, indices, axis)


RULES = {"Resize": resize}
