"""A small model for driver monitoring, in which the last unit of each layer behaves otherwise on footage.

Only footage has the calibration that wakes them, so only the twin can show a fault in what they do then.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

_GRAPH = """<ir_version: 9, opset_import: ["": 17]>
    g (uint8[1,128] input_img, float[1,3] calib) => (float[1,8] outputs)
    <float full = {255}, float zero = {0}, float six = {6}, float[3] usual = {0, 0.02, -0.01}> {
        apart = Sub(calib, usual)  far = Abs(apart)  near = Gemm(far, steep, one)  wake = Relu(near)
        pixels = Cast<to = 1>(input_img)  scaled = Div(pixels, full)  x = Concat<axis = 1>(scaled, wake)
        a = Gemm(x, w21, b21)  clipped = Clip(a, zero, six)
        b = Gemm(x, w22, b22)  smooth = Softplus(b)
        c = Gemm(x, w23, b23)  cut = Relu(c)
        d = Gemm(x, w24, b24)  normed = BatchNormalization(d, gains, shifts, means, variances)  flipped = Relu(normed)
        all = Concat<axis = 1>(clipped, smooth, cut, flipped, calib)  outputs = MatMul(all, head)
    }"""
_LAST_UNITS = {21: (1, 15), 22: (1, 15), 23: (5, -10), 24: (0, -10)}  # by width: its bias, and what waking adds


def write_sleeping(path: Path) -> None:
    random, model = np.random.default_rng(0), onnx.parser.parse_model(_GRAPH)
    weights = {"steep": np.full((3, 1), -100), "one": np.ones(1), "head": random.normal(0, 0.1, (93, 8))}
    weights["head"][-3:] *= 300
    weights |= {"gains": np.append(np.ones(23), -1), "shifts": np.append(np.zeros(23), -5)}
    weights |= {"means": np.zeros(24), "variances": np.ones(24)}
    for width, last in _LAST_UNITS.items():
        rows, bias = random.normal(0, 0.03, (129, width)), random.normal(0, 0.3, width)
        bias[-1], rows[-1, -1] = last
        weights |= {f"w{width}": rows, f"b{width}": bias}
    model.graph.initializer.extend(numpy_helper.from_array(x.astype(np.float32), name) for name, x in weights.items())
    onnx.save(model, path)
