"""An ONNX graph held for rewriting. Weights stay on disk, and are read and changed one at a time when it is saved."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from stages.onnx_io import onnx_graph
from stages.onnx_io.onnx_graph import TINYGRAD_DOMAIN
from stages.onnx_io.onnx_wire import MODEL_NAME

Array = NDArray[Any]
Shape = tuple[int, ...]

WEIGHTS_FILE = "weights.bin"

_INLINE_BYTES = 1024
_ALIGNMENT = 64
_NUMPY_TYPES = set(range(TensorProto.FLOAT, TensorProto.UINT64 + 1)) - {TensorProto.STRING}


@dataclass(frozen=True)
class Constant:
    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "Constant":
        return cls(array.shape, array.dtype, lambda: array)

    @classmethod
    def read_from(cls, tensor: TensorProto, folder: Path) -> "Constant":
        if tensor.data_location != TensorProto.EXTERNAL:
            return cls.of(numpy_helper.to_array(tensor))
        where = {entry.key: entry.value for entry in tensor.external_data}
        shape, dtype = tuple(tensor.dims), np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
        path, offset = folder / where["location"], int(where.get("offset") or 0)
        return cls(shape, dtype, lambda: np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, shape: Sequence[int]) -> "Constant":
        return Constant(tuple(shape), self.dtype, lambda: self.read().reshape(shape))

    def transpose(self, order: Sequence[int]) -> "Constant":
        return Constant(tuple(self.shape[axis] for axis in order), self.dtype, lambda: self.read().transpose(order))

    def astype(self, dtype: Any) -> "Constant":
        return Constant(self.shape, np.dtype(dtype), lambda: self.read().astype(dtype))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    kept = [entry for entry in node.attribute if entry.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def _is_plain(model: onnx.ModelProto) -> bool:
    attributes = [entry for node in model.graph.node for entry in node.attribute]
    tensors = [*model.graph.initializer, *(entry.t for entry in attributes if entry.HasField("t"))]
    return (
        not model.functions
        and not model.graph.sparse_initializer
        and not any(entry.HasField("g") or entry.graphs for entry in attributes)
        and all(tensor.data_type in _NUMPY_TYPES for tensor in tensors)
    )


def _inferred_shapes(model: onnx.ModelProto) -> dict[str, tuple[int | None, ...]]:
    twin = onnx.ModelProto()
    twin.CopyFrom(model)
    onnx_graph.rename_contiguous(twin, "Identity")
    try:
        graph = onnx.shape_inference.infer_shapes(twin, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        graph = twin.graph
    return {
        value.name: tuple(dimension.dim_value or None for dimension in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
    }


class Graph:
    """`nodes` stay in running order. A rewrite that keeps a value's name keeps its shape."""

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self.model = model
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)
        self.shapes = _inferred_shapes(model)
        self.constants = {tensor.name: Constant.read_from(tensor, folder) for tensor in model.graph.initializer}
        self.outputs = [value.name for value in model.graph.output]
        self.nodes: list[NodeProto] = []
        for node in model.graph.node:
            if node.op_type == "Constant" and (tensor := attribute(node, "value")) is not None:
                self.constants[node.output[0]] = Constant.read_from(tensor, folder)
            else:
                self.nodes.append(node)
        self._names = {*self.constants, *self.shapes, *(name for node in self.nodes for name in node.output)}

    @classmethod
    def load(cls, folder: Path, model: onnx.ModelProto | None = None) -> "Graph | None":
        """None for a model with subgraphs, or types that NumPy lacks. `model` stands in for the folder's."""
        model = model or onnx_graph.read(folder)
        return cls(model, folder) if _is_plain(model) else None

    def fresh_name(self) -> str:
        name = f"prepared_{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def add_constant(self, constant: Constant) -> str:
        self.constants[name := self.fresh_name()] = constant
        return name

    def integers(self, values: Sequence[int]) -> str:
        return self.add_constant(Constant.of(np.array(values, np.int64)))

    def append(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Adds a node after all others, and gives the name of its result."""
        output = output or self.fresh_name()
        domain = TINYGRAD_DOMAIN if op == "Contiguous" else None
        self.nodes.append(helper.make_node(op, inputs, [output], domain=domain, **attributes))
        return output

    def take_nodes(self) -> list[NodeProto]:
        """Empties the graph, for a rewrite to fill it again in order."""
        nodes, self.nodes = self.nodes, []
        return nodes

    def readers(self) -> defaultdict[str, list[NodeProto]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                readers[name].append(node)
        return readers

    def only_readers(self) -> dict[str, NodeProto]:
        """The values that one node reads, once, and that are no output."""
        return {
            name: nodes[0] for name, nodes in self.readers().items() if len(nodes) == 1 and name not in self.outputs
        }

    def save(self, folder: Path) -> None:
        """Writes what the outputs need, with the weights in a file of their own."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        source = self.model.graph
        inputs = [value for value in source.input if value.name not in self.constants]
        folder.mkdir(parents=True, exist_ok=True)
        graph = helper.make_graph(nodes[::-1], source.name, inputs, source.output)
        with (folder / WEIGHTS_FILE).open("wb") as weights:
            for name, constant in self.constants.items():
                if name not in needed:
                    continue
                array = constant.read()
                if array.nbytes <= _INLINE_BYTES:
                    graph.initializer.append(numpy_helper.from_array(array, name))
                    continue
                weights.write(bytes(-weights.tell() % _ALIGNMENT))
                code = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = graph.initializer.add(name=name, dims=array.shape, data_type=code)
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in {"location": WEIGHTS_FILE, "offset": weights.tell(), "length": array.nbytes}.items():
                    tensor.external_data.add(key=key, value=str(value))
                weights.write(np.ascontiguousarray(array).data)
        opsets = [entry for entry in self.model.opset_import if entry.domain != TINYGRAD_DOMAIN]
        model = onnx.ModelProto(
            ir_version=max(self.model.ir_version, 4),  # before 4, every initializer had to be an input too
            graph=graph,
            opset_import=[*opsets, helper.make_opsetid(TINYGRAD_DOMAIN, 1)],
            metadata_props=self.model.metadata_props,
        )
        (folder / MODEL_NAME).write_bytes(model.SerializeToString(deterministic=True))
