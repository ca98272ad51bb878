"""The names of tinygrad that the core may use, each group with the source that makes it public.

Upstream's compile scripts and forks' loaders use these, so they cannot go without breaking openpilot.
"""

_BELOW = "codegen.compile device dtype engine engine.jit helpers nn nn.onnx nn.state tensor uop uop.ops"
MODULES = {"tinygrad", *(f"tinygrad.{name}" for name in _BELOW.split())}

_BY_SOURCE = {
    "tinygrad's examples/openpilot/compile3.py at a9069c17": """
        Tensor TinyJit Context Device DEFAULT dtypes GlobalCounters reset fetch getenv DEBUG OnnxRunner graph_inputs
        captured expected_names expected_input_info toposort op src arg Ops CALL PROGRAM""",
    "tinygrad's examples/openpilot/compile_onnx.py, as openpilot has it at d15bb479": """
        _to_np_dtype OnnxPBParser is_float lower_and_compile _linear""",
    "tinygrad's examples/openpilot/helpers.py, as openpilot has it at 9900deb1": """
        Buffer uop buffer view copy_from as_memoryview nbytes size ensure_allocated get_parameters default synchronize
        PatternMatcher UPat graph_rewrite target""",
    "openpilot's modeld.py at d15bb479": "DType itemsize UOp from_buffer _buffer CapturedJit export compile round_up",
    "the names of `as_memoryview` and `copy_from` in the trees that older forks pin": "as_buffer copyin",
    "tinygrad's manual, on dtypes": """
        bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
        char uchar short ushort int uint long ulong half float double""",
    "tinygrad's docs/tensor/": """
        T abs acos acosh add all allclose any arange argmax argmin argsort asin asinh assign atan atanh avg_pool2d
        backward batchnorm binary_crossentropy binary_crossentropy_logits bitcast bitwise_and bitwise_not bitwise_or
        bitwise_xor cast cat ceil celu chunk clamp clip clone contiguous contiguous_backward conv2d conv_transpose2d
        copysign cos cosh cross_entropy cummax cummin cumprod cumsum data detach device diag diagonal div dot dropout
        dtype einsum element_size elu empty erf exp exp2 expand eye flatten flip floor fmod from_blob from_url full
        full_like gather gelu glorot_uniform gradient hardsigmoid hardswish hardtanh interpolate is_floating_point
        isclose isfinite isinf isnan item kaiming_normal kaiming_uniform layernorm leaky_relu lerp linear linspace log
        log10 log2 log_softmax logaddexp logcumsumexp logical_not logsigmoid logsumexp lshift manual_seed masked_fill
        masked_select matmul max max_pool2d max_unpool2d maximum mean meshgrid min minimum mish mod mul multinomial ndim
        neg nll_loss nonzero normal numel numpy one_hot ones ones_like pad permute pow prod qr quick_gelu rand rand_like
        randint randn randn_like randperm realize rearrange reciprocal relu relu6 repeat repeat_interleave replace
        reshape roll round rshift rsqrt scaled_dot_product_attention scaled_uniform scatter scatter_reduce selu
        sequential shape shard shard_ shrink sigmoid sign silu sin sinh softmax softplus softsign sort
        sparse_categorical_crossentropy split sqrt square squeeze stack std std_mean sub sum svd swish tan tanh to to_
        tolist topk transpose tril triu trunc unflatten unfold uniform unsqueeze var var_mean where zeros zeros_like""",
}
NAMES = {name for names in _BY_SOURCE.values() for name in names.split()}
