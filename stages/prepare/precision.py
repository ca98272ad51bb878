"""Changes the type in which a graph computes, for a device that lacks one or is slow in it."""

import functools

import onnx_ir as ir

from stages.prepare.editing import converted
from stages.prepare.nodes import TYPE_ATTRIBUTES, set_attribute
from stages.prepare.writer import Results, Writer, rewrite

_LARGEST_WIDENED = 1 << 14  # elements


def narrow(model: ir.Model) -> None:
    """Computes in float32 what the graph has in float64."""
    _to_float32(model, ir.DataType.DOUBLE, float("inf"))


def widen(model: ir.Model) -> None:
    """Computes in float32 what the graph has in float16, which a processor would convert for every operation.

    Large weights stay float16 and are converted as they are read, which halves their memory and its traffic.
    """
    _to_float32(model, ir.DataType.FLOAT16, _LARGEST_WIDENED)


def _to_float32(model: ir.Model, old: ir.DataType, largest_converted: float) -> None:
    graph, new, unconverted = model.graph, ir.DataType.FLOAT, set()
    for value in (*graph.inputs, *graph.outputs):
        if value.dtype == old:
            value.dtype = new
    for value in graph.initializers.values():
        if (tensor := value.const_value) and tensor.dtype == old:
            if tensor.size <= largest_converted or value.is_graph_output():
                value.const_value = converted(tensor, new)
            else:
                unconverted.add(value)
    cast = functools.cache(lambda write, value: write("Cast", value, to=new))

    def rule(write: Writer, node: ir.Node) -> Results:
        for index, value in enumerate(node.inputs):
            if value in unconverted:
                node.replace_input_with(index, cast(write, value))
        for name, each in list(node.attributes.items()):
            if name in TYPE_ATTRIBUTES and each.value == old:
                set_attribute(node, name, new)
            elif each.type is ir.AttributeType.TENSOR and each.value.dtype == old:
                set_attribute(node, name, ir.AttrTensor(name, converted(each.value, new)))
        return None

    rewrite(model, rule)
