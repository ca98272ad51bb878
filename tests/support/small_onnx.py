"""ONNX files small enough to write out in a test."""

import base64
import pickle

import numpy as np
import onnx
from onnx import numpy_helper


def write_graph(path, text, weights=None, slices=None, **properties):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 17, "com.acme": 1]>\n' + text)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in (weights or {}).items())
    if slices is not None:
        properties["output_slices"] = base64.encodebytes(pickle.dumps(slices)).decode()
    onnx.helper.set_model_props(model, properties)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def dense_weights(seed=0, width=24):
    return np.random.default_rng(seed).normal(size=(16, width)).astype(np.float32)


def write_dense(path, seed=0, output="outputs", width=24, **more):
    """One matrix product. Files with different seeds are equally long."""
    text = f"dense (float[1,16] x) => (float[1,{width}] {output}) {{ {output} = MatMul(x, w) }}"
    return write_graph(path, text, {"w": dense_weights(seed, width)}, **more)


def write_convolutions(path):
    """Its second convolution reads what the first wrote as an image of another shape, and its output is padded."""
    random = np.random.default_rng(0)
    shapes = {"first": (8, 4, 3, 3), "second": (8, 8, 3, 3), "head": (256, 10)}
    text = """convolutions (float[1,4,8,16] x) => (float[1,10] outputs) {
        a = Conv<pads = [1, 1, 1, 1]>(x, first)
        b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(b, second)
        d = Flatten(c)
        outputs = MatMul(d, head)
    }"""
    return write_graph(path, text, {name: random.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()})
