"""Takes a graph apart into its weights and the rest, which is all that a compile needs to know of ONNX."""

import hashlib
import json
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from onnx import GraphProto, TensorProto, numpy_helper

from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import Signature
from stages.onnx_io import onnx_graph
from stages.onnx_io.shape_analysis import shaping_values
from stages.prepare.editing import Tensor, array_of, shape_of
from stages.prepare.normalize.number_types import TINYGRADS_TYPES
from stages.prepare.sections import section_ends
from stages.protocol.compile import ARCHITECTURE, SMALL_WEIGHTS, WEIGHTLESS, WHOLE, Architecture, SectionEnd, Weight

_TYPED_BY = {"CastLike": 1, "DequantizeLinear": 1, "Where": 1}  # the input whose type their result has


def take_apart(
    model: onnx.ModelProto, folder: Path, signature: Signature, parts: Path, textures: bool | None = None
) -> Architecture:
    """The model is normalised, and its large weights stay in the files of `folder`.

    It is divided into sections only if `textures` says whether the target has those.
    """
    graph, given = model.graph, signature.arguments
    inputs = {value.name: TensorSpec(given[value.name].shape, onnx_graph.dtype_of(value)) for value in graph.input}
    onnx_graph.rename_contiguous(model, "Contiguous")
    parts.mkdir(parents=True)
    (parts / WHOLE).write_bytes(model.SerializeToString())
    architecture = Architecture(inputs, operators=(operators := _operators(graph)))
    if _is_flat(model):
        shaping = shaping_values(graph)
        tensors = _take_weights(graph, {*shaping, *(value.name for value in graph.output)}, folder)
        (parts / WEIGHTLESS).write_bytes(model.SerializeToString())
        with (parts / SMALL_WEIGHTS).open("wb") as small:
            weights = tuple(_located(tensor, small) for tensor in tensors)
        integers = (tensor for tensor in graph.initializer if tensor.data_type == TensorProto.INT64)
        values = {tensor.name: numpy_helper.to_array(tensor).tolist() for tensor in integers}
        ends = () if textures is None else tuple(section_ends(graph, [x.name for x in weights], shaping, textures))
        architecture = Architecture(inputs, _digest(model, weights, ends), weights, values, ends, operators)
    (parts / ARCHITECTURE).write_text(json.dumps(architecture, default=vars), "ascii")  # far quicker without indents
    return architecture


def _operators(graph: GraphProto) -> tuple[str, ...]:
    """A prepared graph lists no inner types. A result has that of its operator's first input, but for a few."""
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    found = set()
    for node in graph.node:
        read = types.get(node.input[_TYPED_BY.get(node.op_type, 0)], 0) if node.input else 0
        found.add(f"{node.op_type} in {'float16' if read == TensorProto.FLOAT16 else 'float32'}")
        types |= dict.fromkeys(node.output, next((each.i for each in node.attribute if each.name == "to"), read))
    return tuple(sorted(found))


def _is_flat(model: onnx.ModelProto) -> bool:
    """Whether it has no subgraph, and only initializers of types that tinygrad knows lie outside the file."""
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    nested = any(attribute.HasField("g") or attribute.graphs or attribute.t.external_data for attribute in attributes)
    sized = all(tensor.data_type in TINYGRADS_TYPES for tensor in model.graph.initializer)
    return sized and not nested


def _take_weights(graph: GraphProto, kept: set[str], folder: Path) -> list[Tensor]:
    """Removes the weights and returns them. Scalars become part of kernels, so they stay, and are stored inline."""
    tensors = {tensor.name: ir.serde.deserialize_tensor(tensor, folder) for tensor in graph.initializer}
    used = dict.fromkeys([*(name for node in graph.node for name in node.input), *(out.name for out in graph.output)])
    weights, constants = [], []
    for name in filter(tensors.__contains__, used):
        if shape_of(tensor := tensors[name]) and tensor.size and name not in kept:
            weights.append(tensor)
        else:
            constants.append(ir.serde.serialize_tensor(ir.Tensor(array_of(tensor), name=name)))
    graph.CopyFrom(GraphProto(node=graph.node, input=graph.input, output=graph.output, initializer=constants))
    return weights


def _located(tensor: Tensor, small: BinaryIO) -> Weight:
    """Says where a weight's bytes are. Those that lie in no file yet are written to `small`."""
    described = shape_of(tensor), tensor.dtype.numpy().name, str(tensor.name)
    if isinstance(tensor, ir.ExternalTensor):
        return Weight(*described, str(tensor.location), tensor.offset or 0, tensor.nbytes)
    return Weight(*described, None, small.tell(), small.write(tensor.tobytes()))


def _digest(model: onnx.ModelProto, weights: tuple[Weight, ...], ends: tuple[SectionEnd, ...]) -> str:
    """Values are hashed by number, because an exporter names them anew each time."""
    graph, numbers = model.graph, {"": 0}

    def numbered(*names: str) -> list[int]:
        return [numbers.setdefault(name, len(numbers)) for name in names]

    parts = [
        [(opset.domain, opset.version) for opset in model.opset_import],
        [(numbered(value.name), value.name, value.type.SerializeToString()) for value in (*graph.input, *graph.output)],
        [(numbered(weight.name), weight.shape, weight.dtype) for weight in weights],
        [(numbered(tensor.name), list(tensor.dims), tensor.data_type, tensor.raw_data) for tensor in graph.initializer],
        [(node.domain, node.op_type, numbered(*node.input), numbered(*node.output)) for node in graph.node],
        [sorted(attribute.SerializeToString() for attribute in node.attribute) for node in graph.node],
        *((numbered(end.after), sorted(numbered(*end.stored))) for end in ends),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
