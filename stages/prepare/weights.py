"""Stores weights in the order in which kernels read them. Views, which cost nothing, give back the original shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from stages.prepare.editing import Constant, Graph, attribute
from stages.prepare.operators import PRODUCTS

_LARGEST_PACKED = 1 << 27  # elements; packing holds a weight twice
_PANELS = (16, 8)

# Orders in which to store the axes (group, panel, output in the panel, input, window).
_GROUPS_INNERMOST = (4, 3, 1, 2, 0)
_OUTPUTS_INNERMOST = (0, 1, 4, 3, 2)
_INPUTS_INNERMOST = (0, 1, 2, 4, 3)


@dataclass(frozen=True)
class Layer:
    groups: int
    outputs: int  # of one group
    is_half: bool
    rows: int | None  # how many pixels or tokens it is applied to, where that is known


Layout = Callable[[Layer], tuple[int, tuple[int, ...]]]  # gives the outputs in a panel, and the order


def for_vectors(layer: Layer) -> tuple[int, tuple[int, ...]]:
    """A CPU streams through one panel of neighbouring outputs at a time."""
    if layer.groups > layer.outputs:
        return layer.outputs, _GROUPS_INNERMOST
    return next((panel for panel in _PANELS if layer.outputs % panel == 0), layer.outputs), _OUTPUTS_INNERMOST


def for_warps(layer: Layer) -> tuple[int, tuple[int, ...]]:
    """Tensor cores, and threads that share one sum, read along the inputs. Otherwise neighbours take an output each."""
    if layer.groups > layer.outputs:
        return layer.outputs, _GROUPS_INNERMOST
    return layer.outputs, _INPUTS_INNERMOST if layer.is_half or layer.rows == 1 else _OUTPUTS_INNERMOST


def _rows(graph: Graph, node: NodeProto, channels: int) -> int | None:
    shape = graph.shapes.get(node.output[0], (None,))
    return None if None in shape else math.prod(size or 0 for size in shape) // channels


def _pack(graph: Graph, node: NodeProto, layout: Layout) -> None:
    weights = graph.constants[node.input[1]]
    inputs_first = node.op_type in PRODUCTS and not attribute(node, "transB")
    rows = weights.transpose((1, 0)) if inputs_first else weights
    groups, inputs = attribute(node, "group", 1), rows.shape[1]
    outputs, window = rows.shape[0] // groups, rows.size // (rows.shape[0] * inputs)
    panel, order = layout(Layer(groups, outputs, rows.dtype == np.float16, _rows(graph, node, rows.shape[0])))
    packed = rows.reshape((groups, outputs // panel, panel, inputs, window)).transpose(order)
    view = graph.append("Transpose", graph.add_constant(packed), perm=np.argsort(order).tolist())
    view = graph.append("Reshape", view, graph.integers(rows.shape))
    node.input[1] = graph.append("Transpose", view, perm=[1, 0]) if inputs_first else view


def _is_packable(node: NodeProto, weights: Constant) -> bool:
    is_layer = node.op_type == "Conv" or (node.op_type in PRODUCTS and len(weights.shape) == 2)
    return is_layer and 0 < weights.size <= _LARGEST_PACKED


def pack_weights(graph: Graph, layout: Layout) -> None:
    """A weight that several nodes share stays as it is, since each would need its own copy."""
    only_readers = graph.only_readers()
    for node in graph.take_nodes():
        name = node.input[1] if len(node.input) > 1 else ""
        if name in graph.constants and name in only_readers and _is_packable(node, graph.constants[name]):
            _pack(graph, node, layout)
        graph.nodes.append(node)
