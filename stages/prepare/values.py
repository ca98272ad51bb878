"""What can be known of a graph's values without running it: types, shapes, and the small tensors that shape it.

Nothing is worked out until a rule asks, so a graph that needs no rule pays nothing.
"""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TypeProto, helper, numpy_helper

from stages.prepare.editing import Array, Shape, array_of, shape_of
from stages.prepare.nodes import Input, attribute, constant, subgraphs

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_MOST_SETTINGS = 16  # a tensor of any other type with more values is a weight
_MOST_SIDES = 64  # values in a tensor that inference may need to read
_LARGEST_COMPUTED = 1 << 24  # elements
_RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial")
_READ_A_SHAPE = ("Shape", "Size")
# onnx cannot infer onnxruntime's own operators. The first result of these has the type and shape of their first input.
_LIKE_THEIR_INPUT = ("BiasGelu", "Contiguous", "FastGelu", "Gelu", "SkipLayerNormalization")


class Unknown(Exception):
    """The answer cannot be known ahead. The rule that asked leaves its node as it is, for validation to judge."""


class Values:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._fixed: set[Input] = {None}  # the results that depend on no weight, and on an input only by its shape
        self._types: dict[Input, TypeProto] = {}
        self._uninferred: deque[ir.Node] = deque()
        self._computed: dict[Input, Array] = {}

    def _note(self, node: ir.Node) -> None:
        """Must be called for each node of the graph, in running order."""
        self._uninferred.append(node)
        if node.op_type in _READ_A_SHAPE or self._has_fixed_results(node):
            self._fixed.update(node.outputs)

    def _is_fixed(self, value: Input) -> bool:
        if tensor := constant(value):
            return tensor.dtype in _INDEX_TYPES or tensor.size <= _MOST_SETTINGS
        return value in self._fixed

    def _has_fixed_results(self, node: ir.Node) -> bool:
        is_random = node.op_type.startswith(_RANDOM_PREFIXES)
        return all(map(self._is_fixed, node.inputs)) and not is_random and not subgraphs(node)

    def is_constant(self, value: Input) -> bool:
        return bool(constant(value)) or value in self._fixed

    def schema(self, node: ir.Node) -> onnx.defs.OpSchema | None:
        with suppress(onnx.defs.SchemaError):
            return onnx.defs.get_schema(node.op_type, self._opsets.get(node.domain, 1), node.domain)
        return None

    def type(self, value: Input) -> TypeProto:
        if tensor := constant(value):
            return helper.make_tensor_type_proto(tensor.dtype, shape_of(tensor))
        if value and value.is_graph_input():
            return ir.serde.serialize_value(value).type
        while value not in self._types and self._uninferred:
            self._infer(self._uninferred.popleft())
        return self._types.get(value, TypeProto())

    def dtype(self, value: Input) -> np.dtype[Any]:
        if not (code := self.type(value).tensor_type.elem_type):
            raise Unknown
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))

    def rank(self, value: Input) -> int:
        if not (tensor := self.type(value).tensor_type).HasField("shape"):
            raise Unknown
        return len(tensor.shape.dim)

    def shape(self, value: Input) -> Shape:
        if not _is_static(found := self.type(value)):
            raise Unknown
        return tuple(dim.dim_value for dim in found.tensor_type.shape.dim)

    def result_shape(self, node: ir.Node) -> Shape:
        """The shape of the first result of a node that a rule is still deciding on."""
        self._infer(node)
        return self.shape(node.outputs[0])

    def shaped(self, value: ir.Value) -> ir.Value:
        """Notes a new value's shape in the graph, where the passes that choose layouts look for it."""
        value.shape = ir.Shape(self.shape(value))
        return value

    def value(self, value: Input) -> Array:
        if not self._is_fixed(value):
            raise Unknown
        waiting = [value]
        while waiting:
            if (last := waiting[-1]) in self._computed:
                waiting.pop()
            elif tensor := constant(last):
                self._computed[last] = array_of(tensor)
            elif not last or not (node := last.producer()):
                raise LookupError("an input is missing")
            elif node.op_type == "Size":
                self._computed[last] = np.array(math.prod(self.shape(node.inputs[0])), np.int64)
            elif node.op_type == "Shape":
                sides = self.shape(node.inputs[0])[attribute(node, "start") : attribute(node, "end")]
                self._computed[last] = np.array(sides, np.int64)
            elif missing := [each for each in node.inputs if each and each not in self._computed]:
                waiting += missing
            else:
                self._compute(node)
        return self._computed[value]

    def _compute(self, node: ir.Node) -> None:
        with suppress(Unknown):
            if math.prod(self.shape(node.outputs[0])) > _LARGEST_COMPUTED:
                self._fixed.discard(node.outputs[0])
        if node.outputs[0] not in self._fixed:
            raise Unknown
        self._computed.update(zip(node.outputs, self.results(node), strict=True))

    def results(self, node: ir.Node) -> list[Array]:
        if not self._has_fixed_results(node):
            raise Unknown
        from onnx.reference import ReferenceEvaluator  # it takes a tenth of a second, and most graphs never need it

        feed, proto = {str(each.name): self.value(each) for each in node.inputs if each}, ir.serde.serialize_node(node)
        inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feed, proto.output))
        graph = helper.make_graph([proto], "node", inputs, outputs)  # a bare node would be run in the newest opset
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, opsets=dict(self._opsets)).run(None, feed)
        except Exception:  # its errors share no base class
            raise Unknown from None
        if not all(isinstance(each, np.ndarray | np.generic) and each.dtype.kind in "biuf" for each in results):
            raise Unknown
        return list(map(np.asarray, results))

    def _infer(self, node: ir.Node) -> None:
        inputs = {str(each.name): each for each in node.inputs if each}
        types = {name: self.type(each) for name, each in inputs.items()}
        self._types.update(dict.fromkeys(node.outputs, TypeProto()))
        if not (schema := self.schema(node)):
            if node.op_type in _LIKE_THEIR_INPUT:  # so has the sum that SkipLayerNormalization gives fourth
                self._types.update(dict.fromkeys(node.outputs[::3], self.type(node.inputs[0])))
            return
        opsets, proto = [helper.make_opsetid(*each) for each in self._opsets.items()], ir.serde.serialize_node(node)
        for is_known in (constant, self._is_fixed):  # the second is needed only where a shape is itself computed
            data = {}
            for name, each in inputs.items():
                with suppress(Unknown):
                    if is_known(each) and math.prod(self.shape(each)) <= _MOST_SIDES:
                        data[name] = numpy_helper.from_array(self.value(each))
            with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
                found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
                self._types.update((each, found[each.name]) for each in node.outputs if each.name in found)
            if _is_static(self._types[node.outputs[0]]):
                return


def _is_static(found: TypeProto) -> bool:
    tensor = found.tensor_type
    return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
