"""Small graphs with the traits that exporters give them, and that tinygrad alone rejects or gets wrong.

Each is its opset, its inputs, and its nodes. An input whose name begins with w becomes a random weight, and each value
whose name begins with y is an output. Where onnxruntime is itself at fault, other nodes follow that mean the same.
"""

import math
import re

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

IMAGE = "float[1,4,6,8] x"
DOUBLING = "s = Constant<value = float[4] {1, 1, 2, 2}>()"


def _resize(settings, sizes="1, 4, 9, 5", image=IMAGE, opset=19):
    return opset, image, f's = Constant<value_ints = [{sizes}]>() y = Resize<{settings}>(x, "", "", s)'


def integers(**lists):
    return " ".join(
        f"{name} = Constant<value = int64[{len(each)}] {{{str(each)[1:-1]}}}>()" for name, each in lists.items()
    )


def scalars(kind="float", **values):
    return " ".join(f"{name} = Constant<value = {kind} {{{each}}}>()" for name, each in values.items())


_QUANTISED = f"{scalars(s=0.25)} {scalars('uint8', z=128)}"
GRAPHS = {
    # Order, functions and branches
    "cast_comes_last": (17, f"{IMAGE}, float16[4,4,3,3] w", "c = Conv(h, w) y = Cast<to = 1>(c) h = Cast<to = 10>(x)"),
    "functions": (
        18,
        IMAGE,
        """a = local.Outer(x) y = local.Leaky<slope = 0.25>(a) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer(p) => (q) { r = Neg(p) q = local.Leaky(r) }
        <domain: "local", opset_import: ["": 17]> Leaky<slope: float = 0.5>(p) => (q) {
            q = LeakyRelu<alpha: float = @slope>(p)""",
    ),
    "branch_on_a_shape": (
        13,
        "float[3,1,4] x",
        f"""{integers(one=[1])} s = Shape(x) n = Gather(s, one) c = Equal(n, one)
        y = If(c) <then_branch = a () => (float[] p) {{ p = Squeeze(x, one) }},
                   else_branch = b () => (float[] p) {{ p = Identity(x) }}>""",
    ),
    "branch_on_the_input": (
        11,
        "float[3,4] x, float[4] w",
        f"""{scalars(zero=0)} m = ReduceSum<keepdims = 0>(x) c = Greater(m, zero)
        y = If(c) <then_branch = a () => (float[] p) {{ p = Add(x, w) }},
                   else_branch = b () => (float[] p) {{ p = Softmax<axis = 0>(x) }}>""",
    ),
    "sequences": (
        18,
        "float[2,7] x",
        f"""{scalars("int64", three=3, last=-1)} parts = SplitToSequence<axis = 1>(x, three)
        y = SequenceAt(parts, last) pair = SequenceConstruct(x, x)
        y2 = ConcatFromSequence<axis = 0, new_axis = 1>(pair)""",
    ),
    # Defaults and names that are left out
    "gather_elements_without_axis": (
        17,
        "float[3,2] x",
        "i = Constant<value = int64[2,2] {0, 2, -1, 1}>() y = GatherElements(x, i)",
    ),
    "selu": (17, IMAGE, "y = Selu(x)"),
    "cast_25": (25, IMAGE, 'h = Cast<to = 6, round_mode = "up">(x) y = Cast<to = 1>(h)'),
    "layer_norm_without_bias": (17, f"{IMAGE}, float[8] w", 'y, "", y2 = LayerNormalization(x, w, "")'),
    "float16_fill": (
        17,
        "float16[2,3] x",
        "s = Shape(x) f = ConstantOfShape<value = float16[1] {15872}>(s) y = Add(x, f)",
    ),
    "scalar_fill": (
        17,
        IMAGE,
        "s = Constant<value = int64[0] {}>() f = ConstantOfShape<value = float[1] {2}>(s) y = Mul(x, f)",
    ),
    "constant_outputs": (
        17,
        IMAGE,
        f"{integers(k=[1])} y = Shape(x) y2 = Size(x) y3, y4 = Dropout(x) y5, y6 = TopK<axis = 0>(x, k)",
    ),
    "slice_without_axes": (17, IMAGE, f"{integers(a=[0, 1], b=[1, 3])} y = Slice(x, a, b)"),
    "empty_parts": (
        17,
        "float[6,2] x",
        f"""{integers(none=[], a=[6], b=[9])} g = Gather(x, none) s = Slice(x, a, b) n = Neg(x)
        y = Concat<axis = 0>(g, n, s)""",
    ),
    # Padding
    "same_dilated": (
        19,
        f"{IMAGE}, float[4,4,3,3] w",
        """y = Conv<auto_pad = "SAME_UPPER", dilations = [2, 2]>(x, w)
        y2 = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [3, 3], dilations = [2, 2], strides = [2, 2]>(x)
        y3 = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [1, 1], strides = [2, 2]>(x)""",
        """y = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(x, w)
        y2 = AveragePool<pads = [2, 2, 1, 1], kernel_shape = [3, 3], dilations = [2, 2], strides = [2, 2]>(x)
        y3 = MaxPool<kernel_shape = [1, 1], strides = [2, 2]>(x)""",
    ),
    "pads_that_cut": (
        18,
        IMAGE,
        f"""{integers(p=[0, 0, -1, 2, 0, 0, 1, -2])} v = Constant<value = float[1] {{1.5}}>()
        y = Pad(x, p, v) y2 = Pad<mode = "reflect">(x, p)""",
    ),
    "filler_cast_like_the_input": (
        18,
        "float16[2,4] x",
        f"{integers(p=[0, 1, 0, 1])} {scalars(v=2)} f = CastLike(v, x) y = Pad(x, p, f)",
    ),
    "letterbox": (17, "uint8[1,3,4] x", f"{integers(p=[0, 1, 1] * 2)} {scalars('uint8', v=114)} y = Pad(x, p, v)"),
    "pool_indices": (
        17,
        IMAGE,
        """r = Relu(x) p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(p, i)
        y2, y3 = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2], storage_order = 1>(r)""",
    ),
    "same_1x1_stride_2": (
        17,
        f"{IMAGE}, float[4,4,1,1] w",
        'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)',
    ),
    "same_lower_1d": (11, "float[1,2,9] x, float[3,2,4] w", 'y = Conv<auto_pad = "SAME_LOWER", strides = [2]>(x, w)'),
    "same_pools": (
        17,
        IMAGE,
        """y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3, 2], strides = [2, 3]>(x)
        y2 = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [3, 3], strides = [2, 2]>(x)""",
    ),
    "transposed_padding": (
        17,
        f"{IMAGE}, float[4,2,3,3] w",
        """y = ConvTranspose<auto_pad = "VALID", strides = [2, 2]>(x, w)
        y2 = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)
        y3 = ConvTranspose<output_shape = [12, 18], strides = [2, 2]>(x, w)""",
    ),
    # Old opsets
    "softmax_11": (11, IMAGE, "y = Softmax<axis = 1>(x) y2 = LogSoftmax(x) y3 = Hardmax<axis = -2>(x)"),
    "attributes_9": (
        9,
        IMAGE,
        """a = Clip<max = 0.5>(x) b = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(a)
        c = Slice<starts = [1], ends = [-1], axes = [2]>(b) d, e = Split<axis = 1, split = [1, 3]>(c)
        f = Squeeze<axes = [0, 1]>(d) g = Dropout<ratio = 0.3>(f) y = Unsqueeze<axes = [2]>(g)
        h = ReduceSum<axes = [1]>(e) y2, i = TopK<k = 2>(h)""",
    ),
    "classifier_6": (
        6,
        "float[2,6] x, float[3,6] w, float[3] w2",
        "g = Gemm<transB = 1, broadcast = 1>(x, w, w2) y = Relu(g)",
        "g = Gemm<transB = 1>(x, w, w2) y = Relu(g)",
    ),
    "counting_by_nonzero": (
        9,
        "float[4,5] x",
        f"""{integers(n=[5])} o = ConstantOfShape<value = int64[1] {{1}}>(n) i = NonZero(o) f = Cast<to = 1>(i)
        y = Add(x, f)""",
    ),
    "upsample_7": (7, IMAGE, "y = Upsample<scales = [1.0, 1.0, 1.5, 3.0]>(x)"),
    "upsample_9": (9, IMAGE, f'{DOUBLING} y = Upsample(x, s) y2 = Upsample<mode = "linear">(x, s)'),
    "upsample_before_a_sigmoid": (
        9,
        IMAGE,
        f'{DOUBLING} {scalars(b=-11)} u = Upsample<mode = "linear">(x, s) a = Add(u, b) y = Sigmoid(a)',
    ),
    "resize_10": (
        10,
        IMAGE,
        's = Constant<value = float[4] {1, 1, 0.7, 0.7}>() y = Resize(x, s) y2 = Resize<mode = "linear">(x, s)',
    ),
    # Resize
    "resize_in_nhwc": (17, IMAGE, 's = Constant<value = float[4] {1, 2, 3, 1}>() y = Resize(x, "", s)'),
    "resize_of_uint8": _resize('mode = "linear"', "1, 3, 8, 8", "uint8[1,3,4,4] x"),
    "resize_1d": _resize(
        'mode = "linear", coordinate_transformation_mode = "align_corners"', "1, 2, 7", "float[1,2,4] x"
    ),
    "resize_cubic": _resize('mode = "cubic", coordinate_transformation_mode = "pytorch_half_pixel"'),
    "resize_antialias": _resize('mode = "linear", antialias = 1', "1, 4, 4, 3"),
    "resize_as_tensorflow": (
        12,
        IMAGE,
        f"""{integers(s=[1, 4, 9, 5])} none = Constant<value = float[0] {{}}>()
        y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor">
            (x, none, none, s)""",
    ),
    "resize_to_computed_sizes": (
        11,
        IMAGE,
        f"""{integers(zero=[0], two=[2], sides=[18, 11])} none = Constant<value = float[0] {{}}>()
        s = Shape(x) front = Slice(s, zero, two) sizes = Concat<axis = 0>(front, sides)
        y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, none, none, sizes)""",
    ),
    # Indices and axes
    "position_ids": (
        17,
        "float[1,4,2] x, float[9,2] w",
        "i = Constant<value = int64[1,4] {0, 1, 2, 3}>() p = Gather(w, i) y = Add(x, p)",
    ),
    "indices_2x2": (17, IMAGE, "i = Constant<value = int32[2,2] {0, 1, -1, 2}>() y = Gather<axis = -2>(x, i)"),
    "many_indices": (17, "float[2,4,3] x, int64[9,9] w", "y = Gather<axis = 1>(x, w)"),
    "few_token_ids": (17, "int64[1,3] x, float[4,5] w", "y = Gather(w, x)"),
    "computed_indices": (
        17,
        "float[2,6,3] x",
        f"""{scalars("int64", a=0, b=6, c=1)} {integers(s=[2, 3])} r = Range(a, b, c) i = Reshape(r, s)
        y = Gather<axis = 1>(x, i)""",
    ),
    "row_of_the_best": (17, "float[6] x, float[6,4] w", "i = ArgMax<keepdims = 0>(x) y = Gather(w, i)"),
    "detector": (
        22,
        "float16[1,24,4] x, float16[4,3] w",
        f"""{integers(k=[5], last=[-1], four=[1, 1, 4])} l = MatMul(x, w) best = ReduceMax<keepdims = 0>(l, last)
        y, rows = TopK(best, k) u = Unsqueeze(rows, last) i = Tile(u, four) y2 = GatherElements<axis = 1>(x, i)""",
    ),
    "negative_axes": (17, "float[2,4] x", f"{integers(a=[-1, -2])} y = Unsqueeze(x, a) n = Neg(y) y2 = Squeeze(n, a)"),
    "uneven_split": (18, "float[10] x", "y, y2, y3, y4 = Split<num_outputs = 4>(x)"),
    "size": (17, IMAGE, "n = Size(x) f = Cast<to = 1>(n) y = Div(x, f)"),
    "eye": (17, "float[3,3] x", "e = EyeLike<k = 1>(x) y = Add(x, e)"),
    "unsorted_top": (17, "float[2,8] x", f"{integers(k=[3])} t, i = TopK<sorted = 0>(x, k) y = ReduceMin(t)"),
    # Assignment to a slice
    "two_rows_in_place": (
        17,
        "float[4,3] x",
        f"""{integers(a=[0], b=[2])} i = Constant<value = int64[2,1] {{0, 1}}>()
        s = Sigmoid(x) u = Slice(s, a, b, a) v = Add(u, u) y = ScatterND(s, i, v)""",
    ),
    "columns_as_pytorch_assigns_them": (
        13,
        "float[3,5] x",
        f"""{scalars("int64", zero=0, one=1, three=3)} {integers(a=[1], b=[3], column=[-1, 1, 1], row=[1, -1, 1])}
        {integers(both=[3, 2, 1])} s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) c = Range(one, three, one)
        r3 = Reshape(r, column) c3 = Reshape(c, row) rows = Expand(r3, both) columns = Expand(c3, both)
        i = Concat<axis = -1>(rows, columns) u = Slice(x, a, b, a) v = Exp(u) y = ScatterND(x, i, v) y2 = Neg(x)""",
    ),
    "every_other_row": (
        18,
        "float[5,3] x, float[3,3] w",
        """i = Constant<value = int64[3,1] {4, 2, -5}>() y = ScatterND(x, i, w)
        y2 = ScatterND<reduction = "add">(x, i, w)""",
    ),
    "row_that_the_input_picks": (
        17,
        "float[4,3] x, float[1,1,3] w",
        f"{integers(a=[1])} s = ReduceSum(x, a) j = ArgMax(s) i = Unsqueeze(j, a) y = ScatterND(x, i, w)",
    ),
    # Arithmetic
    "argmin_of_uint8": (17, "uint8[4,64] x", "y = ArgMin<axis = 1, keepdims = 0>(x) y2 = ArgMax<axis = 1>(x)"),
    "argmin_of_int8": (17, "int8[4,256] x", "y = ArgMin<axis = 1, select_last_index = 1>(x)"),
    "argmin_where_int8_holds_its_least": (
        17,
        "float[4,16] x",
        f"""{scalars(k=100, low=-128, high=127)} m = Mul(x, k) c = Clip(m, low, high) q = Cast<to = 3>(c)
        y = ArgMin<axis = 1, keepdims = 0>(q)""",
    ),
    "small_integers_wrap": (
        17,
        "uint8[4,16] x",
        f"""{scalars("uint8", a=200, b=3)} s = Add(x, a) y = Div(s, b) d = Sub(b, x) i = Cast<to = 3>(d) n = Neg(i)
        y2 = Cast<to = 1>(n)""",
    ),
    "integer_arithmetic": (
        17,
        "uint8[4,7] x",
        f"""{scalars("int64", k=2)} {integers(d=[1, 2, 3, 4, 5, 6, 7])} c = Cast<to = 7>(x) y = Div(c, d)
        m = ReduceMean<axes = [1]>(c) y2 = Pow(m, k)""",
    ),
    "length_in_float16": (17, "float16[2,8] x", "y = ReduceL2<axes = [1]>(x)"),
    "asinh": (17, IMAGE, "y = Asinh(x)"),
    "normalisations_18": (
        18,
        f"{IMAGE}, float[2] w, float[2] w2",
        "y = GroupNormalization<num_groups = 2>(x, w, w2) y2 = MeanVarianceNormalization<axes = [2, 3]>(x)",
    ),
    "rotary_for_a_batch": (23, "float[6,2,3,4] x, float[6,3,2] w, float[6,3,2] w2", "y = RotaryEmbedding(x, w, w2)"),
    "log_sum_exp": (
        17,
        "float[4,16] x",
        f"{scalars(b=100)} a = Add(x, b) y = ReduceLogSumExp<axes = [1]>(a) y2 = ReduceLogSumExp<keepdims = 0>(a)",
    ),
    "unit_length_of_zeros": (17, "float[16,2] x", "r = Relu(x) y = LpNormalization(r)"),
    "float64_casts": (
        14,
        "float[1,16] x",
        f"{scalars('double', e=0.5)} d = Cast<to = 11>(x) m = Mul(d, d) a = Add(m, e) s = Sqrt(a) y = Cast<to = 1>(s)",
    ),
    "layer_norm_in_float64": (
        14,
        "double[4,16] x, double[16] w",
        f"""{scalars("double", e=1e-5, two=2)} m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) p = Pow(c, two)
        v = ReduceMean<axes = [-1]>(p) a = Add(v, e) s = Sqrt(a) n = Div(c, s) y = Mul(n, w)""",
    ),
    "bfloat16": (
        17,
        IMAGE,
        "b = Cast<to = 16>(x) a = Add(b, b) r = Relu(a) y = Cast<to = 1>(r)",
        "a = Add(x, x) y = Relu(a)",
    ),
    "grouped_query_attention": (
        23,
        "float[1,4,3,8] x, float[1,2,3,8] w, float[1,2,3,8] w2",
        "y = Attention(x, w, w2) y2 = Attention<is_causal = 1, softcap = 2.0>(x, w, w2)",
    ),
    # Quantised
    "uint8_ties": (17, "float[4,16] x", f"{_QUANTISED} q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"),
    "quantised_convolutions": (
        17,
        f"{IMAGE}, int8[4,4,3,3] w",
        f"""{scalars(s=0.037, t=0.0011)} {scalars("int8", z=0)} f = DequantizeLinear(w, t)
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) c = Conv<pads = [1, 1, 1, 1]>(d, f)
        q2 = QuantizeLinear(c, s, z) d2 = DequantizeLinear(q2, s, z) y = Conv(d2, f)""",
    ),
    "quantised_by_range": (
        17,
        "float[2,16] x, uint8[16,8] w",
        "e = Elu(x) q, s, z = DynamicQuantizeLinear(e) m = MatMulInteger(q, w, z) c = Cast<to = 1>(m) y = Mul(c, s)",
    ),
    "uint8_by_int8": (
        17,
        "uint8[2,16] x, int8[16,8] w",
        "y = MatMulInteger(x, w)",
        "a = Cast<to = 6>(x) b = Cast<to = 6>(w) y = MatMul(a, b)",
    ),
    "int4_weights": (
        21,
        "float[2,63] x, int4[63,35] w, float[4,35] w2",
        "d = DequantizeLinear<axis = 0, block_size = 16>(w, w2) y = MatMul(x, d)",
    ),
    "int4_activations": (
        21,
        "float[4,16] x",
        f"{scalars(s=0.25)} q = QuantizeLinear<output_dtype = 22>(x, s) y = DequantizeLinear(q, s)",
    ),
    "blocks_of_4_bits": (
        21,
        "float[2,32] x, uint8[3,2,8] w, float[6] w2, uint8[3] w3",
        "y = com.microsoft.MatMulNBits<K = 32, N = 3, bits = 4, block_size = 16>(x, w, w2, w3)",
    ),
    "quantised_1d_convolution": (
        17,
        "uint8[1,2,9] x, uint8[3,2,2] w, int32[3] w2",
        f'{_QUANTISED} {scalars(t=32)} y = QLinearConv<auto_pad = "SAME_UPPER">(x, s, z, w, s, z, t, z, w2)',
    ),
}


def _random(value, random):
    """Floats are eighths, so that some tie. Wide integers are small, so that they can be indices."""
    kind, shape = value.type.tensor_type.elem_type, [dim.dim_value for dim in value.type.tensor_type.shape.dim]
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind))
    if dtype.kind == "f":
        eighths = np.resize(random.permutation(np.arange(-32, 32)), math.prod(shape)) / 8
        return random.permutation(eighths).reshape(shape).astype(dtype)
    least, most = (0, 4) if dtype.itemsize > 1 else (-8, 8) if "4" in dtype.name else (0, 256)
    return random.integers(least, most, shape).astype(dtype)


def model_of(opset, inputs, nodes, seed=0):
    """The model, and an input for it."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => () {{ {nodes} }}")
    graph, random = model.graph, np.random.default_rng(seed)
    values = {value.name: _random(value, random) for value in graph.input}
    graph.initializer.extend(
        numpy_helper.from_array(values.pop(name), name) for name in re.findall(r"\bw\d*\b", inputs)
    )
    del graph.input[len(values) :]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(re.findall(r"\by\d*\b", nodes)))
    return model, values


def run(model, inputs):
    """In onnxruntime, with nothing of ours between."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((value.name for value in model.graph.output), session.run(None, inputs), strict=True))


def case_of(opset, inputs, nodes, same=None, seed=0):
    """The model, an input, and its right outputs."""
    model, values = model_of(opset, inputs, nodes, seed)
    outputs = run(*model_of(max(opset, 7), inputs, same or nodes, seed))
    for value, result in zip(model.graph.output, outputs.values(), strict=True):
        value.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(result.dtype), result.shape))
    return model, values, outputs
