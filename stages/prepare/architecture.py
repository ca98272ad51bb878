"""Takes a graph apart into its weights and the rest, which is all that a compile needs to know of ONNX."""

import hashlib
import json
import math
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import GraphProto, TensorProto, numpy_helper

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import Signature
from stages.onnx_io import onnx_graph
from stages.onnx_io.shape_analysis import shaping_values
from stages.prepare.normalize.number_types import TINYGRADS_TYPES
from stages.protocol.compile import ARCHITECTURE, SMALL_WEIGHTS, WEIGHTLESS, WHOLE, Architecture, Weight
from stages.protocol.metadata import ReadEarly


def take_apart(model: onnx.ModelProto, folder: Path, signature: Signature, read_early: ReadEarly, parts: Path) -> None:
    """The model is normalised, and its large weights stay in the files of `folder`."""
    graph, inputs = model.graph, {}
    onnx_graph.rename_contiguous(model, "Contiguous")
    for value in onnx_graph.inputs(graph):
        inputs[value.name] = TensorSpec(signature.arguments[value.name].shape, onnx_graph.dtype_of(value))
    parts.mkdir(parents=True)
    (parts / WHOLE).write_bytes(model.SerializeToString())
    architecture = Architecture(inputs)
    if _is_flat(model):
        kept = {*shaping_values(graph, read_early), *(value.name for value in graph.output)}
        tensors = _take_weights(graph, kept, folder)
        (parts / WEIGHTLESS).write_bytes(model.SerializeToString())
        with (parts / SMALL_WEIGHTS).open("wb") as small:
            weights = tuple(_located(tensor, small, folder) for tensor in tensors)
        integers = (tensor for tensor in graph.initializer if tensor.data_type == TensorProto.INT64)
        values = {tensor.name: numpy_helper.to_array(tensor).tolist() for tensor in integers}
        architecture = Architecture(inputs, _digest(model, tensors), weights, values)
    (parts / ARCHITECTURE).write_text(json.dumps(architecture, default=vars), "ascii")  # far quicker without indents


def _is_flat(model: onnx.ModelProto) -> bool:
    """All of its values are the top graph's, and all that lies outside the file is an initializer."""
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    nested = any(attribute.HasField("g") or attribute.graphs or attribute.t.external_data for attribute in attributes)
    sized = all(tensor.data_type in TINYGRADS_TYPES for tensor in model.graph.initializer)
    return sized and not (nested or model.functions or model.graph.sparse_initializer)


def _take_weights(graph: GraphProto, kept: set[str], folder: Path) -> tuple[TensorProto, ...]:
    """Scalars are no weights, for they become part of kernels. What stays is brought into the graph itself."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value"]:
        (tensor := TensorProto()).CopyFrom(node.attribute[0].t)
        if tensor.data_type in TINYGRADS_TYPES:
            tensor.name, tensors[node.output[0]] = node.output[0], tensor
            graph.node.remove(node)
    inputs = onnx_graph.inputs(graph)
    used = dict.fromkeys([*(name for node in graph.node for name in node.input), *(out.name for out in graph.output)])
    weights, constants = [], []
    for tensor in (tensors[name] for name in used if name in tensors):
        if tensor.dims and math.prod(tensor.dims) and tensor.name not in kept:
            weights.append(tensor)
        else:
            content = _content(tensor, folder)
            constants.append(
                TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
            )
    graph.CopyFrom(GraphProto(node=graph.node, input=inputs, output=graph.output, initializer=constants))
    return tuple(weights)


def _extent(tensor: TensorProto) -> tuple[str, int, int]:
    """The file, offset and length of a tensor that lies outside the graph."""
    where = {entry.key: entry.value for entry in tensor.external_data}
    length = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return where["location"], int(where.get("offset") or 0), length


def _content(tensor: TensorProto, folder: Path) -> bytes:
    if tensor.data_location != TensorProto.EXTERNAL:
        return tensor.raw_data or numpy_helper.to_array(tensor).tobytes()
    name, offset, length = _extent(tensor)
    with (folder / name).open("rb") as file:
        file.seek(offset)
        if len(content := file.read(length)) != length:
            raise KilnError(f"the ONNX file ends within the weight {tensor.name}: fetch or export it again")
    return content


def _located(tensor: TensorProto, small: BinaryIO, folder: Path) -> Weight:
    """Writes it to `small`, unless its bytes lie in a file as they are."""
    described = tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name, tensor.name
    if tensor.data_location == TensorProto.EXTERNAL:
        return Weight(*described, *_extent(tensor))
    return Weight(*described, None, small.tell(), small.write(_content(tensor, folder)))


def _digest(model: onnx.ModelProto, weights: tuple[TensorProto, ...]) -> str:
    """Values go by number, because an exporter names them anew each time."""
    graph, numbers = model.graph, {"": 0}

    def numbered(*names: str) -> list[int]:
        return [numbers.setdefault(name, len(numbers)) for name in names]

    parts = [
        [(opset.domain, opset.version) for opset in model.opset_import],
        [(numbered(value.name), value.name, value.type.SerializeToString()) for value in (*graph.input, *graph.output)],
        [(numbered(tensor.name), list(tensor.dims), tensor.data_type) for tensor in weights],
        [(numbered(tensor.name), list(tensor.dims), tensor.data_type, tensor.raw_data) for tensor in graph.initializer],
        [(node.domain, node.op_type, numbered(*node.input), numbered(*node.output)) for node in graph.node],
        [[attribute.SerializeToString() for attribute in node.attribute] for node in graph.node],
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
