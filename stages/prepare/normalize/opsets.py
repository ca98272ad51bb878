"""Brings the nodes of opsets 7 to 12 up to 13.

onnx's version converter does not serve here: it changes what Upsample and Resize compute.
"""

from contextlib import suppress

import numpy as np
from onnx import NodeProto

from stages.prepare.editing import attribute, set_attribute
from stages.prepare.normalize.values import Unknown
from stages.prepare.normalize.writer import Results, Writer, drop_attributes

OLDEST_KEPT = 13
# The attributes that became inputs, in their order.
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


def upgrade(write: Writer, node: NodeProto, opset: int) -> Results:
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
    if given:
        operands = [
            write.operand(np.array(given[name], np.int64, ndmin=1)) if name in given else "" for name in integers
        ]
        operands += [_number(write, node.input[0], given[name]) if name in given else "" for name in numbers]
        node.input.extend(operands)
    drop_attributes(node, *integers, *numbers)
    return None


def _number(write: Writer, like: str, number: float) -> str:
    with suppress(Unknown):
        return write.like(like, number)
    return write.operand(np.float32(number))


def _over_the_last_axes(write: Writer, node: NodeProto) -> Results:
    """Before opset 13, these take `axis` and all that follow it as one."""
    value, axis = node.input[0], attribute(node, "axis", 1)
    try:
        is_last = axis == -1 or axis == write.rank(value) - 1
        shape = "" if is_last else write.operand(write.shape(value))
    except Unknown:
        is_last, shape = False, write("Shape", value)
    if is_last:
        set_attribute(node, "axis", axis)
        return None
    return write("Reshape", write(node.op_type, write("Flatten", value, axis=axis), axis=1), shape)


def _resize(write: Writer, node: NodeProto) -> Results:
    scales = node.input[1] if len(node.input) > 1 else write.operand(np.float32(attribute(node, "scales")))
    shrinks = False
    with suppress(Unknown):
        shrinks = bool((write.value(scales) < 1).any())
    return write(
        "Resize",
        *(node.input[0], "", scales),
        mode="nearest" if attribute(node, "mode", b"nearest") == b"nearest" else "linear",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil" if shrinks else "floor",
    )
