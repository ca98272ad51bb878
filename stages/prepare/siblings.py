"""Joins dense layers that read the same input, such as a model's heads, so that one kernel runs in place of many."""

from collections import defaultdict

import numpy as np
from onnx import NodeProto

from stages.prepare.editing import Constant, Graph, attribute
from stages.prepare.operators import ACTIVATIONS

_LARGEST_JOINED = 1 << 22  # elements of one layer; a larger one dwarfs its launch


def _rows(graph: Graph, node: NodeProto) -> Constant | None:
    """The weights of a plain dense layer with a bias, a row for each output."""
    if node.op_type != "Gemm" or len(node.input) != 3 or not all(name in graph.constants for name in node.input[1:]):
        return None
    if attribute(node, "transA") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return None
    weights, bias = (graph.constants[name] for name in node.input[1:])
    weights = weights if attribute(node, "transB") else weights.transpose((1, 0))
    return weights if bias.shape == weights.shape[:1] and weights.size <= _LARGEST_JOINED else None


def _stacked(parts: list[Constant]) -> Constant:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Constant(shape, parts[0].dtype, lambda: np.concatenate([part.read() for part in parts]))


def _join(graph: Graph, family: list[tuple[NodeProto, NodeProto, Constant]]) -> None:
    first, first_end, _ = family[0]
    weights = _stacked([rows for _, _, rows in family])
    bias = _stacked([graph.constants[layer.input[2]] for layer, _, _ in family])
    joined = graph.append("Gemm", first.input[0], graph.add_constant(weights), graph.add_constant(bias), transB=1)
    graph.shapes[joined] = (graph.shapes.get(first.output[0], (None,))[0], weights.shape[0])
    if first_end is not first:
        joined = graph.append(first_end.op_type, joined)
        graph.nodes[-1].attribute.extend(first_end.attribute)
    joined, start = graph.append("Contiguous", joined), 0
    for _, end, rows in family:
        bounds = {"starts": [start], "ends": [start := start + rows.shape[0]], "axes": [1]}
        if graph.opset < 10:
            graph.append("Slice", joined, output=end.output[0], **bounds)
        else:
            graph.append("Slice", joined, *map(graph.integers, bounds.values()), output=end.output[0])


def join_siblings(graph: Graph) -> None:
    """Layers join when they end in the same activation, or in none."""
    only_readers, families = graph.only_readers(), defaultdict(list)
    for node in graph.nodes:
        if rows := _rows(graph, node):
            end = only_readers.get(node.output[0], node)
            end = end if end.op_type in ACTIVATIONS else node
            settings = () if end is node else tuple(entry.SerializeToString() for entry in end.attribute)
            families[node.input[0], end.op_type, settings].append((node, end, rows))
    joinable = {family[0][0].output[0]: family for family in families.values() if len(family) > 1}
    replaced = {node.output[0] for family in joinable.values() for layer, end, _ in family for node in (layer, end)}
    for node in graph.take_nodes():
        if node.output[0] in joinable:
            _join(graph, joinable[node.output[0]])
        elif node.output[0] not in replaced:
            graph.nodes.append(node)
