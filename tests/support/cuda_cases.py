"""Small graphs that reach every one of our CUDA kernels, with awkward sizes, and the kernels that each should get."""

import numpy as np

LAYERS = "import runpy; runpy.run_module('tests.support.cuda_layers', run_name='__main__')"
# A name such as w_8_4 is a weight of that shape, and x_1_4 an input.
CASES = {
    "convolutions": """
        a = Conv<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]>(x_2_3_9_8, w_24_3_3_2, w_24)
        b = BatchNormalization(a, u_24, v_24, w_24, p_24)
        c = HardSwish(b)
        padded = Pad(c, border)
        d = Conv<group = 3>(padded, w_24_8_3_3)
        e = Mul(d, w_24_1_1)
        y = Add(e, c)""",
    "windows": """
        a = Conv<group = 6, pads = [3, 3, 3, 3], strides = [2, 2]>(x_1_6_11_14, w_12_1_7_7, w_12)
        b = Conv<group = 12, pads = [1, 1, 1, 1]>(a, w_12_1_3_3)
        c = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(b)
        d = AveragePool<kernel_shape = [2, 3], pads = [1, 1, 0, 1]>(c)
        mean = GlobalAveragePool(b)
        gate = Sigmoid(mean)
        gated = Mul(b, gate)
        stored = Contiguous(gated)
        most = GlobalMaxPool(stored)
        y = Mul(d, most)""",
    "attention": """
        normal = LayerNormalization<epsilon = 0.5>(x_2_37_48, u_48, w_48)
        joined = MatMul(normal, w_48_144)
        heads = Reshape(joined, three_by_two_heads)
        turned = Transpose<perm = [2, 0, 3, 1, 4]>(heads)
        q, k, v = Split(turned)
        q4 = Squeeze(q, first)
        k4 = Squeeze(k, first)
        v4 = Squeeze(v, first)
        keys = Transpose<perm = [0, 1, 3, 2]>(k4)
        scaled = Mul(q4, half)
        scores = MatMul(scaled, keys)
        biased = Add(scores, w_2_37_37)
        masked = Where(future, lowest, biased)
        shares = Softmax(masked)
        mixed = MatMul(shares, v4)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        tokens = Reshape(back, side_by_side)
        y = ReduceMean<axes = [1]>(tokens)""",
    "dense": """
        a = Gemm<transB = 1>(x_3_333, w_50_333, w_50)
        root = Div(a, half)
        erf = Erf(root)
        b = Mul(a, erf)
        spread = Softmax(b)
        c = Gemm<transA = 1>(spread, b)
        wide = Cast<to = 1>(c)
        y = Tanh(wide)""",
    "large": """
        a = MatMul(x_1_300_520, w_520_392)
        b = Clip(a, "", half)
        c = MatMul(b, w_392_64)
        turned = Transpose<perm = [0, 2, 1]>(c)
        keys = Mul(turned, small)
        d = MatMul(c, w_64_64)
        queries = Mul(d, half)
        scores = MatMul(queries, keys)
        shares = Softmax(scores)
        mixed = MatMul(shares, c)
        y = Add(mixed, c)""",
    # On Hopper, the copy engine fills each stage several times, for a batch too.
    "long": """
        a = MatMul(x_700_1280, w_1280_1024)
        heads = Reshape(a, sixteen_heads)
        turned = Transpose<perm = [1, 0, 2]>(heads)
        keys = MatMul(x_16_1100_64, w_16_64_64)
        across = Transpose<perm = [0, 2, 1]>(keys)
        scores = MatMul(turned, across)
        scaled = Mul(scores, small)
        shares = Softmax(scaled)
        y = MatMul(shares, keys)""",
    # Two attentions overlap, Max meets NaNs, and tinygrad has no tensor for some of a norm's results.
    "oddities": """
        a = MatMul(x_1_8_8, w_1_8_8)
        b = Softmax(a)
        c = MatMul(b, x_1_8_8)
        d = Softmax(c)
        e = MatMul(d, w_1_8_8)
        root = Sqrt(x_1_8_8)
        larger = Max(e, root)
        is_nan = IsNaN(larger)
        numbers = Where(is_nan, small, larger)
        y = com.microsoft.SkipLayerNormalization(numbers, x_1_8_8, u_8, w_8)""",
}
CONSTANTS = {
    "border": [0, 0, 1, 1, 0, 0, 1, 1],
    "first": [0],
    "three_by_two_heads": [2, 37, 3, 2, 24],
    "sixteen_heads": [700, 16, 64],
    "side_by_side": [2, 37, 48],
    "future": ~np.tri(37, dtype=bool),
    "half": 0.5,
    "small": 0.1,
    "lowest": -np.inf,
}
KERNELS = {  # in float16
    "convolutions": ["product_1_70_24_18", "product_3_70_8_72"],
    "windows": [
        *("depthwise_1_11_14_6_49", "depthwise_1_6_7_12_9", "max_1_6_7_12_9"),
        *("padded_mean_1_42_12_42", "elementwise_504", "mean_1_4_4_12_6"),
    ],
    "attention": ["layer_norm_74_48", "product_1_74_144_48", "attention_4_37_37_24", "padded_mean_2_37_48_37"],
    "dense": ["product_1_3_50_333", "softmax_3_50", "product_1_50_50_3"],
    "large": ["product_1_300_392_520", "product_1_300_64_392", "product_1_300_64_64", "attention_1_300_300_64"],
    "long": ["product_1_700_1024_1280", "product_16_1100_64_64", "attention_16_700_1100_64"],
    "oddities": ["product_1_8_8_8", "softmax_8_8", "attention_1_8_8_8"],
}
