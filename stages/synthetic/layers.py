"""Layers of the full-size models, spelt as PyTorch's exporter spells them at the file's opset."""

import math

import numpy as np

from stages.synthetic.builder import GraphBuilder, GraphValue

_FIRST_WITH_LAYER_NORMALIZATION, _FIRST_WITH_AXES_AS_AN_INPUT, _FIRST_WITH_GELU = 17, 18, 20


def is_old(graph: GraphBuilder) -> bool:
    return graph.blueprint.opset < _FIRST_WITH_LAYER_NORMALIZATION


def gelu(graph: GraphBuilder, value: GraphValue) -> GraphValue:
    if graph.blueprint.opset >= _FIRST_WITH_GELU:
        return graph.op("Gelu", value, approximate="tanh")
    cubed = graph.op("Mul", value, graph.op("Mul", value, value))
    inner = graph.op("Add", value, graph.op("Mul", cubed, graph.constant(0.044715)))
    tanh = graph.op("Tanh", graph.op("Mul", inner, graph.constant(math.sqrt(2 / math.pi))))
    return graph.op("Mul", graph.op("Mul", value, graph.op("Add", tanh, graph.constant(1))), graph.constant(0.5))


def silu(graph: GraphBuilder, value: GraphValue) -> GraphValue:
    return graph.op("Mul", value, graph.op("Sigmoid", value))


def reduce(graph: GraphBuilder, kind: str, value: GraphValue, *axes: int) -> GraphValue:
    """Adds a reduction that keeps its axes, with a length of 1."""
    reduced = {axis % len(value.shape) for axis in axes}
    shape = tuple(1 if axis in reduced else length for axis, length in enumerate(value.shape))
    if graph.blueprint.opset < _FIRST_WITH_AXES_AS_AN_INPUT:
        return graph.op(kind, value, shape=shape, axes=axes)
    return graph.op(kind, value, graph.constant(axes, "int64"), shape=shape)


def layer_norm(graph: GraphBuilder, value: GraphValue) -> GraphValue:
    scale, offset = (graph.constant(graph.random(value.shape[-1:], 0.05) + centre) for centre in (1, 0))
    if not is_old(graph):
        return graph.op("LayerNormalization", value, scale, offset, axis=-1)
    centred = graph.op("Sub", value, reduce(graph, "ReduceMean", value, -1))
    variance = reduce(graph, "ReduceMean", graph.op("Pow", centred, graph.constant(2)), -1)
    deviation = graph.op("Sqrt", graph.op("Add", variance, graph.constant(1e-5)))
    return graph.op("Add", graph.op("Mul", graph.op("Div", centred, deviation), scale), offset)


def unit_length(graph: GraphBuilder, vector: GraphValue) -> GraphValue:
    length = graph.op("Clip", reduce(graph, "ReduceL2", vector, -1), graph.constant(1e-4))
    return graph.op(
        "Div", vector, graph.op("Expand", length, graph.constant(vector.shape, "int64"), shape=vector.shape)
    )


def residual_mlp(graph: GraphBuilder, vector: GraphValue, hidden: int, gain: float = 0.7) -> GraphValue:
    branch = graph.op("Relu", graph.dense(vector, hidden))
    weights = graph.random((vector.size, hidden), gain / math.sqrt(hidden))
    # Otherwise Relu's mean would pile up and drown the inputs.
    weights -= weights.mean(axis=1, keepdims=True, dtype=np.float64)
    return graph.op("Add", vector, graph.linear(branch, weights, bias=0.02))


def causal_attention(graph: GraphBuilder, tokens: GraphValue, heads: int) -> GraphValue:
    _, rows, width = tokens.shape
    packed, depth = graph.dense(tokens, 3 * width), width // heads
    if is_old(graph):
        thirds = graph.split(packed, axis=2, count=3)
    else:
        thirds = [graph.cut(packed, 2, start, start + width) for start in range(0, 3 * width, width)]
    queries, keys, values = (graph.reshape(third, 1, rows, heads, depth) for third in thirds)
    queries, keys = _transpose(graph, queries, 0, 2, 1, 3), _transpose(graph, keys, 0, 2, 3, 1)
    scores = graph.op("MatMul", queries, keys, shape=(1, heads, rows, rows))
    scores = graph.op("Mul", scores, graph.constant(1 / math.sqrt(depth)))
    future = graph.constant(~np.tri(rows, dtype=bool), "bool")
    masked = graph.op("Where", future, graph.constant(-math.inf), scores)
    shares = graph.op("Softmax", GraphValue(masked.name, scores.shape, scores.dtype), axis=-1)
    mixed = graph.op("MatMul", shares, _transpose(graph, values, 0, 2, 1, 3), shape=(1, heads, rows, depth))
    return graph.dense(graph.reshape(_transpose(graph, mixed, 0, 2, 1, 3), *tokens.shape), width, gain=1.5)


def _transpose(graph: GraphBuilder, value: GraphValue, *order: int) -> GraphValue:
    return graph.op("Transpose", value, shape=tuple(value.shape[axis] for axis in order), perm=order)
