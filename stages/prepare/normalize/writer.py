"""What a rule writes new nodes with."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from stages.onnx_io import onnx_graph
from stages.prepare.normalize.values import Values

Operand = str | Sequence[int] | np.ndarray[Any, Any] | np.generic  # a value's name, or a constant; a list is int64
Results = str | Sequence[str] | None  # what takes the place of a node's outputs; None keeps the node


class Refused(Exception):
    """What is wrong with a node and what to do, worded to follow its description."""


class Visit(Protocol):
    def __call__(self, node: NodeProto, from_file: bool = False) -> None:
        """A node from the file has the file's opset, and any other the graph's new one."""


class Writer(Values):
    """Each new node goes through the rules too, by way of `visit`, so a rule may write in another's terms."""

    def __init__(self, graph: GraphProto, folder: Path, opsets: Mapping[str, int], visit: Visit) -> None:
        super().__init__(folder, opsets)
        self.graph, self.opset, self.visit = graph, opsets[""], visit
        self.sequences: dict[str, list[str]] = {}  # the tensors in each, since tinygrad has no such values
        self.packed: dict[str, int] = {}  # the type of each tensor of under 8 bits, which is held as int8 or uint8
        taken = {name for node in onnx_graph.nodes(graph) for name in (*node.input, *node.output)}
        taken.update(each.name for each in (*graph.input, *graph.initializer))
        self._names = (name for number in itertools.count() if (name := f"normal_{number}") not in taken)

    def name(self) -> str:
        return next(self._names)

    def operand(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, None if isinstance(operand, np.ndarray | np.generic) else np.int64)
        tensor = self.initializer(numpy_helper.from_array(array))
        self.add_constant(tensor.name, tensor)
        return tensor.name

    def initializer(self, tensor: TensorProto) -> TensorProto:
        """A copy in the graph, under a new name."""
        added: TensorProto = self.graph.initializer.add()
        added.CopyFrom(tensor)
        added.name = self.name()
        return added

    def several(self, count: int, operator: str, *inputs: Operand, **attributes: Any) -> list[str]:
        outputs = [self.name() for _ in range(count)]
        domain = onnx_graph.TINYGRAD_DOMAIN if operator == "Contiguous" else None
        self.visit(helper.make_node(operator, list(map(self.operand, inputs)), outputs, domain=domain, **attributes))
        return outputs

    def __call__(self, operator: str, *inputs: Operand, **attributes: Any) -> str:
        """Adds a node, and gives the name of its result. An attribute that is None is left out."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def like(self, name: str, number: Any) -> str:
        """A constant of that value's type."""
        with np.errstate(over="ignore"):
            return self.operand(np.asarray(number).astype(self.dtype(name)))

    def cast(self, value: str, dtype: Any) -> str:
        if self.dtype(value) == dtype:
            return value
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self("Reshape", value, shape)

    def cut(self, value: str, axis: int, start: int, stop: int) -> str:
        return self("Slice", value, [start], [stop], [axis])

    def reduce(self, operator: str, value: str, axes: Sequence[int], keepdims: int = 1) -> str:
        """No axes means all of them."""
        if axes and (self.opset >= 18 or operator == "ReduceSum"):
            return self(operator, value, axes, keepdims=keepdims)
        return self(operator, value, axes=list(axes) or None, keepdims=keepdims)

    def take(self, value: str, indices: Operand, axis: int) -> str:
        """As Gather. Some tinygrads read a Gather's indices while they compile, and none reads a GatherND's."""
        indices = self.cast(self.operand(indices), np.int64)
        rank, depth = self.rank(value), self.rank(indices)
        others = [each for each in range(rank) if each != axis]
        taken = self("GatherND", self.transpose(value, [axis, *others]), self("Unsqueeze", indices, [depth]))
        return self.transpose(
            taken, [*range(depth, depth + axis), *range(depth), *range(depth + axis, depth + rank - 1)]
        )

    def transpose(self, value: str, order: Sequence[int]) -> str:
        return value if list(order) == sorted(order) else self("Transpose", value, perm=list(order))


def inputs_of(node: NodeProto, count: int) -> list[str]:
    """With an empty name for each that is left out."""
    return [*node.input, *[""] * count][:count]


def drop_attributes(node: NodeProto, *names: str) -> None:
    for place in reversed(range(len(node.attribute))):
        if node.attribute[place].name in names:
            del node.attribute[place]


def attributes_of(node: NodeProto, *without: str) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute if each.name not in without}
