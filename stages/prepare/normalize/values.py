"""What can be known of a graph's values without running it: types, shapes, and the small tensors that shape it.

Nothing is worked out until a rule asks, so a graph that needs no rule pays nothing.
"""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper

from stages.onnx_io import onnx_graph
from stages.prepare.editing import Array, Constant, Shape, attribute

_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
_MOST_SETTINGS = 16  # a tensor of any other type with more values is a weight
_MOST_SIDES = 64  # values in a tensor that inference may need to read
_LARGEST_COMPUTED = 1 << 24  # elements
_RANDOM = ("Random", "Bernoulli", "Multinomial")  # how their names begin
_READ_A_SHAPE = ("Shape", "Size")
# onnxruntime's own operators, which onnx cannot infer. Their first result is like their first input.
_LIKE_THEIR_INPUT = ("BiasGelu", "Contiguous", "FastGelu", "Gelu", "SkipLayerNormalization")


class Unknown(Exception):
    """It cannot be told ahead. The rule that asked leaves its node as it is, for validation to judge."""


class Values:
    def __init__(self, folder: Path, opsets: Mapping[str, int]) -> None:
        self._folder, self._opsets = folder, opsets
        self.constants: dict[str, TensorProto] = {}
        self._fixed = {""}  # the values that depend on no weight, and on an input only through its shape
        self._types: dict[str, TypeProto] = {}
        self._writers: dict[str, NodeProto] = {}
        self._uninferred: deque[NodeProto] = deque()
        self._computed: dict[str, Array] = {}

    def add_input(self, value: onnx.ValueInfoProto) -> None:
        self._types[value.name] = value.type

    def add_constant(self, name: str, tensor: TensorProto) -> None:
        self.constants[name] = tensor
        if tensor.data_type in _INDEX_TYPES or math.prod(tensor.dims) <= _MOST_SETTINGS:
            self._fixed.add(name)

    def is_constant(self, name: str) -> bool:
        return name in self.constants or name in self._fixed

    def add_node(self, node: NodeProto) -> None:
        if node.op_type == "Constant":
            self.add_constant(node.output[0], node.attribute[0].t)
            return
        self._uninferred.append(node)
        self._writers.update(dict.fromkeys(node.output, node))
        if node.op_type in _READ_A_SHAPE or self._is_fixed(node):
            self._fixed.update(node.output)

    def schema(self, node: NodeProto) -> onnx.defs.OpSchema | None:
        with suppress(onnx.defs.SchemaError):
            return onnx.defs.get_schema(node.op_type, self._opsets.get(node.domain, 1), node.domain)
        return None

    def type(self, name: str) -> TypeProto:
        if name in self.constants:
            return helper.make_tensor_type_proto(self.constants[name].data_type, self.constants[name].dims)
        while name not in self._types and self._uninferred:
            self._infer(self._uninferred.popleft())
        return self._types.get(name, TypeProto())

    def dtype(self, name: str) -> np.dtype[Any]:
        if not (code := self.type(name).tensor_type.elem_type):
            raise Unknown
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))

    def rank(self, name: str) -> int:
        if not (tensor := self.type(name).tensor_type).HasField("shape"):
            raise Unknown
        return len(tensor.shape.dim)

    def shape(self, name: str) -> Shape:
        if not _is_static(found := self.type(name)):
            raise Unknown
        return tuple(dim.dim_value for dim in found.tensor_type.shape.dim)

    def value(self, name: str) -> Array:
        if name not in self._fixed:
            raise Unknown
        waiting = [name]
        while waiting:
            node = self._writers.get(waiting[-1])
            if waiting[-1] in self._computed:
                waiting.pop()
            elif waiting[-1] in self.constants or node is None:
                self._computed[waiting[-1]] = Constant.read_from(self.constants[waiting[-1]], self._folder).read()
            elif node.op_type == "Size":
                self._computed[node.output[0]] = np.array(math.prod(self.shape(node.input[0])), np.int64)
            elif node.op_type == "Shape":
                sides = self.shape(node.input[0])[attribute(node, "start") : attribute(node, "end")]
                self._computed[node.output[0]] = np.array(sides, np.int64)
            elif missing := [each for each in node.input if each and each not in self._computed]:
                waiting += missing
            else:
                self._compute(node)
        return self._computed[name]

    def _compute(self, node: NodeProto) -> None:
        with suppress(Unknown):
            if math.prod(self.shape(node.output[0])) > _LARGEST_COMPUTED:
                self._fixed.discard(node.output[0])
        if node.output[0] not in self._fixed:
            raise Unknown
        self._computed.update(zip(node.output, self.results(node), strict=True))

    def results(self, node: NodeProto) -> list[Array]:
        if not self._is_fixed(node):
            raise Unknown
        from onnx.reference import ReferenceEvaluator  # which takes a tenth of a second, and most graphs never need

        feed = {name: self.value(name) for name in node.input if name}
        inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feed, node.output))
        try:
            with np.errstate(all="ignore"):
                graph = helper.make_graph([node], "node", inputs, outputs)
                results = ReferenceEvaluator(graph, opsets=dict(self._opsets)).run(None, feed)
        except Exception:  # its errors share no base class
            raise Unknown from None
        if not all(isinstance(each, np.ndarray | np.generic) and each.dtype.kind in "biuf" for each in results):
            raise Unknown
        return list(map(np.asarray, results))

    def _is_fixed(self, node: NodeProto) -> bool:
        return self._fixed.issuperset(onnx_graph.reads(node)) and not node.op_type.startswith(_RANDOM)

    def _infer(self, node: NodeProto) -> None:
        types = {name: self.type(name) for name in node.input if name}
        self._types.update(dict.fromkeys(node.output, TypeProto()))
        if not (schema := self.schema(node)):
            if node.op_type in _LIKE_THEIR_INPUT:  # as is the sum that SkipLayerNormalization gives last
                self._types.update(dict.fromkeys(node.output[::3], types[node.input[0]]))
            return
        opsets = [helper.make_opsetid(*each) for each in self._opsets.items()]
        for known in (self.constants, self._fixed):  # the second only where a shape is itself computed
            data = {}
            for name in (name for name in types if name in known):
                with suppress(Unknown):
                    if math.prod(self.shape(name)) <= _MOST_SIDES:
                        data[name] = numpy_helper.from_array(self.value(name))
            with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
                self._types |= onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
            if _is_static(self._types[node.output[0]]):
                return


def _is_static(found: TypeProto) -> bool:
    tensor = found.tensor_type
    return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
