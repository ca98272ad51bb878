"""Runs a rule over a graph. A pass is a function of a model, and most are one call of `rewrite`:

    def double(write: Writer, node: ir.Node) -> Results:
        return write("Add", node.inputs[0], node.inputs[0]) if node.op_type == "Double" else None

    rewrite(model, double)

A rule sees each node in running order. It may change the node, or write others and return the values that replace its
outputs. Those take over the outputs' names, by which a diagnosis compares them with the source file's.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import helper

from stages.onnx_io.onnx_graph import TINYGRAD_DOMAIN
from stages.prepare.editing import Array, Tensor, prune
from stages.prepare.nodes import Input, attributes_of, detach, operator_of, set_attribute
from stages.prepare.values import Unknown, Values

Operand = Input | Tensor | Sequence[int] | Array | np.generic  # a value or a constant; a list becomes int64
Results = Input | Sequence[Input]  # None keeps the node
Rule = Callable[["Writer", ir.Node], Results]


class Refused(Exception):
    """Says what is wrong with a node and what to do, in words that follow the node's description."""


def rewrite(model: ir.Model, rule: Rule) -> None:
    Writer(model, rule).run()


class Writer(Values):
    """Takes the nodes out of the graph, and `run` puts back what the rule makes of them.

    If `recursive`, each new node goes through the rule too, so that one operator may be restated in another's terms.
    """

    def __init__(self, model: ir.Model, rule: Rule, recursive: bool = False) -> None:
        super().__init__(model.opset_imports)
        self._model, self._rule, self._recursive = model, rule, recursive
        self.opset = model.opset_imports[""]
        if "names" not in model.meta:
            taken = set(ir.convenience.create_value_mapping(model.graph))
            model.meta["names"] = (name for number in itertools.count() if (name := f"kiln_{number}") not in taken)
        self._nodes = list(model.graph)
        model.graph.remove(self._nodes)

    def run(self) -> None:
        for node in self._nodes:
            self.visit(node)
        prune(self._model)

    def visit(self, node: ir.Node) -> Sequence[ir.Value]:
        """Adds the node, or what the rule puts in its place, and returns the results."""
        results = None
        with suppress(Unknown):
            results = self._rule(self, node)
        if results is None:
            return self._append(node)
        detach(node)
        pairs = zip(node.outputs, results if isinstance(results, Sequence) else [results], strict=True)
        return [self.replace(old, new) for old, new in pairs]

    def _append(self, node: ir.Node) -> Sequence[ir.Value]:
        self._model.graph.append(node)
        self._note(node)
        return node.outputs

    def replace(self, old: ir.Value, new: Input) -> ir.Value:
        if not new or new.uses() or new.is_graph_input() or new.is_graph_output():  # its own name is still needed
            new = self("Identity", new)
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        return new

    def name(self) -> str:
        return str(next(self._model.meta["names"]))

    def operand(self, operand: Operand) -> Input:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, Sequence | np.ndarray | np.generic):
            operand = ir.Tensor(np.asarray(operand, np.int64 if isinstance(operand, Sequence) else None))
        self._model.graph.register_initializer(value := ir.Value(name=self.name(), const_value=operand))
        return value

    def several(self, count: int, operator: str, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
        """Adds a node with `count` results. An operator of another domain is written as `com.microsoft.Gelu`."""
        domain, _, operator = (f"{TINYGRAD_DOMAIN}." * (operator == "Contiguous") + operator).rpartition(".")
        outputs = [ir.Value(name=self.name()) for _ in range(count)]
        node = ir.Node(domain, operator, map(self.operand, inputs), outputs=outputs, version=self.opset, name="")
        for name, value in attributes.items():
            if value is not None:
                set_attribute(node, name, value)
        return self.visit(node) if self._recursive else self._append(node)

    def __call__(self, operator: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Adds a node, and returns its result. An attribute that is None is left out."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def copy(self, node: ir.Node, *inputs: Operand) -> Sequence[ir.Value]:
        """Adds a node like this one that reads `inputs`."""
        return self.several(len(node.outputs), operator_of(node), *inputs, **attributes_of(node))

    def like(self, value: Input, number: Any) -> Input:
        """A constant of that value's type."""
        with np.errstate(over="ignore"):
            return self.operand(np.asarray(number).astype(self.dtype(value)))

    def cast(self, value: Input, dtype: Any) -> Input:
        if self.dtype(value) == dtype:
            return value
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, value: Input, shape: Sequence[int]) -> ir.Value:
        return self("Reshape", value, shape)

    def cut(self, value: Input, axis: int, start: int, stop: int) -> ir.Value:
        return self("Slice", value, [start], [stop], [axis])

    def reverse(self, value: Input, axis: int) -> ir.Value:
        return self("Slice", value, [-1], [-1 - self.shape(value)[axis]], [axis], [-1])

    def polynomial(self, value: Input, coefficients: Sequence[float] | Array) -> Input:
        """The coefficients begin with the constant term."""
        result = self.like(value, coefficients[-1])
        for each in coefficients[-2::-1]:
            result = self("Add", self("Mul", result, value), self.like(value, each))
        return result

    def reduce(self, operator: str, value: Input, axes: Sequence[int], keepdims: int = 1) -> ir.Value:
        """No axes means all of them."""
        if axes and (self.opset >= 18 or operator == "ReduceSum"):
            return self(operator, value, axes, keepdims=keepdims)
        return self(operator, value, axes=list(axes) or None, keepdims=keepdims)

    def summed_product(self, left: Input, right: Input) -> ir.Value:
        """Does what MatMul does with matrices, but tinygrad puts neither operand into a texture of float16."""
        terms = self("Mul", self("Unsqueeze", left, [-1]), self("Unsqueeze", right, [-3]))
        return self.reduce("ReduceSum", terms, [-2], keepdims=0)

    def take(self, value: Input, indices: Operand, axis: int) -> Input:
        """Does what Gather does. Some tinygrads read a Gather's indices as they compile, but none a GatherND's."""
        indices = self.cast(self.operand(indices), np.int64)
        rank, depth = self.rank(value), self.rank(indices)
        others = [each for each in range(rank) if each != axis]
        taken = self("GatherND", self.transpose(value, [axis, *others]), self("Unsqueeze", indices, [depth]))
        return self.transpose(
            taken, [*range(depth, depth + axis), *range(depth), *range(depth + axis, depth + rank - 1)]
        )

    def transpose(self, value: Input, order: Sequence[int]) -> Input:
        return value if list(order) == sorted(order) else self("Transpose", value, perm=list(order))
