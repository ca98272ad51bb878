"""Reads a model into onnx-ir and writes it out again. Weights stay on disk, and are read one at a time."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from modelkiln_runtime.errors import KilnError, first_line
from stages.onnx_io import onnx_graph
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.prepare.nodes import detach, subgraphs

Array = NDArray[Any]
Shape = tuple[int, ...]
Tensor = ir.TensorProtocol

_WEIGHTS_FILE = "weights.bin"
_INLINE_BYTES = 1024
_ALIGNMENT = 64


def load(proto: onnx.ModelProto, folder: Path) -> ir.Model:
    """`folder` holds the files that the model refers to."""
    model = ir.serde.deserialize_model(proto)
    graph = model.graph
    for body in (graph, *(function.graph for function in model.functions.values())):
        ir.external_data.set_base_dir(body, folder)
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]  # old files list weights there
    graph.opset_imports[""], graph.opset_imports[onnx_graph.TINYGRAD_DOMAIN] = onnx_graph.opset(proto), 1
    graph.opset_imports.pop("ai.onnx", None)
    return model


def read(folder: Path) -> ir.Model:
    """Reads a user's file, inlines its functions, and puts its nodes in running order."""
    proto = onnx_graph.read(folder)
    if proto.graph.sparse_initializer:
        name = proto.graph.sparse_initializer[0].values.name
        raise KilnError(f"tinygrad lacks sparse weights, such as {name}: export the model with dense ones")
    try:
        model = load(proto, folder)
        _inline_functions(model)
        model.graph.sort()
    except (RuntimeError, ValueError) as error:
        while isinstance(error.__cause__, RuntimeError | ValueError):  # onnx-ir wraps an error at every level
            error = error.__cause__
        raise KilnError(f"the graph cannot be read ({first_line(error)}): export the model again") from None
    if model.opset_imports[""] < onnx_graph.OLDEST_OPSET:
        return load(onnx_graph.converted(serialize(model), onnx_graph.OLDEST_OPSET), folder)
    return model


def _inline_functions(model: ir.Model) -> None:
    for function in model.functions.values():  # ONNX lets their opsets differ from the model's where no operator does
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    InlinePass()(model)
    model.functions.clear()
    for node in model.graph:  # the inliner invents names, which would mean nothing in a message
        node.name = re.sub(r"^node(_\d+)?$", "", node.name or "")


def prune(model: ir.Model) -> None:
    """Removes the nodes and weights that no output needs."""
    # If it knows the opset, the pass drops unused outputs too, and takes a BatchNormalization out of training mode.
    opset, with_subgraphs = model.opset_imports.pop(""), list(filter(subgraphs, model.graph))
    RemoveUnusedNodesPass()(model)
    model.opset_imports[""] = opset
    if removed := [node for node in with_subgraphs if node.graph is None]:
        detach(*removed)
        prune(model)


def serialize(model: ir.Model, inner_types: bool = False) -> onnx.ModelProto:
    """The types of inner values are left out unless they are asked for, since a pass may have outdated them."""
    graph = model.graph
    for value in itertools.chain(graph.initializers.values(), *(node.outputs for node in graph if not inner_types)):
        if not value.is_graph_output():
            value.type = value.shape = None
    RemoveUnusedOpsetsPass()(model)
    return ir.serde.serialize_model(model)


def save(model: ir.Model, folder: Path) -> onnx.ModelProto:
    """Writes the model, with its large weights in a file of their own."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _WEIGHTS_FILE).open("wb") as file:
        for name, value in model.graph.initializers.items():
            if (tensor := value.const_value) and (
                tensor.nbytes > _INLINE_BYTES or isinstance(tensor, ir.ExternalTensor)
            ):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                place = file.tell(), file.write(np.ascontiguousarray(array_of(tensor)).data)
                value.const_value = ir.ExternalTensor(
                    _WEIGHTS_FILE, *place, tensor.dtype, shape=ir.Shape(shape_of(tensor)), name=name, base_dir=folder
                )
    (folder / MODEL_NAME).write_bytes((proto := serialize(model)).SerializeToString(deterministic=True))
    return proto


def shape_of(tensor: Tensor) -> Shape:
    return tuple(tensor.shape.numpy())


def array_of(tensor: Tensor) -> Array:
    """onnx-ir would map an external file and keep it, so that memory would grow with every weight that is read."""
    if isinstance(tensor, ir.ExternalTensor):
        values = np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
        if values.size != tensor.size:
            raise KilnError(f"the ONNX file ends within the weight {tensor.name}: fetch or export it again")
        return values.reshape(shape_of(tensor))
    return tensor.numpy()


def lazy(shape: Sequence[int], dtype: ir.DataType, compute: Callable[[], Array]) -> Tensor:
    """A weight that is computed only when it is saved."""
    return ir.LazyTensor(lambda: ir.Tensor(np.asarray(compute())), dtype, ir.Shape(shape))


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return lazy(shape, tensor.dtype, lambda: array_of(tensor).reshape(shape))


def transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return lazy([shape_of(tensor)[axis] for axis in order], tensor.dtype, lambda: array_of(tensor).transpose(order))


def converted(tensor: Tensor, dtype: ir.DataType) -> Tensor:
    return lazy(shape_of(tensor), dtype, np.errstate(over="ignore")(lambda: array_of(tensor).astype(dtype.numpy())))
