"""Honest rounding passes and small faults do not. NumPy plays the artifact here, with no help from onnxruntime."""

from dataclasses import replace

import numpy as np
import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface, TensorSpec
from modelkiln_runtime.format.signature import network_signature
from stages.onnx_io import onnx_graph
from stages.protocol.validate import Margins, OwnTolerance
from stages.reference import expected, making, noise
from stages.reference.expected import DECLARED, HALF
from stages.reference.network import Reference
from stages.validate import parity
from stages.validate.parity import ParityTolerance
from tests.support.exported_graphs import case_of
from tests.support.graph_verdicts import write_case
from tests.support.small_onnx import write_graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the planted faults overflow


class Judge:
    def __init__(self, folder, text, weights=None, ranges=None, seed=0):
        write_graph(folder / "model.onnx", text, weights)
        graph = onnx_graph.read(folder).graph
        specs = [
            {
                value.name: TensorSpec(
                    tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim), onnx_graph.dtype_of(value)
                )
                for value in values
            }
            for values in (graph.input, graph.output)
        ]
        interface = Interface(*specs)
        signature = replace(network_signature("network", interface), outputs=interface.outputs)
        made = making.for_network(Reference(folder), interface, signature, True, ranges, seed=seed)
        expected.write(folder / "expected.npz", made)
        self.expectations = expected.read(folder / "expected.npz")

    def passes(self, function, tolerance=ParityTolerance()):  # noqa: B008
        parity.check(lambda inputs: {"y": np.asarray(function(**inputs))}, {}, self.expectations, tolerance)

    def refuses(self, function, words="parity", tolerance=ParityTolerance()):  # noqa: B008
        with pytest.raises(KilnError, match=words):
            self.passes(function, tolerance)


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def half_product(x, w):
    """As tinygrad computes it: each product is rounded, and the sum is kept in float32."""
    return (x.astype("f2")[..., None] * w.astype("f2")).sum(axis=-2, dtype="f4").astype("f2")


def with_column(y, column, change):
    y = y.astype("f4")
    y[..., column] = change(y[..., column])
    return y


@pytest.mark.parametrize("seed", range(3))
def test_in_half_precision_a_small_value_is_not_excused_by_its_large_neighbours(tmp_path, seed):
    w = (normal(64, 40, seed=seed) * np.geomspace(1e-4, 10, 40)).astype("f2")
    judge = Judge(tmp_path, "g (float16[1,64] x) => (float16[1,40] y) { y = MatMul(x, w) }", {"w": w}, seed=seed)
    judge.passes(lambda x: half_product(x, w))
    for column in (0, 20, 39):
        judge.refuses(lambda x, at=column: with_column(half_product(x, w), at, lambda y: y * 1.05), rf"y\[{column}\]")


@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm<transB = 1>(x, turned)"])
def test_a_subnormal_sum_has_the_errors_of_all_its_products_and_no_other_sum_does(tmp_path, product):
    w = (normal(1024, 40) * 3e-7).astype("f2")
    w[:, :2] = 0
    w[0, 1] = 2e-4
    weights = {"w": w} if "MatMul" in product else {"turned": w.T.copy()}
    judge = Judge(tmp_path, f"g (float16[1,1024] x) => (float16[1,40] y) {{ y = {product} }}", weights, {"x": (0.5, 1)})
    judge.passes(lambda x: half_product(x, w))
    judge.refuses(lambda x: half_product(x, w) * (np.arange(40) < 2))
    for column in (0, 1):  # a sum of zeros, and one that is only just normal
        judge.refuses(lambda x, at=column: with_column(half_product(x, w), at, lambda y: y + 2e-6), rf"y\[{column}\]")


def test_float32_has_no_absolute_floor_that_hides_small_outputs(tmp_path):
    text = "g (float[1,32] x) => (float[1,32] y) { a = Sub(x, bias)  y = Sigmoid(a) }"
    judge = Judge(tmp_path, text, {"bias": np.float32([11])}, {"x": (-1, 1)})
    judge.passes(lambda x: 1 / (1 + np.exp2((11 - x) * np.float32(np.log2(np.e)))))
    judge.refuses(lambda x: 1.001 / (1 + np.exp(11 - x)))


def test_a_float32_file_has_the_floors_of_both_precisions(tmp_path):
    w = normal(64, 8)
    judge = Judge(tmp_path, "g (float[1,64] x) => (float[1,8] y) { y = MatMul(x, w) }", {"w": w})
    judge.passes(lambda x: half_product(x, w), ParityTolerance(HALF))
    judge.refuses(lambda x: half_product(x, w), tolerance=ParityTolerance(DECLARED))
    judge.refuses(lambda x: half_product(x, w) * 1.1, tolerance=ParityTolerance(HALF))


def test_a_tensor_with_many_values_gets_no_wider_floors_by_its_shorter_rounding(tmp_path, monkeypatch):
    text = "g (float16[64,64] x) => (float16[64,8] y) { a = MatMul(x, v)  b = Erf(a)  y = MatMul(b, w) }"
    weights, floors = {"v": normal(64, 64, dtype="f2"), "w": normal(64, 8, dtype="f2")}, []
    for many in (1 << 22, 1 << 12):
        monkeypatch.setattr(noise, "_MANY_VALUES", many)
        floors.append(Judge(tmp_path / str(many), text, weights).expectations.samples[0].allowed[HALF]["y"])
    assert not np.array_equal(*floors) and 0.8 < np.median(floors[1] / floors[0]) <= 1


def test_a_float64_product_may_be_rounded_only_by_textures(tmp_path):
    w = normal(64, 8, dtype="float64")
    judge = Judge(tmp_path, "g (double[1,64] x) => (double[1,8] y) { y = MatMul(x, w) }", {"w": w})

    def with_textures(x):
        return x.astype("f2").astype("f4") @ w.astype("f2").astype("f4")

    judge.passes(with_textures, ParityTolerance(HALF))
    judge.refuses(with_textures, tolerance=ParityTolerance(DECLARED))
    judge.refuses(lambda x: with_textures(x) * 1.1, tolerance=ParityTolerance(HALF))


def test_the_float32_part_of_a_mixed_file_is_not_judged_as_float16(tmp_path):
    text = """g (float[1,64] x) => (float[1,16] y) {
        h = Cast<to = 10>(x)  a = MatMul(h, v)  wide = Cast<to = 1>(a)
        b = MatMul(x, w)  y = Concat<axis = 1>(wide, b) }"""
    w = normal(64, 8)
    judge = Judge(tmp_path, text, {"v": w.astype("f2"), "w": w})
    judge.passes(lambda x: np.hstack([half_product(x, w), (x[0, :, None] * w).cumsum(0)[-1:]]))
    judge.refuses(lambda x: np.hstack([half_product(x, w)] * 2))


def test_a_long_float32_sum_may_be_added_up_in_any_order(tmp_path):
    w = normal(16384, 4)
    judge = Judge(tmp_path, "g (float[1,16384] x) => (float[1,4] y) { y = MatMul(x, w) }", {"w": w})
    judge.passes(lambda x: (x[0, :, None] * w).cumsum(0)[-1:])
    judge.refuses(lambda x: x[:, :-1] @ w[:-1])


@pytest.mark.parametrize("seed", range(3))
def test_a_value_that_a_relu_only_just_holds_at_zero_may_be_let_go(tmp_path, seed):
    w, bias = normal(32, 8000, seed=seed, dtype="f2"), np.float16([-6])
    text = "g (float16[1,32] x) => (float16[1,8000] y) { a = MatMul(x, w)  b = Add(a, bias)  y = Relu(b) }"
    judge = Judge(tmp_path, text, {"w": w, "bias": bias}, {"x": (-1, 1)}, seed)
    judge.passes(lambda x: np.maximum(half_product(x, w) + bias, 0))
    judge.refuses(lambda x: np.maximum(half_product(x, w) + bias, 0.001))


def test_tanh_may_be_computed_from_a_sigmoid(tmp_path):
    judge = Judge(tmp_path, "g (float16[1,99] x) => (float16[1,99] y) { y = Tanh(x) }", ranges={"x": (-0.01, 0.01)})
    judge.passes(lambda x: 2 / (1 + np.exp(-2 * x.astype("f2"))) - 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_near_tie_may_fall_either_way_and_a_clear_choice_may_not(tmp_path, seed):
    w = normal(16, 50, seed=seed, dtype="f2")
    text = "g (float16[400,16] x) => (int64[400] y) { a = MatMul(x, w)  y = ArgMax<axis = 1, keepdims = 0>(a) }"
    judge = Judge(tmp_path, text, {"w": w}, seed=seed)
    flipped = [half_product(each.inputs["x"], w).argmax(1) != each.outputs["y"] for each in judge.expectations.samples]
    assert np.any(flipped)
    judge.passes(lambda x: half_product(x, w).argmax(1))
    judge.refuses(lambda x: half_product(x, w)[:, :-1].argmax(1))


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_topk_picks_may_swap_but_not_change(tmp_path, seed):
    text = """g (float16[300,16] x) => (float16[30,4] y) {
        boxes = MatMul(x, w)  scores = MatMul(x, v)  best, rows = TopK(scores, k)  y = Gather(boxes, rows) }"""
    w, v = normal(16, 4, seed=seed, dtype="f2"), normal(16, seed=seed + 9, dtype="f2")
    judge = Judge(tmp_path, text, {"w": w, "v": v, "k": np.array([30])}, seed=seed)

    def detect(x):
        return half_product(x, w)[np.argsort(-half_product(x, v[:, None])[:, 0], kind="stable")[:30]]

    judge.passes(detect)
    judge.refuses(lambda x: detect(x) * 1.05)
    judge.refuses(lambda x: detect(x)[::-1])


@pytest.mark.parametrize("seed", range(3))
def test_a_quantised_network_may_round_a_step_the_other_way(tmp_path, seed):
    layers = " ".join(
        f"p{n} = MatMul(x{n}, w{n})  q{n} = QuantizeLinear(p{n}, s, z)  x{n + 1} = DequantizeLinear(q{n}, s, z)"
        for n in range(4)
    )
    text = f"g (float[500,32] x) => (float[500,32] y) {{ x0 = Identity(x)  {layers}  y = Identity(x4) }}"
    weights = {f"w{n}": np.rint(normal(32, 32, seed=4 * seed + n) * 20) / np.float32(100) for n in range(4)}
    step = np.float32(0.03)
    judge = Judge(tmp_path, text, weights | {"s": step, "z": np.int8(0)}, seed=seed)

    def network(x, rounding=np.rint):
        for w in weights.values():
            x = np.clip(rounding((x[..., ::-1, None] * w[::-1]).cumsum(-2)[:, -1] * (1 / step)), -128, 127) * step
        return x

    assert any((network(each.inputs["x"]) != each.outputs["y"]).any() for each in judge.expectations.samples)
    judge.passes(network)
    judge.refuses(lambda x: network(x, np.floor))


def test_an_exact_tie_must_be_rounded_by_the_operators_rule(tmp_path):
    text = "g (float[64] x) => (float[64] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    judge = Judge(tmp_path, text, {"s": np.float32(0.25), "z": np.uint8(128)})
    judge.passes(lambda x: np.clip(np.rint(x * 4), -128, 127) / 4)
    judge.refuses(lambda x: np.clip(np.floor(x * 4 + 0.5), -128, 127) / 4)


def test_large_values_show_an_overflow_unless_the_inputs_are_narrowed(tmp_path):
    text = "g (float[4,16] x) => (float[4] y) { y = ReduceLogSumExp<axes = [1], keepdims = 0>(x) }"
    judge = Judge(tmp_path, text)
    judge.passes(lambda x: np.logaddexp.reduce(x, axis=1))
    judge.refuses(lambda x: np.log(np.exp(x).sum(1)), "finite: .* with values of up to 100.* `input_ranges`")
    Judge(tmp_path, text, ranges={"x": (-20, 20)}).passes(lambda x: np.log(np.exp(x).sum(1)))


def test_large_integers_must_keep_every_digit(tmp_path):
    judge = Judge(tmp_path, "g (int64[3] x) => (int64[3] y) { y = Mul(x, three) }", {"three": np.int64(3)})
    judge.passes(lambda x: x * 3)
    judge.refuses(lambda x: (x * 3).astype("f4"), "large integers")


def test_samples_that_the_model_cannot_take_are_left_out_in_just_that_precision(tmp_path):
    judge = Judge(tmp_path, "g (float[1,64] x) => (float[1,64] y) { y = Exp(x) }")
    precisions = {each.label: set(each.allowed) for each in judge.expectations.samples}
    assert "values from 90 to 100" not in precisions
    assert precisions["zeros"] == {DECLARED, HALF}
    judge = Judge(tmp_path, "g (float[1,64] x) => (float[1,64] y) { a = Mul(x, x)  y = Mul(a, a) }")
    assert {each.label: set(each.allowed) for each in judge.expectations.samples}["values from 90 to 100"] == {DECLARED}
    judge.passes(lambda x: x.astype("f2") ** 4, ParityTolerance(HALF))


def test_a_response_within_the_tolerance_must_still_be_there(tmp_path):
    text = """g (float16[1,64] x, float16[1,1] hint) => (float16[1,64] y) { a = Mul(hint, weak)  y = Add(x, a) }"""
    judge = Judge(tmp_path, text, {"weak": np.float16(0.002)}, {"x": (1, 1.5), "hint": (-2, 2)}, seed=1)
    judge.passes(lambda x, hint: (x + 0.002 * hint).astype("f2"))
    judge.refuses(lambda x, hint: x, "responds: y stays the same when hint changes")


def own(**margins):
    return ParityTolerance(own=OwnTolerance(Margins(**margins)))


def test_a_models_own_tolerance_loosens_or_tightens(tmp_path):
    w = normal(16, 8)
    judge = Judge(tmp_path, "g (float[1,16] x) => (float[1,8] y) { y = MatMul(x, w) }", {"w": w})
    judge.refuses(lambda x: x @ w * 1.02)
    judge.passes(lambda x: x @ w * 1.02, own(rtol=0.03))
    judge.passes(lambda x: x @ w + 0.5, own(atol=0.6))
    judge.refuses(lambda x: np.nextafter(x @ w, 1e9), tolerance=own(atol=0, rtol=0))


def test_integer_products_do_not_saturate(tmp_path):
    w = np.random.default_rng(0).choice(np.int8([-128, 127, 100]), (64, 8))
    judge = Judge(tmp_path, "g (uint8[2,64] x) => (int32[2,8] y) { y = MatMulInteger(x, w) }", {"w": w})
    judge.passes(lambda x: x.astype("i4") @ w)


@pytest.mark.parametrize(("side", "before", "after"), [("UPPER", 1, 2), ("LOWER", 2, 1)])
def test_a_dilated_convolution_is_padded_as_onnx_says(tmp_path, side, before, after):
    conv = f'Conv<auto_pad = "SAME_{side}", dilations = [2], strides = [2]>'
    judge = Judge(tmp_path, f"g (float[1,1,8] x) => (float[1,1,4] y) {{ y = {conv}(x, w) }}", {"w": normal(1, 1, 3)})
    judge.passes(lambda x: [np.pad(x[0, 0], (before, after))[at : at + 5 : 2] @ normal(3) for at in (0, 2, 4, 6)])


def test_nodes_out_of_order_and_branches_are_widened_and_rounded_too(tmp_path):
    text = """g (float[1,8] x) => (float16[1,8] y) {
        y = If(yes) <then_branch = a () => (float16[1,8] p) { p = Mul(h, w) }, else_branch = b () => (float16[1,8] q) {
            q = Neg(h) }>
        h = Cast<to = 10>(x) }"""
    w = normal(8, dtype="f2")
    judge = Judge(tmp_path, text, {"w": w, "yes": np.array(True)})
    judge.passes(lambda x: x.astype("f2") * w)
    judge.refuses(lambda x: x * w * 1.03)


def test_a_fourier_transform_has_no_error_of_onnxruntimes_where_it_is_zero(tmp_path):
    model, inputs, right = case_of(17, "float[4,10,1] x", "y = DFT(x)")
    result = Reference(write_case(tmp_path, model, inputs, right))(inputs)["y"]
    exact = np.fft.fft(inputs["x"][..., 0].astype(np.float64))
    np.testing.assert_allclose(result, np.stack([exact.real, exact.imag], -1), rtol=1e-6, atol=1e-12)


def test_a_float32_state_beside_float16_may_not_pass_through_float16(tmp_path):
    text = """g (float16[4] x, float[4] count) => (float16[4] y, float[4] next_count) <float one = {1}> {
        y = Mul(x, x)  next_count = Add(count, one)
    }"""
    expectations = Judge(tmp_path, text, ranges={"x": (-1, 1)}).expectations

    def check(dtype):
        def run(inputs):
            return {"y": inputs["x"] * inputs["x"], "next_count": (inputs["count"] + 1).astype(dtype)}

        parity.check(run, {}, expectations, ParityTolerance())

    check(np.float32)
    with pytest.raises(KilnError, match=r"parity: next_count"):
        check(np.float16)
