"""Constants, and the number types that tinygrad or a device lacks."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from stages.prepare.editing import Constant
from stages.prepare.normalize.writer import Refused, Results, Writer

TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")
TINYGRADS_TYPES = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1), TensorProto.BFLOAT16} - {TensorProto.STRING}
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


@dataclass(frozen=True)
class Packed:
    bits: int
    held_as: str

    @property
    def limits(self) -> tuple[int, int]:
        least = -(1 << self.bits - 1) if self.held_as == "int8" else 0
        return least, least + (1 << self.bits) - 1


# UINT4, INT4, UINT2 and INT2, of which older onnx packages name only some.
PACKED = {21: Packed(4, "uint8"), 22: Packed(4, "int8"), 25: Packed(2, "uint8"), 26: Packed(2, "int8")}


def admit(write: Writer, tensor: TensorProto) -> str:
    """Makes an initializer known. One of under 8 bits is read as the bytes that it is, and unpacked by nodes."""
    name, shape, packed = tensor.name, tuple(tensor.dims), PACKED.get(tensor.data_type)
    if not packed:
        store_raw(tensor)
        write.add_constant(name, tensor)
        return name
    write.packed[name], count = tensor.data_type, math.prod(shape)
    tensor.name, tensor.data_type, tensor.dims[:] = write.name(), TensorProto.UINT8, [-(-count * packed.bits // 8)]
    admit(write, tensor)
    numbers = write.cut(write.reshape(unpack(write, tensor.name, packed.bits), [-1]), 0, 0, count)
    if offset := np.int32(-packed.limits[0]):  # two's complement
        numbers = write("Sub", write("Mod", write("Add", numbers, offset), np.int32(1 << packed.bits)), offset)
    write.visit(helper.make_node("Identity", [write.cast(write.reshape(numbers, shape), packed.held_as)], [name]))
    return name


def unpack(write: Writer, octets: str, bits: int) -> str:
    """As int32, with one more axis for the numbers in each byte, from its low bits up."""
    wide = write("Unsqueeze", write.cast(octets, np.int32), [-1])
    parts = (write("Div", wide, np.int32(1 << shift)) for shift in range(0, 8, bits))
    return write("Mod", write("Concat", *parts, axis=-1), np.int32(1 << bits))


def store_raw(tensor: TensorProto) -> None:
    """tinygrad takes a float16's bits for its value if they lie in `int32_data`, and cannot read an empty tensor."""
    is_odd = tensor.int32_data or not math.prod(tensor.dims)
    if is_odd and tensor.data_type in TINYGRADS_TYPES and not tensor.external_data:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))


def constant(write: Writer, node: NodeProto) -> Results:
    given = node.attribute[0]
    if given.name in _LITERALS:
        literal = np.array(helper.get_attribute_value(given), _LITERALS[given.name])
        given.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(literal)))
    if given.name != "value":
        raise Refused("holds text or a sparse tensor, which tinygrad lacks: export the model without it")
    if given.t.data_type in PACKED or given.t.external_data:
        if given.t.data_type in PACKED:
            write.packed[node.output[0]] = given.t.data_type
        return admit(write, write.initializer(given.t))
    return None


def cast_like(write: Writer, node: NodeProto) -> Results:
    """So that the result no longer seems to depend on a value of which only the type is read."""
    return write.cast(node.input[0], write.dtype(node.input[1]))


def narrow(graph: GraphProto, folder: Path) -> None:
    """Computes in float32 what the graph has in float64."""
    attributes = [each for node in graph.node for each in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in attributes)):
        if tensor.data_type == TensorProto.DOUBLE:
            with np.errstate(over="ignore"):
                values = Constant.read_from(tensor, folder).astype(np.float32).read()
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for each in attributes:
        if each.name in TYPE_ATTRIBUTES and each.i == TensorProto.DOUBLE:
            each.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


RULES = {"CastLike": cast_like, "Constant": constant}
