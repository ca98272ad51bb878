"""Constants, and the number types that tinygrad or a device lacks."""

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, numpy_helper
from onnx_ir import DataType

from stages.prepare.editing import shape_of
from stages.prepare.nodes import TYPE_ATTRIBUTES, Input, attribute, constant
from stages.prepare.writer import Refused, Results, Writer

TINYGRADS_TYPES = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1), TensorProto.BFLOAT16} - {TensorProto.STRING}
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
# Numbers of under 8 bits are packed into bytes in a file, and held in these types once they are unpacked.
PACKED = {DataType.UINT4: "uint8", DataType.INT4: "int8", DataType.UINT2: "uint8", DataType.INT2: "int8"}
PACKED_TYPE = "packed_type"  # the key in a value's `meta` for the type that it was unpacked from


def admit(write: Writer, value: Input) -> Input:
    """Returns a constant as tinygrad can read it. One of under 8 bits is read as bytes, and unpacked by nodes."""
    store_raw(tensor := constant(value))
    if not tensor or tensor.dtype not in PACKED:
        return value
    bits, size = tensor.dtype.bitwidth, ir.Shape([tensor.nbytes])
    if isinstance(tensor, ir.ExternalTensor):
        place = tensor.location, tensor.offset, tensor.length
        octets = write.operand(ir.ExternalTensor(*place, DataType.UINT8, shape=size, name="", base_dir=tensor.base_dir))
    else:
        octets = write.operand(np.frombuffer(tensor.tobytes(), np.uint8))
    numbers = write.cut(write.reshape(unpack(write, octets, bits), [-1]), 0, 0, tensor.size)
    if offset := np.int32(-tensor.dtype.min):  # two's complement
        numbers = write("Sub", write("Mod", write("Add", numbers, offset), np.int32(1 << bits)), offset)
    result = write("Identity", write.cast(write.reshape(numbers, shape_of(tensor)), PACKED[tensor.dtype]))
    result.meta[PACKED_TYPE] = tensor.dtype
    return result


def unpack(write: Writer, octets: Input, bits: int) -> Input:
    """Returns int32 values, with one more axis for the numbers in each byte, from its low bits up."""
    wide = write("Unsqueeze", write.cast(octets, np.int32), [-1])
    parts = (write("Div", wide, np.int32(1 << shift)) for shift in range(0, 8, bits))
    return write("Mod", write("Concat", *parts, axis=-1), np.int32(1 << bits))


def store_raw(tensor: object) -> None:
    """tinygrad takes a float16's bits for its value if they lie in `int32_data`, and cannot read an empty tensor."""
    if isinstance(tensor, ir.TensorProtoTensor) and tensor.dtype in TINYGRADS_TYPES:
        proto = tensor.raw
        if proto.int32_data or 0 in proto.dims:
            proto.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(proto), proto.name))


def lift_constant(write: Writer, node: ir.Node) -> Results:
    """Turns a Constant node into an initializer, so that later rules and passes meet only one kind of constant."""
    name = next(iter(node.attributes), None)
    if name in _LITERALS:
        return write.operand(np.array(attribute(node, name), _LITERALS[name]))
    if name != "value":
        raise Refused("holds text or a sparse tensor, which tinygrad lacks: export the model without it")
    return admit(write, write.operand(attribute(node, name)))


def lacking_type(node: ir.Node) -> str | None:
    codes = [tensor.dtype for tensor in map(constant, node.inputs) if tensor]
    codes += [each.value.dtype for each in node.attributes.values() if each.type is ir.AttributeType.TENSOR]
    codes += [attribute(node, name) for name in TYPE_ATTRIBUTES if name in node.attributes]
    unknown = [code for code in codes if code and code not in TINYGRADS_TYPES]
    return f"the type {TensorProto.DataType.Name(unknown[0]).lower()}" if unknown else None


def cast_like(write: Writer, node: ir.Node) -> Results:
    """With a plain Cast, the result no longer seems to depend on a value of which only the type is read."""
    return write.cast(node.inputs[0], write.dtype(node.inputs[1]))


RULES = {"CastLike": cast_like}
