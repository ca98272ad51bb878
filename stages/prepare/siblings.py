"""Joins dense layers that read the same input, such as a model's heads, so that one kernel runs in place of many."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from stages.prepare.editing import Tensor, array_of, lazy, shape_of, transposed
from stages.prepare.nodes import attribute, constants, known_shape, only_reader
from stages.prepare.operators import ACTIVATIONS
from stages.prepare.writer import Results, Writer, rewrite

_LARGEST_JOINED = 1 << 22  # elements of one layer; a larger one takes far longer than its launch


class _Dense(NamedTuple):
    node: ir.Node
    last: ir.Node  # its activation, or else the node itself
    rows: Tensor  # its weights, with a row for each output
    bias: Tensor


def join_siblings(model: ir.Model) -> None:
    """Layers join when they end in the same activation, or in none."""
    groups = defaultdict(list)
    for layer in filter(None, map(_dense, model.graph)):
        settings = () if layer.last is layer.node else map(str, layer.last.attributes.items())
        groups[layer.node.inputs[0], layer.last.op_type, *settings].append(layer)
    by_first = {group[0].node: group for group in groups.values() if len(group) > 1}
    slices: dict[ir.Node, ir.Value] = {}

    def rule(write: Writer, node: ir.Node) -> Results:
        if node in by_first:
            slices.update(_join(write, by_first[node]))
        return slices.get(node)

    rewrite(model, rule)


def _dense(node: ir.Node) -> _Dense | None:
    if node.op_type != "Gemm" or len(parameters := constants(node.inputs[1:])) != 2:
        return None
    if attribute(node, "transA") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return None
    (weights, bias), reader = parameters, only_reader(node.outputs[0])
    rows = weights if attribute(node, "transB") else transposed(weights, (1, 0))
    if shape_of(bias) != shape_of(rows)[:1] or rows.size > _LARGEST_JOINED:
        return None
    return _Dense(node, reader if reader and reader.op_type in ACTIVATIONS else node, rows, bias)


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    shape = (sum(shape_of(part)[0] for part in parts), *shape_of(parts[0])[1:])
    return lazy(shape, parts[0].dtype, lambda: np.concatenate(list(map(array_of, parts))))


def _join(write: Writer, group: list[_Dense]) -> dict[ir.Node, ir.Value]:
    """Returns, for each layer's last node, its slice of the joined result."""
    first, rows, start = group[0], _stacked([layer.rows for layer in group]), 0
    joined = write("Gemm", first.node.inputs[0], rows, _stacked([layer.bias for layer in group]), transB=1)
    joined.shape = ir.Shape([(known_shape(first.node.outputs[0]) or [0])[0], shape_of(rows)[0]])
    joined = write("Contiguous", joined if first.last is first.node else write.copy(first.last, joined)[0])
    return {layer.last: write.cut(joined, 1, start, start := start + layer.bias.size) for layer in group}
