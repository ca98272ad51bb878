"""Computes in float32 on processors that would convert every float16 operation to it and back."""

import numpy as np
from onnx import TensorProto, numpy_helper

from stages.prepare.editing import Graph, attribute, set_attribute

_LARGEST_WIDENED = 1 << 14  # elements


def widen(graph: Graph) -> None:
    """Large weights stay float16 and are converted as they are read, which halves their memory and its traffic."""
    for value in (*graph.model.graph.input, *graph.model.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    nodes, widened = graph.take_nodes(), {}
    for name, constant in list(graph.constants.items()):
        if constant.dtype == np.float16 and (constant.size <= _LARGEST_WIDENED or name in graph.outputs):
            graph.constants[name] = constant.astype(np.float32)
        elif constant.dtype == np.float16:
            widened[name] = graph.append("Cast", name, to=TensorProto.FLOAT)
    for node in nodes:
        node.input[:] = [widened.get(name, name) for name in node.input]
        for key in ("to", "dtype"):
            if attribute(node, key) == TensorProto.FLOAT16:
                set_attribute(node, key, TensorProto.FLOAT)
        if isinstance(fill := attribute(node, "value"), TensorProto) and fill.data_type == TensorProto.FLOAT16:
            set_attribute(node, "value", numpy_helper.from_array(numpy_helper.to_array(fill).astype(np.float32)))
        graph.nodes.append(node)
