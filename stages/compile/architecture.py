"""An ONNX file taken apart into its weights and the rest. Files that differ only in weights compile alike."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import onnx
from onnx import GraphProto, TensorProto, numpy_helper

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.signature import Signature
from stages.backend.shape_analysis import shaping_values
from stages.backend.tested import is_tested
from stages.onnx_io import onnx_graph
from stages.protocol.compile import Network

_WHOLE_BYTES = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1), TensorProto.BFLOAT16} - {TensorProto.STRING}


@dataclass(frozen=True)
class Architecture:
    model: onnx.ModelProto  # without `weights`
    signature: Signature
    sha256: dict[str, str]  # of the files that it was read from
    weights: tuple[TensorProto, ...] = ()  # in the order of their first use
    digest: str | None = None  # of all the rest; None where nothing could be taken out

    @classmethod
    def read(cls, network: Network) -> Self:
        folder, signature, files = network.onnx.path, network.signature.read(), dict(network.onnx.files)
        model = onnx_graph.read(folder)
        graph = model.graph
        onnx_graph.rename_contiguous(model, "Contiguous")
        for value in onnx_graph.inputs(graph):
            for dim, side in zip(value.type.tensor_type.shape.dim, signature.arguments[value.name].shape, strict=True):
                dim.dim_value = side
        for tensor in onnx_graph.tensors(graph):
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = str(folder.resolve() / entry.value)
        if not is_tested() or not _is_flat(model):
            return cls(model, signature, files)
        weights = _take_weights(graph, shaping_values(graph) | {value.name for value in graph.output})
        return cls(model, signature, files, weights, _digest(model, weights))

    def contents(self) -> Iterator[bytearray]:
        """One weight at a time."""
        return map(_content, self.weights)


def _is_flat(model: onnx.ModelProto) -> bool:
    """All of its values are the top graph's, and all that lies outside the file is an initializer."""
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    nested = any(attribute.HasField("g") or attribute.graphs or attribute.t.external_data for attribute in attributes)
    sized = all(tensor.data_type in _WHOLE_BYTES for tensor in model.graph.initializer)
    return sized and not (nested or model.functions or model.graph.sparse_initializer)


def _take_weights(graph: GraphProto, kept: set[str]) -> tuple[TensorProto, ...]:
    """Scalars are no weights, for they become part of kernels. What stays is brought into the graph itself."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value"]:
        (tensor := TensorProto()).CopyFrom(node.attribute[0].t)
        if tensor.data_type in _WHOLE_BYTES:
            tensor.name, tensors[node.output[0]] = node.output[0], tensor
            graph.node.remove(node)
    inputs = onnx_graph.inputs(graph)
    used = dict.fromkeys([*(name for node in graph.node for name in node.input), *(out.name for out in graph.output)])
    weights, constants = [], []
    for tensor in (tensors[name] for name in used if name in tensors):
        if tensor.dims and math.prod(tensor.dims) and tensor.name not in kept:
            weights.append(tensor)
        else:
            content = bytes(_content(tensor))
            constants.append(
                TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
            )
    graph.CopyFrom(GraphProto(node=graph.node, input=inputs, output=graph.output, initializer=constants))
    return tuple(weights)


def _content(tensor: TensorProto) -> bytearray:
    if tensor.data_location != TensorProto.EXTERNAL:
        return bytearray(tensor.raw_data or numpy_helper.to_array(tensor).tobytes())
    where = {entry.key: entry.value for entry in tensor.external_data}
    content = bytearray(math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
    with open(where["location"], "rb") as file:
        file.seek(int(where.get("offset") or 0))
        if file.readinto(content) != len(content):
            raise KilnError(f"the ONNX file ends within the weight {tensor.name}: fetch or export it again")
    return content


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
