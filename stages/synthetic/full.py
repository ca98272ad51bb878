"""The stand-in for benchmarks: a FastViT-like backbone and a small transformer, as large as openpilot's own.

Nothing is folded or fused in advance, so that a compiler meets what an exporter would leave.
"""

import math
from itertools import pairwise

import numpy as np

from stages.synthetic.builder import Graph, Value
from stages.synthetic.wiring import input_deviation, read_inputs

OPSET = 20  # the first with Gelu

_STAGES = ((64, 2), (128, 2), (256, 6), (512, 2))  # channels and blocks
_EXPANSION = 3
_TOKEN_WIDTH = 512
_ATTENTION_HEADS = 8
_HEAD_WIDTH = 256
_GELU_GAIN = 1.6  # restores the deviation that Gelu takes away
_BALLAST_BLOCK_BYTES = 2**25


def network(graph: Graph, ballast_bytes: int = 0) -> Value:
    """Residual MLPs of about `ballast_bytes` follow the usual layers."""
    sources = read_inputs(graph)
    seen = _backbone(graph, sources.image) if sources.image else None
    trunk = seen
    if sources.vectors:
        parts = sources.vectors.items()
        weights = np.hstack([graph.random((_TOKEN_WIDTH, v.size), input_deviation(name, v.size)) for name, v in parts])
        trunk = graph.linear(graph.concat(list(sources.vectors.values()), axis=1), weights)
        if seen:
            trunk = graph.op("Add", trunk, graph.dense(seen, _TOKEN_WIDTH))
    if sources.histories or trunk is None:
        trunk = _transformer(graph, sources.histories, trunk)
    if trunk is not seen:
        trunk = _residual_mlp(graph, trunk, _TOKEN_WIDTH)
    blocks = ballast_bytes // _BALLAST_BLOCK_BYTES
    for _ in range(blocks):
        hidden = _BALLAST_BLOCK_BYTES // (2 * trunk.size * np.dtype(graph.dtype).itemsize)
        trunk = _residual_mlp(graph, trunk, hidden, gain=0.7 / math.sqrt(blocks))
    return _heads(graph, trunk, seen or trunk)


def _backbone(graph: Graph, image: Value) -> Value:
    first = _STAGES[0][0]
    image = _gelu(graph, _conv(graph, image, first, window=3, stride=2))
    image = _gelu(graph, _conv(graph, image, first, window=3, stride=2, depthwise=True, gain=_GELU_GAIN))
    image = _gelu(graph, _conv(graph, image, first, gain=_GELU_GAIN))
    for channels, blocks in _STAGES:
        if channels != first:
            image = _conv(graph, image, channels, window=7, stride=2, depthwise=True)
            image = _gelu(graph, _conv(graph, image, channels, gain=1.3))
        for _ in range(blocks):
            image = _block(graph, image)
        image = graph.boundary(image)
    image = _gelu(graph, _conv(graph, image, 2 * image.shape[1], window=3, depthwise=True))
    width = image.shape[1]
    pooled = graph.op("Flatten", graph.op("GlobalAveragePool", image), shape=(1, width))
    summary = graph.dense(_normalise(graph, pooled), width)
    for _ in range(2):
        summary = _residual_mlp(graph, summary, 2 * width)
    return summary


def _block(graph: Graph, image: Value) -> Value:
    channels = image.shape[1]
    mixer = graph.random((channels, 1, 3, 3), 0.08)
    mixer[:, :, 1, 1] += 0.95  # FastViT exports this convolution with its skip connection inside
    image = graph.convolve(image, mixer, (1, 1), pad=1, bias=0.02)
    branch = _conv(graph, image, channels, window=7, depthwise=True)
    branch = _gelu(graph, _conv(graph, branch, _EXPANSION * channels))
    branch = _conv(graph, branch, channels, gain=_GELU_GAIN)
    layer_scale = graph.constant(graph.random((channels, 1, 1), 0.05) + 0.35)
    return graph.op("Add", image, graph.op("Mul", branch, layer_scale))


def _conv(
    graph: Graph,
    image: Value,
    channels: int,
    window: int = 1,
    stride: int = 1,
    depthwise: bool = False,
    gain: float = 1,
) -> Value:
    reach = (1 if depthwise else image.shape[1], window, window)
    weights = graph.random((channels, *reach), gain / math.sqrt(math.prod(reach)))
    # Weights that sum to 0 cancel Gelu's mean, which would otherwise pile up and drown the image.
    weights -= weights.mean(axis=(1, 2, 3), keepdims=True, dtype=np.float64)
    return graph.convolve(image, weights, (stride, stride), pad=window // 2, bias=0.02)


def _transformer(graph: Graph, histories: list[Value], context: Value | None) -> Value:
    tokens = graph.concat([graph.dense(history, _TOKEN_WIDTH) for history in histories], axis=1)
    tokens = graph.op("Add", tokens, graph.constant(graph.random(tokens.shape, 0.5)))
    if context:
        tokens = graph.op("Add", tokens, context)
    for _ in range(2):
        tokens = graph.op("Add", tokens, _attention(graph, _normalise(graph, tokens)))
        hidden = _gelu(graph, graph.dense(_normalise(graph, tokens), _EXPANSION * _TOKEN_WIDTH))
        tokens = graph.boundary(graph.op("Add", tokens, graph.dense(hidden, _TOKEN_WIDTH)))
    return _normalise(graph, graph.reshape(graph.cut(tokens, 1, -1, None), 1, -1))


def _attention(graph: Graph, tokens: Value) -> Value:
    rows, depth = tokens.shape[1], _TOKEN_WIDTH // _ATTENTION_HEADS
    packed = graph.dense(tokens, 3 * _TOKEN_WIDTH)
    queries, keys, values = (
        graph.reshape(graph.cut(packed, 2, start, start + _TOKEN_WIDTH), 1, rows, _ATTENTION_HEADS, depth)
        for start in range(0, packed.shape[2], _TOKEN_WIDTH)
    )
    scores = graph.op("MatMul", _transpose(graph, queries, 0, 2, 1, 3), _transpose(graph, keys, 0, 2, 3, 1))
    shares = graph.op("Softmax", graph.op("Mul", scores, graph.constant(1 / math.sqrt(depth))), axis=-1)
    mixed = graph.op("MatMul", shares, _transpose(graph, values, 0, 2, 1, 3), shape=(1, _ATTENTION_HEADS, rows, depth))
    return graph.dense(graph.reshape(_transpose(graph, mixed, 0, 2, 1, 3), *tokens.shape), _TOKEN_WIDTH, gain=1.5)


def _heads(graph: Graph, trunk: Value, features: Value) -> Value:
    width = math.prod(graph.output_shape)
    names = {slice(*bounds).indices(width)[:2]: name for name, bounds in (graph.blueprint.slices or {}).items()}
    heads = []
    for start, stop in pairwise(sorted({0, width}.union(*names))):
        name = names.get((start, stop))
        if name == "pad" and start > 0:
            heads.append(graph.constant(np.zeros((1, stop - start))))
        else:
            hidden = graph.op("Relu", graph.dense(features if name == "hidden_state" else trunk, _HEAD_WIDTH))
            heads.append(graph.dense(hidden, stop - start, gain=0.9))
    return graph.concat(heads, axis=1)


def _residual_mlp(graph: Graph, vector: Value, hidden: int, gain: float = 0.7) -> Value:
    branch = graph.op("Relu", graph.dense(vector, hidden))
    weights = graph.random((vector.size, hidden), gain / math.sqrt(hidden))
    return graph.op("Add", vector, graph.linear(branch, weights, bias=0.02))


def _normalise(graph: Graph, value: Value) -> Value:
    scale, offset = (graph.constant(graph.random(value.shape[-1:], 0.05) + centre) for centre in (1, 0))
    return graph.op("LayerNormalization", value, scale, offset, axis=-1)


def _gelu(graph: Graph, value: Value) -> Value:
    return graph.op("Gelu", value, approximate="tanh")


def _transpose(graph: Graph, value: Value, *order: int) -> Value:
    return graph.op("Transpose", value, shape=tuple(value.shape[axis] for axis in order), perm=order)
