"""Makes the padding of convolutions and pools explicit. tinygrad's own ignores dilation, and may come out negative."""

import math

import numpy as np
import onnx_ir as ir

from stages.prepare.nodes import attribute, attributes_of, drop_attributes, inputs_of, set_attribute
from stages.prepare.writer import Refused, Results, Writer


def _halves(totals: list[int], mode: str) -> list[int]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less


def _geometry(write: Writer, node: ir.Node) -> list[tuple[int, int, int]]:
    """Returns each side's length, the stride along it, and how far the window reaches."""
    sides = write.shape(node.inputs[0])[2:]
    kernel = attribute(node, "kernel_shape") or write.shape(node.inputs[1])[2:]
    strides, dilations = (attribute(node, name) or [1] * len(sides) for name in ("strides", "dilations"))
    reaches = [(width - 1) * dilation + 1 for width, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(sides, strides, reaches, strict=True))


def pad_window(write: Writer, node: ir.Node) -> Results:
    mode = attribute(node, "auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        totals = [max(0, reach - 1 - (side - 1) % stride) for side, stride, reach in _geometry(write, node)]
        set_attribute(node, "pads", _halves(totals, mode))
        drop_attributes(node, "auto_pad", "ceil_mode")
    elif mode == "VALID":
        drop_attributes(node, "auto_pad", "pads")
    elif not mode:  # some exporters spell the default as an empty string
        drop_attributes(node, "auto_pad")
    return None


def average_pool(write: Writer, node: ir.Node) -> Results:
    """Runtimes follow PyTorch where the last window reaches past the padding, but PyTorch has no dilated pools."""
    pad_window(write, node)
    if (
        attribute(node, "ceil_mode")
        and attribute(node, "count_include_pad")
        and max(attribute(node, "dilations", [1])) > 1
    ):
        raise Refused("is computed differently by onnx and by onnxruntime: export it with `ceil_mode` off")
    return None


def max_pool(write: Writer, node: ir.Node) -> Results:
    """Works its indices out from a table of each window's places. tinygrad's start anew in every channel."""
    pad_window(write, node)
    if len(node.outputs) == 1:
        return None
    shape = write.shape(value := node.inputs[0])
    pooled = write("MaxPool", value, **attributes_of(node, "storage_order"))
    channels, sides, count = math.prod(shape[:2]), shape[2:], len(shape) - 2
    strides, dilations = (np.array(attribute(node, name) or [1] * count) for name in ("strides", "dilations"))
    corners = np.indices(write.shape(pooled)[2:]).reshape(count, -1).T * strides
    steps = np.indices(attribute(node, "kernel_shape")).reshape(count, -1).T * dilations
    places = corners[:, None] + steps - attribute(node, "pads", [0] * count)[:count]
    inside, by_side = ((places >= 0) & (places < sides)).all(axis=-1), tuple(np.moveaxis(places, -1, 0))
    windows = write.take(write.reshape(value, [channels, -1]), np.ravel_multi_index(by_side, sides, "clip"), 1)
    is_most = write("And", write("Equal", windows, write.reshape(pooled, [channels, -1, 1])), inside)
    is_first = write("Equal", write("ArgMax", write.cast(is_most, np.int32), axis=2), np.arange(len(steps)))
    numbers = np.ravel_multi_index(by_side, sides, "clip", "F" if attribute(node, "storage_order") else "C")
    chosen = write.reduce("ReduceSum", write("Where", is_first, numbers, np.int64(0)), [2], 0)
    indices = write("Add", chosen, np.arange(channels)[:, None] * math.prod(sides))
    return pooled, write.reshape(indices, write.shape(pooled))


def max_unpool(write: Writer, node: ir.Node) -> Results:
    """Its indices count through the whole result too, and tinygrad takes them for places in a channel."""
    value, indices, given = inputs_of(node, 3)
    shape, pads = write.shape(value), np.reshape(attribute(node, "pads", [0, 0]), (2, -1))
    sides = (np.array(shape[2:]) - 1) * attribute(node, "strides", 1) + attribute(node, "kernel_shape") - pads.sum(0)
    whole = write.value(given).tolist() if given else [*shape[:2], *sides.tolist()]
    zeros = write("Expand", write.like(value, 0), [math.prod(whole)])
    return write.reshape(write("ScatterND", zeros, write.reshape(indices, [-1, 1]), write.reshape(value, [-1])), whole)


def pad_transposed(write: Writer, node: ir.Node) -> Results:
    mode, wanted = attribute(node, "auto_pad", "NOTSET"), attribute(node, "output_shape")
    if not wanted and not mode.startswith("SAME"):
        return pad_window(write, node)
    geometry = _geometry(write, node)
    extras = attribute(node, "output_padding") or [0] * len(geometry)
    lengths = wanted[-len(geometry) :] if wanted else [side * stride for side, stride, _ in geometry]
    totals = [
        (side - 1) * stride + reach + extra - length
        for (side, stride, reach), extra, length in zip(geometry, extras, lengths, strict=True)
    ]
    set_attribute(node, "pads", _halves([max(0, total) for total in totals], mode))
    if wanted:
        set_attribute(
            node, "output_padding", [extra - min(0, total) for extra, total in zip(extras, totals, strict=True)]
        )
    drop_attributes(node, "auto_pad", "output_shape")
    return None


def lp_pool(write: Writer, node: ir.Node) -> Results:
    """Each window's norm comes from the mean of its powers, in float32."""
    dtype, power = write.dtype(node.inputs[0]), np.float32(attribute(node, "p", 2))
    powers = write("Pow", write("Abs", write.cast(node.inputs[0], np.float32)), power)
    if node.op_type == "GlobalLpPool":
        sums = write.reduce("ReduceSum", powers, range(2, write.rank(powers)))
    else:
        pad_window(write, node)
        window, dilations = attribute(node, "kernel_shape"), attribute(node, "dilations")
        before = attribute(node, "pads", [0] * len(window))[: len(window)]
        sides, strides, reaches = np.array(_geometry(write, node)).T
        after = (np.array(write.result_shape(node)[2:]) - 1) * strides + reaches - sides - before
        if list(reaches) == window:
            dilations = None
        elif write.opset < 19:  # an AveragePool has no dilations yet
            return None
        padded = write("Pad", powers, [0, 0, *before, 0, 0, *after])
        means = write("AveragePool", padded, kernel_shape=window, strides=strides.tolist(), dilations=dilations)
        sums = write("Mul", means, np.float32(math.prod(window)))
    return write.cast(write("Pow", sums, np.float32(1 / power)), dtype)


def columns_to_image(write: Writer, node: ir.Node) -> Results:
    """Col2Im is a transposed convolution in which each of a block's values has one place in the window."""
    columns, (sides, block) = node.inputs[0], map(write.value, node.inputs[1:])
    strides, dilations = (attribute(node, name) or [1] * len(sides) for name in ("strides", "dilations"))
    pads, size = np.reshape(attribute(node, "pads", [0, 0]), (2, -1)).sum(0), math.prod(block)
    steps, left_over = np.divmod(sides + pads - (block - 1) * dilations - 1, strides)
    blocks, window = write.reshape(columns, [-1, size, *(steps + 1)]), np.eye(size).reshape(size, 1, *block)
    settings = attributes_of(node) | {"output_padding": left_over.tolist()}
    image = write("ConvTranspose", blocks, write.like(columns, window), **settings)
    return write.reshape(image, [write.shape(columns)[0], -1, *sides])


RULES = {
    **dict.fromkeys(("GlobalLpPool", "LpPool"), lp_pool),
    **dict.fromkeys(("Conv", "ConvInteger"), pad_window),
    "AveragePool": average_pool,
    "Col2Im": columns_to_image,
    "ConvTranspose": pad_transposed,
    "MaxPool": max_pool,
    "MaxUnpool": max_unpool,
}
