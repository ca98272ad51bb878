"""An ONNX file's graph, with its large weights left on disk."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from modelkiln_runtime.errors import KilnError
from stages.onnx_io import onnx_wire

TINYGRAD_DOMAIN = "org.tinygrad"


def read(folder: Path) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(onnx_wire.skeleton(folder / onnx_wire.MODEL_NAME))
    except DecodeError as error:
        raise KilnError(f"the ONNX file is damaged ({error}): fetch or export it again") from None


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for subgraph in (attribute.g, *attribute.graphs):
                yield from nodes(subgraph)


def tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in nodes(graph):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.g.initializer)


def inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights among the inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def dtype_of(value: onnx.ValueInfoProto) -> str:
    if not value.type.tensor_type.elem_type:
        raise KilnError(f"{value.name} is not a tensor, and a compiled model takes and gives only tensors")
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name


def rename_contiguous(model: onnx.ModelProto, operator: str) -> bool:
    """Moves `Contiguous`, an identity in a domain that no runtime knows, to the default one. Says if there was any."""
    found = [node for node in nodes(model.graph) if (node.domain, node.op_type) == (TINYGRAD_DOMAIN, "Contiguous")]
    for node in found:
        node.domain, node.op_type = "", operator
    used = {"", "ai.onnx", *(node.domain for node in nodes(model.graph))}
    opsets = [opset for opset in model.opset_import if opset.domain in used]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    return bool(found)
