"""Graphs whose squares overflow float16 are built right, and other overflows are refused by the name of a node."""

import numpy as np
import onnx
import pytest

from stages.prepare.normalize.graph import normalized
from stages.reference import expected
from stages.reference.inputs import Sample
from stages.reference.network import Reference
from stages.reference.tolerance import expect_of_few
from tests.support import trees
from tests.support.devices import needs_mesa
from tests.support.graph_verdicts import verdicts, write_case
from tests.support.small_onnx import write_graph

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(200, 600, (4, 32)) * RANDOM.choice([-1, 1], (4, 32))
MIX = RANDOM.uniform(0, 0.1, (32, 32))
CONSTANTS = {"one": 1, "two": 2, "less_half": -0.5, "gain": 30, "mix": MIX, "kernels": MIX.T[..., None, None]}
CONSTANTS |= {"ones": np.ones(32), "tiny": 2.0**-16}
RMS = X / np.sqrt(np.mean(X * X, 1, keepdims=True))
MIXED, BY_ROOT = X / np.sqrt(X * X @ MIX + 1), "r = Sqrt(e)  y = Div(x, r)"
CENTRED = X + 1 - np.mean(X + 1, 1, keepdims=True)
# Each graph has its nodes, and its right result for X.
NORMS = {
    "unit_length": (f"s = Mul(x, x)  t = ReduceSum(s)  e = Add(t, one)  {BY_ROOT}", X / np.linalg.norm(X)),
    "length_past_float16": ("v = Mul(x, gain)  r = ReduceL2(v)  e = Max(r, one)  y = Div(v, e)", X / np.linalg.norm(X)),
    "rms_norm": ("s = Pow(x, two)  m = ReduceMean<axes = [1]>(s)  r = Pow(m, less_half)  y = Mul(x, r)", RMS),
    "mean_in_float32": (
        """s = Mul(x, x)  f = Cast<to = 1>(s)  m = ReduceMean<axes = [1]>(f)  h = Cast<to = 10>(m)
        r = Sqrt(h)  i = Reciprocal(r)  y = Mul(x, i)""",
        RMS,
    ),
    "squash": ("t = ReduceSumSquare<axes = [1]>(x)  e = Add(t, one)  q = Div(t, e)  y = Mul(x, q)", X),
    "skip_layer_norm": (
        "z = Div(x, x)  y = com.microsoft.SkipLayerNormalization(x, z, ones)",
        CENTRED / CENTRED.std(1, keepdims=True),
    ),
    "mixed_by_a_matrix": (f"s = Mul(x, x)  m = MatMul(s, mix)  e = Add(m, one)  {BY_ROOT}", MIXED),
    "mixed_by_a_convolution": (
        f"""axes = Constant<value_ints = [2, 3]>()  image = Unsqueeze(x, axes)  s = Mul(image, image)
        c = Conv(s, kernels, ones)  e = Flatten(c)  {BY_ROOT}""",
        MIXED,
    ),
}


def write(path, nodes, dtype="float16"):
    kind = dtype.removesuffix("32")
    weights = {name: np.asarray(value, dtype) for name, value in CONSTANTS.items() if name in nodes}
    model = onnx.load(write_graph(path, f"g ({kind}[4,32] x) => ({kind}[4,32] y) {{ {nodes} }}", weights))
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("optimized", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_sum_of_squares_is_kept_in_float32(tmp_path, plain_tinygrad, optimized):
    """The planted graph's squares reach no root, so they overflow."""
    graphs = NORMS | {
        "planted": (
            "s = Mul(x, x)  t = ReduceSum(s)  u = Mul(t, tiny)  y = Min(u, x)",
            np.minimum((X * X).sum() / 2**16, X),
        )
    }
    folders = [
        write_case(tmp_path / name, write(tmp_path / "m.onnx", nodes), {"x": X}, {"y": right.astype("f2")})
        for name, (nodes, right) in graphs.items()
    ]
    found = verdicts(folders, plain_tinygrad, trees.released(trees.RELEASES[-1]), optimized)
    assert found == dict.fromkeys(NORMS, "right") | {"planted": "right" if optimized else "wrong: y"}


@pytest.mark.parametrize("optimized", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_overflow_that_the_graph_tests_for_still_happens(tmp_path, plain_tinygrad, optimized):
    nodes = "a = Mul(x, gain)  h = Cast<to = 10>(a)  f = Cast<to = 1>(h)  over = IsInf(f)  y = Where(over, one, f)"
    x = np.linspace(-3000, 3000, 128, dtype="f").reshape(4, 32)
    right = np.where(abs(30 * x) > 65504, np.float32(1), 30 * x)
    case = write_case(tmp_path / "cast", write(tmp_path / "m.onnx", nodes, "float32"), {"x": x}, {"y": right})
    assert verdicts([case], plain_tinygrad, trees.released(trees.RELEASES[-1]), optimized) == {"cast": "right"}
    np.testing.assert_allclose(Reference(case)({"x": x})["y"], right)


def test_standardising_equal_values_in_float16_gives_zeros(tmp_path, plain_tinygrad):
    model, x = write(tmp_path / "m.onnx", "y = MeanVarianceNormalization<axes = [1]>(x)"), np.ones((4, 32), "f")
    case = write_case(tmp_path / "equal", model, {"x": x}, {"y": np.zeros_like(x, "f2")})
    assert verdicts([case], plain_tinygrad, trees.released(trees.RELEASES[-1]), False) == {"equal": "right"}


@pytest.mark.parametrize("name", NORMS)
def test_the_reference_knows_that_a_build_mends_it(tmp_path, name):
    onnx.save(write(tmp_path / "model.onnx", NORMS[name][0]), tmp_path / "model.onnx")
    (sample,) = expect_of_few(Reference(tmp_path), [Sample("large values", {"x": X})])
    assert not sample.unmended


def test_squares_that_reach_no_root_are_left_alone(tmp_path):
    write(tmp_path / "model.onnx", "a = Relu(x)  s = Mul(a, a)  m = MatMul(s, mix)  y = Add(x, m)")
    assert [node.op_type for node in normalized(tmp_path, {"x": (4, 32)}).graph.node] == [
        "Relu",
        "Mul",
        "MatMul",
        "Add",
    ]


@needs_mesa
@pytest.mark.slow
def test_squares_do_not_overflow_a_comma_devices_textures(kiln):
    names = ("mixed_by_a_matrix", "mixed_by_a_convolution")
    for name in names:
        write(kiln.folder / f"{name}.onnx", NORMS[name][0], "float32")
    models = {name: {"onnx": f"{name}.onnx", "input_ranges": {"x": [-600, 600]}} for name in names}
    kiln.registry(models, target="qcom", targets={"qcom": {"cross": True}}).run()
    for name in names:
        samples = expected.read(kiln.build(name, "qcom") / "expected/network.npz").samples
        assert expected.HALF in samples[0].overflows
        assert "parity" in kiln.manifest(name, "qcom")["units"]["network"]["checks"]["passed"]


@pytest.mark.slow
def test_a_driving_model_that_overflows_in_glare_is_refused_unless_a_norm_does_it(kiln):
    text = """g (uint8[1,12,2,2] img) => (float16[1,48] outputs) {{
        h = Cast<to = 10>(img)  flat = Flatten(h)  [features] x = MatMul(flat, w)  {nodes} }}"""
    graphs = {
        "norm": (1, "s = Mul(x, x)  t = ReduceSum(s)  e = Add(t, one)  r = Sqrt(e)  outputs = Div(x, r)"),
        "glare": (1 / 8, "[total] t = ReduceSum(x)  e = Add(t, one)  outputs = Div(x, e)"),
    }
    for name, (most, nodes) in graphs.items():
        weights = {"w": RANDOM.uniform(0, 2 * most, (48, 48)).astype("f2"), "one": np.float16(1)}
        write_graph(kiln.folder / f"{name}.onnx", text.format(nodes=nodes), weights, {"plan": slice(0, 48)})
    models = {name: {"onnx": {"supercombo": f"{name}.onnx"}, "model_size": "4x4", "cameras": []} for name in graphs}
    result = kiln.registry(models, targets={"cpu": {"optimize": False}}).fail("--continue")
    assert result.failed == {"validate:glare:supercombo"}
    cause = kiln.receipt("validate:glare:supercombo")["failure"]
    assert cause.startswith("overflow: with a") and "float16 overflows in the ReduceSum named total" in cause
    assert "parity" in kiln.manifest("norm")["units"]["supercombo"]["checks"]["passed"]
