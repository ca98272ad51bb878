"""The stand-in for benchmarks, with the size and structure of openpilot's own: FastViT-T12 and one attention block.

Nothing is folded or fused in advance, so that a compiler meets what an exporter would leave.
"""

import math
from itertools import pairwise

import numpy as np

from stages.synthetic import layers, magnitudes
from stages.synthetic.builder import GraphBuilder, GraphValue
from stages.synthetic.layers import gelu, layer_norm, residual_mlp
from stages.synthetic.wiring import input_deviation, read_inputs

LOWEST_OPSET = 14

_STAGES = ((64, 2), (128, 2), (256, 6), (512, 2))  # channels and blocks
_EXPANSION = 3
_SQUEEZE = 16
_SUMMARY_WIDTH = 2048
_WIDTH = 512  # the width of the features, and of the policy's tokens
_ATTENDED_ROWS = 9
_FULL_RATE_ROWS, _FULL_RATE_STRIDE = 99, 4  # a history this long holds every frame, and not every fourth
_ATTENTION_HEADS = 8
_HEAD_WIDTH = 256
_GELU_GAIN = 1.6  # restores the deviation that Gelu takes away
_POOLING_GAIN = 4.0  # restores the deviation that squeeze-excite and pooling take away
_FEATURES_GAIN = math.sqrt(_WIDTH)  # features have a length of 1
_BALLAST_BLOCK_BYTES = 2**25


def network(graph: GraphBuilder, ballast_bytes: int = 0) -> GraphValue:
    """Builds the network, with extra residual MLPs of about `ballast_bytes` to make the file larger."""
    sources = read_inputs(graph)
    trunk = _summary(graph, _backbone(graph, sources.image)) if sources.image else None
    features = trunk and layers.unit_length(graph, trunk)
    encodings = [_encoding(graph, name, vector) for name, vector in sources.vectors.items()]
    if sources.histories:
        newest = [graph.reshape(features, 1, 1, _WIDTH)] if features else []
        trunk = _transformer(graph, graph.concat([*sources.histories, *newest], axis=1), encodings)
    elif trunk is None:
        trunk, *encodings = encodings
    for encoding in () if sources.histories else encodings:
        trunk = graph.op("Add", trunk, encoding)
    if sources.vectors:
        for _ in range(2):
            trunk = residual_mlp(graph, trunk, 2 * _WIDTH)
    blocks = ballast_bytes // _BALLAST_BLOCK_BYTES
    for _ in range(blocks):
        hidden = _BALLAST_BLOCK_BYTES // (2 * trunk.size * np.dtype(graph.dtype).itemsize)
        trunk = residual_mlp(graph, trunk, hidden, gain=0.7 / math.sqrt(blocks))
    return _heads(graph, trunk, features)


def _backbone(graph: GraphBuilder, image: GraphValue) -> GraphValue:
    first = _STAGES[0][0]
    image = gelu(graph, _conv(graph, image, first, window=3, stride=2, gain=_GELU_GAIN))
    image = gelu(graph, _conv(graph, image, first, window=3, stride=2, depthwise=True, gain=_GELU_GAIN))
    image = gelu(graph, _conv(graph, image, first, gain=_GELU_GAIN))
    for channels, blocks in _STAGES:
        if channels != first:
            image = _conv(graph, image, channels, window=7, stride=2, depthwise=True)
            image = gelu(graph, _conv(graph, image, channels, gain=_GELU_GAIN))
        for _ in range(blocks):
            image = _block(graph, image)
        image = graph.boundary(image)
    image = _squeeze_excite(graph, _conv(graph, image, 2 * image.shape[1], window=3, depthwise=True))
    image = graph.op("Elu", image) if layers.is_old(graph) else gelu(graph, image)
    return graph.reshape(layers.reduce(graph, "ReduceMean", image, 2, 3), 1, -1)


def _block(graph: GraphBuilder, image: GraphValue) -> GraphValue:
    channels = image.shape[1]
    mixer = graph.random((channels, 1, 3, 3), 0.08)
    mixer[:, :, 1, 1] += 0.95  # FastViT exports this convolution with its skip connection inside
    image = graph.convolve(image, mixer, (1, 1), pad=1, bias=0.02)
    branch = _conv(graph, image, channels, window=7, depthwise=True)
    branch = gelu(graph, _conv(graph, branch, _EXPANSION * channels))
    branch = _conv(graph, branch, channels, gain=_GELU_GAIN)
    layer_scale = graph.constant(graph.random((channels, 1, 1), 0.05) + 0.35)
    return graph.op("Add", image, graph.op("Mul", branch, layer_scale))


def _squeeze_excite(graph: GraphBuilder, image: GraphValue) -> GraphValue:
    channels = image.shape[1]
    squeezed = _conv(graph, layers.reduce(graph, "ReduceMean", image, 2, 3), channels // _SQUEEZE)
    return graph.op("Mul", image, graph.op("Sigmoid", _conv(graph, graph.op("Relu", squeezed), channels)))


def _conv(
    graph: GraphBuilder,
    image: GraphValue,
    channels: int,
    window: int = 1,
    stride: int = 1,
    depthwise: bool = False,
    gain: float = 1,
) -> GraphValue:
    reach = (1 if depthwise else image.shape[1], window, window)
    weights = graph.random((channels, *reach), gain / math.sqrt(math.prod(reach)))
    if window == 1:  # weights that sum to 0 cancel Gelu's mean, which would otherwise pile up and drown the image
        weights -= weights.mean(axis=(1, 2, 3), keepdims=True, dtype=np.float64)
    return graph.convolve(image, weights, (stride, stride), pad=window // 2, bias=0.02)


def _summary(graph: GraphBuilder, pooled: GraphValue) -> GraphValue:
    weights = graph.random((_SUMMARY_WIDTH, pooled.size), _POOLING_GAIN / math.sqrt(pooled.size))
    weights -= weights.mean(axis=1, keepdims=True, dtype=np.float64)
    summary = residual_mlp(graph, graph.linear(pooled, weights, bias=0.02), _SUMMARY_WIDTH)
    summary = graph.dense(layer_norm(graph, summary), _WIDTH, gain=0.8)
    for _ in range(2):
        summary = residual_mlp(graph, summary, 2 * _WIDTH)
    return summary


def _encoding(graph: GraphBuilder, name: str, vector: GraphValue) -> GraphValue:
    weights = graph.random((_WIDTH, vector.size), 1) * input_deviation(name, vector.size)
    return graph.dense(layers.silu(graph, graph.linear(vector, weights)), _WIDTH, gain=1.5)


def _transformer(graph: GraphBuilder, history: GraphValue, encodings: list[GraphValue]) -> GraphValue:
    stride = _FULL_RATE_STRIDE if history.shape[1] >= _FULL_RATE_ROWS else 1
    rows = graph.constant(-1 - stride * np.arange(_ATTENDED_ROWS)[::-1], "int64")
    tokens = graph.op("Gather", history, rows, shape=(1, _ATTENDED_ROWS, history.shape[2]), axis=1)
    tokens = graph.dense(tokens, _WIDTH, gain=_FEATURES_GAIN)
    for addend in (graph.constant(graph.random(tokens.shape, 0.5)), *encodings):
        tokens = graph.op("Add", tokens, addend)
    tokens = graph.op("Add", tokens, layers.causal_attention(graph, layer_norm(graph, tokens), _ATTENTION_HEADS))
    hidden = gelu(graph, graph.dense(layer_norm(graph, tokens), 4 * _WIDTH))
    tokens = graph.boundary(graph.op("Add", tokens, graph.dense(hidden, _WIDTH)))
    last = graph.op("GatherND", tokens, graph.constant([[0, _ATTENDED_ROWS - 1]], "int64"), shape=(1, _WIDTH))
    return layer_norm(graph, last)


def _heads(graph: GraphBuilder, trunk: GraphValue, features: GraphValue | None) -> GraphValue:
    width, sizes = math.prod(graph.output_shape), magnitudes.of_outputs(graph.blueprint)
    names = {slice(*bounds).indices(width)[:2]: name for name, bounds in graph.blueprint.layout.items()}
    heads = []
    for start, stop in pairwise(sorted({0, width}.union(*names))):
        name = names.get((start, stop))
        if name == "pad" and start > 0:
            heads.append(graph.constant(np.zeros((1, stop - start))))
        elif name == "hidden_state" and features:
            heads.append(features)
        else:
            heads.append(_head(graph, trunk, sizes.means[start:stop], sizes.spreads[start:stop]))
    return graph.concat(heads, axis=1)


def _head(graph: GraphBuilder, trunk: GraphValue, means: magnitudes.Values, spreads: magnitudes.Values) -> GraphValue:
    hidden = graph.op("Relu", graph.dense(trunk, _HEAD_WIDTH))
    weights = graph.random((len(means), _HEAD_WIDTH), 1.2 / math.sqrt(_HEAD_WIDTH))
    offsets = np.divide(means, spreads, out=np.zeros_like(means), where=spreads > 0)
    return graph.op("Mul", graph.affine(hidden, weights, offsets), graph.constant(spreads))
