"""Stores weights in the order in which kernels read them. Views, which cost nothing, give back the original shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from stages.prepare.editing import reshaped, shape_of, transposed
from stages.prepare.nodes import attribute, constant, only_reader, set_input
from stages.prepare.operators import PRODUCTS
from stages.prepare.writer import Writer, rewrite

_LARGEST_PACKED = 1 << 27  # elements; packing holds a weight twice
_PANELS = (16, 8)

# Orders in which to store the axes (group, panel, output in the panel, input, window).
_GROUPS_INNERMOST = (4, 3, 1, 2, 0)
_OUTPUTS_INNERMOST = (0, 1, 4, 3, 2)
_INPUTS_INNERMOST = (0, 1, 2, 4, 3)


@dataclass(frozen=True)
class Layer:
    groups: int
    outputs: int  # in each group


Layout = Callable[[Layer], tuple[int, tuple[int, ...]]]  # gives the outputs in a panel, and the order


def for_vectors(layer: Layer) -> tuple[int, tuple[int, ...]]:
    """A CPU streams through one panel of neighbouring outputs at a time."""
    if layer.groups > layer.outputs:
        return layer.outputs, _GROUPS_INNERMOST
    return next((panel for panel in _PANELS if layer.outputs % panel == 0), layer.outputs), _OUTPUTS_INNERMOST


def for_warps(layer: Layer) -> tuple[int, tuple[int, ...]]:
    """Tensor cores read along the inputs. In a depthwise convolution, neighbouring threads take a channel each."""
    if layer.groups > layer.outputs:
        return layer.outputs, _GROUPS_INNERMOST
    return layer.outputs, _INPUTS_INNERMOST


def pack_weights(model: ir.Model, layout: Layout) -> None:
    """A weight that several nodes share stays as it is, since each would need its own copy."""
    rewrite(model, lambda write, node: _pack(write, node, layout))


def _pack(write: Writer, node: ir.Node, layout: Layout) -> None:
    is_product = node.op_type in PRODUCTS
    weights = (
        constant(node.inputs[1]) if (is_product or node.op_type == "Conv") and only_reader(node.inputs[1]) else None
    )
    if not weights or not 0 < weights.size <= _LARGEST_PACKED or (is_product and len(shape_of(weights)) != 2):
        return
    inputs_first = is_product and not attribute(node, "transB")
    rows, groups = transposed(weights, (1, 0)) if inputs_first else weights, attribute(node, "group", 1)
    channels, inputs, *window = shape = shape_of(rows)
    outputs = channels // groups
    panel, order = layout(Layer(groups, outputs))
    packed = transposed(reshaped(rows, (groups, outputs // panel, panel, inputs, math.prod(window))), order)
    view = write.reshape(write("Transpose", packed, perm=np.argsort(order).tolist()), shape)
    set_input(node, 1, write("Transpose", view, perm=[1, 0]) if inputs_first else view)
