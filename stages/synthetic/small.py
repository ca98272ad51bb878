"""The network that is quickest to compile while every pixel, row and input still moves every output.

Softsign keeps activations bounded, costs no exponential, and never goes flat. The gains multiply to less than 1
around the loop through `hidden_state`, so rounding errors die out over a drive.
"""

import math

import numpy as np

from stages.synthetic.builder import Graph, Value
from stages.synthetic.wiring import input_deviation, read_inputs

_GRID = (16, 32)
_CHANNELS = 4
_TRUNK = 16
_IMAGE_GAIN = 2.0
_OUTPUT_GAIN = 1.5


def network(graph: Graph) -> Value:
    sources = read_inputs(graph)
    pieces = [(vector, input_deviation(name, vector.size)) for name, vector in sources.vectors.items()]
    for history in sources.histories:
        # Narrowing the rows first keeps the file small. Each row still meets weights of its own below.
        rows = graph.reshape(graph.dense(history, _CHANNELS), 1, -1)
        pieces.append((rows, input_deviation("features", rows.size)))
    if sources.image:
        patches = graph.reshape(_patches(graph, sources.image), 1, -1)
        pieces.append((patches, _IMAGE_GAIN / math.sqrt(patches.size)))
    weights = np.hstack([graph.random((_TRUNK, piece.size), deviation) for piece, deviation in pieces])
    trunk = graph.op("Softsign", graph.linear(graph.concat([piece for piece, _ in pieces], axis=1), weights))
    return graph.dense(graph.boundary(trunk), math.prod(graph.output_shape), _OUTPUT_GAIN)


def _patches(graph: Graph, image: Value) -> Value:
    window = tuple(max(1, length // cells) for length, cells in zip(image.shape[2:], _GRID, strict=True))
    reach = (image.shape[1], *window)
    weights = graph.random((_CHANNELS, *reach), 1 / math.sqrt(math.prod(reach)))
    return graph.op("Softsign", graph.convolve(image, weights, strides=window))
