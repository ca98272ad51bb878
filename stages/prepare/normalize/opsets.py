"""Brings the nodes of opsets 7 to 12 up to 13.

onnx's version converter does not serve here: it changes what Upsample and Resize compute.
"""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from stages.prepare.nodes import Input, attribute, drop_attributes, set_attribute, set_input
from stages.prepare.values import Unknown
from stages.prepare.writer import Results, Writer

OLDEST_KEPT = 13
# These attributes became inputs, in this order.
_INTEGERS = {
    "Pad": ("pads",),
    "ReduceSum": ("axes",),
    "Slice": ("starts", "ends", "axes"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "TopK": ("k",),
    "Unsqueeze": ("axes",),
}
_NUMBERS = {"Clip": ("min", "max"), "Dropout": ("ratio",), "Pad": ("value",)}


def upgrade(write: Writer, node: ir.Node, opset: int) -> Results:
    operator = node.op_type
    if operator in ("Softmax", "LogSoftmax", "Hardmax"):
        return _over_the_last_axes(write, node)
    if operator == "Upsample" or (operator == "Resize" and opset < 11):
        return _resize(write, node)
    if operator == "Scatter":
        node.op_type = "ScatterElements"
    if operator == "BatchNormalization" and attribute(node, "spatial"):
        drop_attributes(node, "spatial")
    integers, numbers = _INTEGERS.get(operator, ()), _NUMBERS.get(operator, ())
    given = {name: value for name in (*integers, *numbers) if (value := attribute(node, name)) not in (None, [])}
    for index, name in enumerate((*integers, *numbers), 1):
        if name in given and name in integers:
            set_input(node, index, write.operand(np.array(given[name], np.int64, ndmin=1)))
        elif name in given:
            set_input(node, index, _number(write, node.inputs[0], given[name]))
    drop_attributes(node, *integers, *numbers)
    return None


def _number(write: Writer, like: Input, number: float) -> Input:
    with suppress(Unknown):
        return write.like(like, number)
    return write.operand(np.float32(number))


def _over_the_last_axes(write: Writer, node: ir.Node) -> Results:
    """Before opset 13, these take `axis` and all that follow it as one."""
    value, axis = node.inputs[0], attribute(node, "axis", 1)
    try:
        is_last = axis == -1 or axis == write.rank(value) - 1
        shape = None if is_last else write.operand(write.shape(value))
    except Unknown:
        is_last, shape = False, write("Shape", value)
    if is_last:
        set_attribute(node, "axis", axis)
        return None
    return write("Reshape", write(node.op_type, write("Flatten", value, axis=axis), axis=1), shape)


def _resize(write: Writer, node: ir.Node) -> Results:
    scales = node.inputs[1] if len(node.inputs) > 1 else write.operand(np.float32(attribute(node, "scales")))
    shrinks = False
    with suppress(Unknown):
        shrinks = bool((write.value(scales) < 1).any())
    return write(
        "Resize",
        *(node.inputs[0], None, scales),
        mode="nearest" if attribute(node, "mode", "nearest") == "nearest" else "linear",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil" if shrinks else "floor",
    )
