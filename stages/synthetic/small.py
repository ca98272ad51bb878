"""The network that is quickest to compile while every pixel, row and input still moves every output.

Softsign keeps activations bounded, costs no exponential, and never goes flat. The gains multiply to less than 1
around the loop through `hidden_state`, so rounding errors die out over a drive.
"""

import math

import numpy as np

from stages.synthetic import magnitudes
from stages.synthetic.builder import GraphBuilder, GraphValue
from stages.synthetic.wiring import input_deviation, read_inputs

_GRID = (16, 32)
_CHANNELS = 4
_TRUNK = 16
_IMAGE_GAIN = 2.0
_OUTPUT_GAIN = 1.5


def network(graph: GraphBuilder) -> GraphValue:
    sources = read_inputs(graph)
    pieces = [(vector, input_deviation(name, vector.size)) for name, vector in sources.vectors.items()]
    for history in sources.histories:
        # Narrowing the rows first keeps the file small. Each row still meets weights of its own below.
        rows = graph.reshape(graph.dense(history, _CHANNELS), 1, -1)
        pieces.append((rows, input_deviation("features", rows.size)))
    if sources.image:
        patches = graph.reshape(_patches(graph, sources.image), 1, -1)
        pieces.append((patches, np.full(patches.size, _IMAGE_GAIN / math.sqrt(patches.size))))
    weights = np.hstack([graph.random((_TRUNK, piece.size), 1) * deviation for piece, deviation in pieces])
    trunk = graph.op("Softsign", graph.linear(graph.concat([piece for piece, _ in pieces], axis=1), weights))
    return _head(graph, graph.boundary(trunk))


def _head(graph: GraphBuilder, trunk: GraphValue) -> GraphValue:
    """Adds the output layer. The outputs' magnitudes are folded into its weights, where they cost no kernel."""
    sizes = magnitudes.of_outputs(graph.blueprint)
    weights = graph.random((len(sizes.means), _TRUNK), _OUTPUT_GAIN / math.sqrt(_TRUNK)) * sizes.spreads[:, None]
    return graph.affine(trunk, weights, sizes.means + graph.random(sizes.means.shape, 0.1) * sizes.spreads)


def _patches(graph: GraphBuilder, image: GraphValue) -> GraphValue:
    window = tuple(max(1, length // cells) for length, cells in zip(image.shape[2:], _GRID, strict=True))
    reach = (image.shape[1], *window)
    weights = graph.random((_CHANNELS, *reach), 1 / math.sqrt(math.prod(reach)))
    return graph.op("Softsign", graph.convolve(image, weights, strides=window))
