"""Small hand-built ONNX models, for the tests of graph rewrites and kernel options."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from stages.onnx_io import onnx_graph


class Builder:
    def __init__(self, shape, dtype="float32", opset=17, seed=0):
        self.shape, self.dtype, self.opset = shape, np.dtype(dtype), opset
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers = [], []

    def constant(self, array):
        self.initializers.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape, low=-1.0):
        scale = np.prod(shape[1:]) ** -0.5
        return self.constant((self.random.uniform(low, 1, shape) * scale).astype(self.dtype))

    def op(self, kind, *inputs, **attributes):
        self.nodes.append(helper.make_node(kind, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, image, inputs, outputs, window=1, groups=1, stride=1, bias=True):
        operands = [self.weight(outputs, inputs // groups, window, window), *([self.weight(outputs)] if bias else [])]
        return self.op("Conv", image, *operands, group=groups, strides=[stride] * 2, pads=[window // 2] * 4)

    def batch_norm(self, image, channels):
        statistics = (self.weight(channels) for _ in range(3))
        return self.op("BatchNormalization", image, *statistics, self.weight(channels, low=0.2))

    def dense(self, vector, inputs, outputs):
        return self.op("Gemm", vector, self.weight(outputs, inputs), self.weight(outputs), transB=1)

    def save(self, folder, *outputs):
        code = helper.np_dtype_to_tensor_dtype(self.dtype)
        ports = [helper.make_tensor_value_info(name, code, None) for name in outputs]
        inputs = [helper.make_tensor_value_info("x", code, self.shape)]
        graph = helper.make_graph(self.nodes, "test", inputs, ports, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(onnx_graph.TINYGRAD_DOMAIN, 1)]
        folder.mkdir(parents=True, exist_ok=True)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        onnx.save(onnx.shape_inference.infer_shapes(model), folder / "model.onnx")
        return folder


def odd_network(folder, dtype="float32", opset=17, seed=0):
    """A bit of everything that is rewritten, in sizes that no tile divides."""
    build = Builder((1, 3, 13, 11), dtype, opset, seed)
    stem = build.op("Relu", build.batch_norm(build.conv("x", 3, 20, window=3, bias=False), 20))
    branch = build.op("Sigmoid", build.conv(build.conv(stem, 20, 40, window=5, groups=20, stride=2), 40, 24, groups=2))
    image = build.op("Add", build.conv(branch, 24, 16), build.conv(stem, 20, 16, stride=2))
    pooled = build.op("Flatten", build.op("MaxPool", image, kernel_shape=[2, 2], strides=[2, 2]))
    heads = [build.dense(build.op("Relu", build.dense(pooled, 144, width)), width, 3) for width in (7, 32)]
    return build.save(folder, build.op("Concat", *heads, axis=1))


def run_model(folder):
    """onnxruntime's outputs, for inputs that float16 holds exactly."""
    model = onnx.load(folder / "model.onnx")
    onnx_graph.rename_contiguous(model, "Identity")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (port,) = onnx_graph.inputs(model.graph)
    shape = [dimension.dim_value for dimension in port.type.tensor_type.shape.dim]
    values = np.random.default_rng(5).integers(-64, 64, shape) / 64
    return session.run(None, {port.name: values.astype(onnx_graph.dtype_of(port))})
