"""Builds an ONNX graph node by node, and writes it while holding one weight at a time in memory."""

import base64
import math
import pickle
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from numpy.typing import NDArray

from stages.protocol.synthetic import Blueprint, Ports

Shape = tuple[int, ...]

_TINYGRAD_DOMAIN = "org.tinygrad"
_GRAPH_FIELD = b"\x3a"  # the protobuf tag of ModelProto.graph


@dataclass(frozen=True)
class GraphValue:
    name: str
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class GraphBuilder:
    """An ONNX graph that is being written. It computes in the dtype of the blueprint's first output."""

    def __init__(self, blueprint: Blueprint, seed: int, spool: IO[bytes]) -> None:
        self.blueprint = blueprint
        self.inputs = {name: GraphValue(name, tuple(shape), dtype) for name, (shape, dtype) in blueprint.inputs.items()}
        self.output_name, (self.output_shape, self.dtype) = next(iter(blueprint.outputs.items()))
        # Two components of one model get unrelated weights.
        self._bits = np.random.PCG64([seed, zlib.crc32(repr(blueprint).encode())])
        self._spool = spool
        self._count = 0

    def random(self, shape: Shape, deviation: float) -> NDArray[np.float32]:
        """Draws uniform values about 0.

        It uses raw bits, which unlike NumPy's distributions stay the same between versions.
        """
        count = math.prod(shape)
        values = self._bits.random_raw(count // 4 + 1).view(np.int16)[:count].astype(np.float32)
        values *= deviation * math.sqrt(3) / 2**15
        return values.reshape(shape)

    def constant(self, values: Any, dtype: str | None = None) -> GraphValue:
        array = np.asarray(values, dtype or self.dtype)
        value = GraphValue(self._fresh_name("constant"), array.shape, array.dtype.name)
        part = onnx.GraphProto()
        part.initializer.add(name=value.name, dims=value.shape, data_type=_code(value.dtype), raw_data=array.tobytes())
        self._spool.write(part.SerializeToString())
        return value

    def op(self, kind: str, *operands: GraphValue, shape: Shape | None = None, **attributes: Any) -> GraphValue:
        """Adds a node, whose result is like its first operand unless a shape is given."""
        result = GraphValue(self._fresh_name(kind), shape or operands[0].shape, operands[0].dtype)
        self._node(kind, operands, result.name, **attributes)
        return result

    def cast(self, value: GraphValue, dtype: str | None = None) -> GraphValue:
        dtype = dtype or self.dtype
        if value.dtype == dtype:
            return value
        return GraphValue(self.op("Cast", value, to=_code(dtype)).name, value.shape, dtype)

    def reshape(self, value: GraphValue, *shape: int) -> GraphValue:
        """One dimension may be -1."""
        shape = tuple(value.size // -math.prod(shape) if length == -1 else length for length in shape)
        return value if shape == value.shape else self.op("Reshape", value, self.constant(shape, "int64"), shape=shape)

    def concat(self, values: list[GraphValue], axis: int) -> GraphValue:
        if len(values) == 1:
            return values[0]
        length = sum(value.shape[axis] for value in values)
        return self.op("Concat", *values, shape=_resized(values[0].shape, axis, length), axis=axis)

    def cut(self, value: GraphValue, axis: int, start: int, stop: int | None) -> GraphValue:
        start, stop, _ = slice(start, stop).indices(value.shape[axis])
        shape = _resized(value.shape, axis, stop - start)
        if self.blueprint.opset < 10:
            return self.op("Slice", value, shape=shape, starts=[start], ends=[stop], axes=[axis])
        return self.op("Slice", value, *(self.constant([bound], "int64") for bound in (start, stop, axis)), shape=shape)

    def split(self, value: GraphValue, axis: int, count: int) -> list[GraphValue]:
        shape = _resized(value.shape, axis, value.shape[axis] // count)
        parts = [GraphValue(self._fresh_name("Split"), shape, value.dtype) for _ in range(count)]
        self._node("Split", (value,), *(part.name for part in parts), axis=axis)
        return parts

    def linear(self, value: GraphValue, weights: NDArray[Any], bias: float = 0.1) -> GraphValue:
        """Adds a dense layer with a random bias. `weights` is (outputs, inputs), and `bias` is the bias's deviation."""
        return self.affine(value, weights, self.random((len(weights),), bias))

    def affine(self, value: GraphValue, weights: NDArray[Any], bias: NDArray[Any]) -> GraphValue:
        shape, offsets = (*value.shape[:-1], len(weights)), self.constant(bias)
        if len(shape) == 2:
            return self.op("Gemm", value, self.constant(weights), offsets, shape=shape, transB=1)
        return self.op("Add", self.op("MatMul", value, self.constant(weights.T), shape=shape), offsets)

    def dense(self, value: GraphValue, width: int, gain: float = 1.0) -> GraphValue:
        return self.linear(value, self.random((width, value.shape[-1]), gain / math.sqrt(value.shape[-1])))

    def convolve(
        self, image: GraphValue, weights: NDArray[Any], strides: Shape, pad: int = 0, bias: float = 0.1
    ) -> GraphValue:
        """The weights' shape tells the channels, the groups and the window."""
        channels, per_group, *window = weights.shape
        spans = zip(image.shape[2:], window, strides, strict=True)
        shape = (1, channels, *((length + 2 * pad - span) // stride + 1 for length, span, stride in spans))
        operands = image, self.constant(weights), self.constant(self.random((channels,), bias))
        groups = image.shape[1] // per_group
        return self.op(
            "Conv", *operands, shape=shape, kernel_shape=window, strides=strides, pads=[pad] * 4, group=groups
        )

    def boundary(self, value: GraphValue) -> GraphValue:
        """Adds a `Contiguous` node, if the blueprint uses that operator."""
        return self.op("Contiguous", value, domain=_TINYGRAD_DOMAIN) if self.blueprint.contiguous else value

    def output(self, name: str, value: GraphValue) -> None:
        shape, dtype = self.blueprint.outputs[name]
        self._node("Identity", (self.cast(self.reshape(value, *shape), dtype),), name)

    def _node(self, kind: str, operands: tuple[GraphValue, ...], *results: str, **attributes: Any) -> None:
        node = onnx.helper.make_node(kind, [operand.name for operand in operands], results, results[0], **attributes)
        self._spool.write(onnx.GraphProto(node=[node]).SerializeToString())

    def _fresh_name(self, kind: str) -> str:
        self._count += 1
        return f"{kind.lower()}_{self._count}"


@contextmanager
def writing(path: Path, blueprint: Blueprint, seed: int = 0) -> Iterator[GraphBuilder]:
    """Yields a graph to fill, then writes it as a model that is marked synthetic.

    Protobuf messages that are laid end to end read as one, so the graph is spooled in pieces. Its length must
    come before it, hence the copy.
    """
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        ports = onnx.GraphProto(name="synthetic", input=_declare(blueprint.inputs), output=_declare(blueprint.outputs))
        spool.write(ports.SerializeToString())
        yield GraphBuilder(blueprint, seed, spool)
        with path.open("wb") as file:
            file.write(_header(blueprint).SerializeToString() + _GRAPH_FIELD + _varint(spool.tell()))
            spool.seek(0)
            shutil.copyfileobj(spool, file)


def _header(blueprint: Blueprint) -> onnx.ModelProto:
    opsets = [onnx.helper.make_opsetid("", blueprint.opset)]
    version = onnx.helper.find_min_ir_version_for(opsets)
    if blueprint.contiguous:
        opsets.append(onnx.helper.make_opsetid(_TINYGRAD_DOMAIN, 1))
    model = onnx.ModelProto(ir_version=version, producer_name="modelkiln", opset_import=opsets)
    properties = {"model_checkpoint": "synthetic", "modelkiln_synthetic": "1"}
    if blueprint.slices is not None:
        slices = {name: slice(*bounds) for name, bounds in blueprint.slices.items()}
        properties["output_slices"] = base64.encodebytes(pickle.dumps(slices, protocol=4)).decode()
    onnx.helper.set_model_props(model, properties)
    return model


def _declare(ports: Ports) -> list[onnx.ValueInfoProto]:
    return [onnx.helper.make_tensor_value_info(name, _code(dtype), shape) for name, (shape, dtype) in ports.items()]


def _code(dtype: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
