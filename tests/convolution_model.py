"""A tiny network of convolutions."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def write_convolutions(path):
    """Its second convolution reads what the first wrote as an image of another shape, and its output is padded."""
    random = np.random.default_rng(0)
    shapes = {"first": (8, 4, 3, 3), "second": (8, 8, 3, 3), "head": (256, 10)}
    weights = [
        numpy_helper.from_array(random.normal(0, 0.2, shape).astype("f"), name) for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Conv", ["x", "first"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "second"], ["c"], pads=[1] * 4, strides=[2, 2]),
        helper.make_node("Flatten", ["c"], ["d"]),
        helper.make_node("MatMul", ["d", "head"], ["outputs"]),
    ]
    ends = [[helper.make_tensor_value_info(*end)] for end in (("x", 1, (1, 4, 8, 16)), ("outputs", 1, (1, 10)))]
    graph = helper.make_graph(nodes, "convolutions", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
