"""Small models with parts that stay off on validation's samples, as a trained network's do."""

import re

import numpy as np

from tests.support.small_onnx import write_graph

PICTURE = "(uint8[1,3,8,8] img) => (float[1,8] outputs)"
SCALED = "p = Cast<to = 1>(img) full = Constant<value = float {255}>() x = Div(p, full)"
GRAPHS = {
    # Channel 5 of the first convolution never fires, in this and the next.
    "convolution": f"""{PICTURE} {{ {SCALED}
        a = Conv<pads = [1, 1, 1, 1]>(x, w_11_3_3_3, off_11) b = Relu(a)
        c = GlobalAveragePool(b) d = Flatten(c) outputs = MatMul(d, w_11_8) }}""",
    "biasless": f"""{PICTURE} {{ {SCALED}
        a = Conv(x, dark_11_3_3_3) b = Relu(a) d = Flatten(b) outputs = MatMul(d, w_396_8) }}""",
    # The last four units of its feed-forward layer never fire.
    "transformer": f"""{PICTURE} {{ {SCALED}
        tokens = Constant<value_ints = [1, 12, 16]>() t = Reshape(x, tokens) e = Add(t, w_1_12_16)
        n = LayerNormalization(e, w_16) q = MatMul(n, q_16_16) k = MatMul(n, k_16_16) v = MatMul(n, v_16_16)
        kt = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, kt) m = Add(s, mask_12_12) weights = Softmax(m)
        mixed = MatMul(weights, v) r = Add(e, mixed)
        h = MatMul(r, w_16_23) hb = Add(h, tail_23) g = Relu(hb) o = MatMul(g, w_23_16) y = Add(r, o)
        d = Flatten(y) outputs = MatMul(d, w_192_8) }}""",
    # Its gate is shut, so the layer that gives `road` has no effect.
    "gate": f"""{PICTURE} {{ {SCALED}
        d = Flatten(x) usual = MatMul(d, w_192_8) road = MatMul(d, w_192_19)
        z = Gemm(d, w_192_1, shut_1) gate = Sigmoid(z) let = Mul(road, gate) more = MatMul(let, w_19_8)
        outputs = Add(usual, more) }}""",
}


def write_sleeping(path, kind, seed=0, text=None):
    """A weight's name gives its kind and its shape."""
    random, text, weights = np.random.default_rng(seed), text or GRAPHS[kind], {}
    for name in dict.fromkeys(re.findall(r"\b[a-z]+(?:_\d+)+\b", text)):
        role, *sides = name.split("_")
        values = random.normal(0, 0.2, [*map(int, sides)])
        if role == "off":
            values[5] = -50
        elif role == "dark":
            values[5] = -np.abs(values[5])
        elif role == "tail":
            values[-4:] = -50
        elif role == "shut":
            values[:] = -50
        elif role == "mask":
            values = np.triu(np.full_like(values, -np.inf), 1)
        weights[name] = values.astype(np.float32)
    return write_graph(path, f"{kind} {text}", weights, model_checkpoint=f"run {seed}")
