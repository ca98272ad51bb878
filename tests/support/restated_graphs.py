"""Graphs with operators that tinygrad lacks, or cannot take with textures. They are written as in `exported_graphs`."""

from tests.support.exported_graphs import IMAGE, integers, scalars

_TINY = scalars(k=0.3)


def _recurrent(operator, gates, settings="", more="", ways=1, steps=5, outputs="y, y2"):
    weights = f"float[{ways},{3 * gates},4] w, float[{ways},{3 * gates},3] w2, float[{ways},{6 * gates}] w3"
    inputs = f"float[{steps},2,4] x, {weights}, float[{ways},2,3] w4, float[{ways},9] w5"
    nodes = f"{_TINY} a = Mul(w, k) r = Mul(w2, k) n = Constant<value = int32[2] {{5, 2}}>()"
    return 17, inputs, f"{nodes} {outputs} = {operator}<hidden_size = 3{settings}>(x, a, r{more})"


def _grid_sample(settings, image=IMAGE, grid="1,3,5,2"):
    return 20, f"{image}, float[{grid}] w", f"{scalars(k=0.61)} g = Mul(w, k) y = GridSample<{settings}>(x, g)"


def _loop(count, ending, outputs="y", gathered=""):
    results = "bool again, float[1,4] d" + ", float[1,4] g" * bool(gathered)
    body = f"b (int64 i, bool go, float[1,4] a) => ({results}) {{ p = MatMul(a, w) t = Tanh(p) d = Sub(a, t)"
    start = f"{scalars('int64', n=10, three=3)} {scalars('bool', on=1)} {scalars(limit=3)}"
    loop = f"{outputs} = Loop<body = {body} {ending} {gathered} }}>({count}, on, x)"
    return 17, "float[1,4] x, float[4,4] w", f"{start} {loop}"


def _of(operator, left, right, kind="float"):
    return 17, f"{kind}[{left}] x, {kind}[{right}] w", f"y = {operator}(x, w)"


_BOTH = ', direction = "bidirectional"'
LACKING = {
    "lstm": _recurrent("LSTM", 4, more=", w3"),
    "lstm_in_full": _recurrent("LSTM", 4, f"{_BOTH}, clip = 2.0", ", w3, n, w4, w4, w5", 2, outputs="y, y2, y3"),
    "lstm_coupled": _recurrent("LSTM", 4, ", input_forget = 1", steps=19),
    "gru": _recurrent("GRU", 3, ", linear_before_reset = 1", ', w3, "", w4'),
    "gru_backwards": _recurrent("GRU", 3, ', direction = "reverse"', ", w3, n"),
    "rnn": _recurrent("RNN", 1, f'{_BOTH}, activations = ["Relu", "Tanh"]', ", w3", 2),
    "loop": _loop("three", "again = Identity(go)"),
    "loop_that_counts": _loop('""', "again = Less(i, three)", "y, y2", "g = Neg(t)"),
    "loop_that_ends_early": _loop("n", "m = ReduceMax<keepdims = 0>(d) again = Greater(m, limit)"),
    "scan": (
        17,
        "float[2,11] x, float[2] w",
        """y, y2 = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [1], body = b (float[2] s, float[2] v) => (float[2] t,
        float[2] u) { c = Constant<value = float[2] {0.5, 2}>() t = Add(s, v) u = Mul(t, c) }>(w, x)""",
    ),
    "grid_sample": _grid_sample('mode = "linear"'),
    **{
        f"grid_sample_{mode}_{padding}_{corners}": _grid_sample(
            f'mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}', "float[2,3,4,5] x", "2,3,5,2"
        )
        for mode in ("nearest", "linear", "cubic")
        for padding, corners in (("zeros", 1), ("border", 0), ("reflection", 0), ("reflection", 1))
    },
    "grid_sample_of_a_volume": _grid_sample('padding_mode = "border"', "float[1,2,3,4,5] x", "1,2,3,2,3"),
    "deformable_convolution": (
        19,
        "float[2,4,5,6] x, float[6,2,2,3] w, float[2,24,3,4] w2, float[6] w3, float[2,12,3,4] w4",
        "y = DeformConv<group = 2, offset_group = 2, strides = [2, 1], pads = [1, 0, 1, 0]>(x, w, w2, w3, w4)",
    ),
    "regions": (
        17,
        "float[2,3,6,8] x",
        f"""b = Constant<value = float[2,4] {{-5, 1, 7, 9.5, 3, 2, 20, 2.5}}>() {integers(i=[1, 0])}
        y = RoiAlign<output_height = 2, output_width = 3, sampling_ratio = 2, spatial_scale = 0.5>(x, b, i)""",
    ),
    "norm_pool": (19, IMAGE, "y = LpPool<kernel_shape = [3, 2], strides = [2, 3], pads = [1, 0, 0, 0], p = 3>(x)"),
    "folded_blocks": (
        18,
        "float[2,12,9] x",
        f"{integers(s=[6, 5], b=[2, 3])} y = Col2Im<strides = [2, 1], pads = [1, 0, 0, 0]>(x, s, b)",
    ),
    "spectrum": (17, "float[2,6,3,1] x", "y = DFT<onesided = 1>(x)"),
    "fused_rms_norms": (
        17,
        "float16[1,3,8] x, float16[8] w, float16[1,3,8] w2",
        f"""{scalars("float16", k=23552)} large = Mul(x, k) y = SimplifiedLayerNormalization<axis = -1>(large, w)
        y2, "", "", y3 = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.001>(large, w2, w)""",
    ),
    "quick_gelu": (17, IMAGE, "y = com.microsoft.QuickGelu<alpha = 1.5>(x)"),
    "large_hard_swish": (17, "float16[64] x", f"{scalars('float16', k=27648)} m = Mul(x, k) y = HardSwish(m)"),
}
FOR_TEXTURES = {
    "line": _of("Conv<pads = [2, 0], strides = [2], group = 2>", "1,8,25", "8,4,3", "float16"),
    "line_transposed": _of("ConvTranspose<pads = [1, 0], strides = [2], output_padding = [1]>", "1,4,9", "4,3,4"),
    "volume": _of(
        "Conv<pads = [1, 1, 0, 2, 1, 1], strides = [2, 1, 2], dilations = [2, 1, 1], group = 2>",
        "2,4,5,4,6",
        "6,2,2,3,3",
    ),
    "volume_transposed": _of(
        "ConvTranspose<pads = [1, 0, 2, 0, 1, 0], strides = [2, 1, 3], dilations = [1, 2, 1], group = 2, "
        "output_padding = [1, 0, 1]>",
        *("1,4,2,3,3", "4,3,2,2,2"),
    ),
    "by_a_vector": _of("MatMul", "1,5,8", "8", "float16"),
    "vector_by_a_batch": _of("MatMul", "8", "3,8,6"),
    "matrix_by_a_batch": _of("MatMul", "5,8", "1,3,8,6", "float16"),
    "one_query_for_all_heads": _of("MatMul", "1,1,5,8", "1,4,8,5"),
    "crossed_batches": _of("MatMul", "2,1,4,8", "1,2,8,4"),
    "one_key_for_all_heads": _of("MatMul", "2,3,4,8", "2,1,8,4"),
    "bytes_along_a_line": _of("ConvInteger", "1,2,9", "3,2,2", "uint8"),
    "quantised_product": (
        17,
        "uint8[2,3,4] x, uint8[4,5] w",
        f"{scalars(s=0.25, t=32)} {scalars('uint8', z=128)} y = QLinearMatMul(x, s, z, w, s, z, t, z)",
    ),
    "large_integers": (
        17,
        "int32[2,3] x, int32[3,4] w",
        f"{scalars('int32', k=2049)} a = Mul(x, k) y = MatMul(a, w) y2 = Neg(x)",
    ),
    "attention": (
        23,
        "float16[1,4,8,8] x, float16[1,4,6,8] w",
        'y, "", "", y2 = Attention<softcap = 50.0, qk_matmul_output_mode = 1>(x, w, w)',
    ),
    "linear_attention": (
        27,
        "float[1,3,16] x, float[1,3,16] w, float[1,3,16] w2",
        f"{_TINY} a = Mul(w, k) b = Mul(w2, k) "
        'y, y2 = LinearAttention<q_num_heads = 2, kv_num_heads = 2, update_rule = "linear">(x, a, b)',
    ),
    # Each of these has a kernel that reads one float16 value from a texture, and another from plain memory.
    "normalised_input": (17, "float16[1,65,128] x, float16[128] w", "y = LayerNormalization(x, w, w)"),
    "padded_channels": _of("Conv<pads = [0, 2, 0, 2]>", "1,2,1,8", "8,2,1,5", "float16"),
}
