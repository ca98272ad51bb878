"""Writes small ONNX files where the onnx package may be absent. The numbers of the fields are those of onnx.proto."""

import struct
from collections.abc import Iterable, Mapping

from ..format.interface import TensorSpec
from ..format.protobuf import sized_field, varint
from ..run.samples import Array

Attribute = float | int | str
_TYPES = {"float32": 1, "int64": 7, "float16": 10}
_ATTRIBUTES = {float: (2, 1), int: (3, 2), str: (4, 3)}  # the field that holds one, and its type's number
_IR_VERSION, _OPSET = 11, 23


def _field(number: int, value: Attribute | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    return sized_field(number, value.encode() if isinstance(value, str) else value)


def _message(*fields: tuple[int, Attribute | bytes]) -> bytes:
    return b"".join(_field(*each) for each in fields)


def node(operator: str, output: str, *inputs: str, **attributes: Attribute) -> bytes:
    def attribute(name: str, value: Attribute) -> bytes:
        field, kind = _ATTRIBUTES[type(value)]
        return _message((1, name), (field, value), (20, kind))

    settings = ((5, attribute(*each)) for each in attributes.items())
    return _message(*((1, name) for name in inputs), (2, output), (4, operator), *settings)


def onnx_file(nodes: Iterable[bytes], weights: Mapping[str, Array], x: TensorSpec, y: TensorSpec) -> bytes:
    """The graph's input is named x, and its output y."""

    def tensor(name: str, values: Array) -> bytes:
        sides = ((1, side) for side in values.shape)
        return _message(*sides, (2, _TYPES[values.dtype.name]), (8, name), (9, values.tobytes()))

    def value(name: str, spec: TensorSpec) -> bytes:
        sides = _message(*((1, _message((1, side))) for side in spec.shape))
        return _message((1, name), (2, _message((1, _message((1, _TYPES[spec.dtype]), (2, sides))))))

    tensors = ((5, tensor(*each)) for each in weights.items())
    graph = _message(*((1, each) for each in nodes), (2, "small"), *tensors, (11, value("x", x)), (12, value("y", y)))
    return _message((1, _IR_VERSION), (7, graph), (8, _message((1, ""), (2, _OPSET))))
