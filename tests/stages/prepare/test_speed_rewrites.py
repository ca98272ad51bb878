"""The rewrites that help tinygrad's own kernels, against onnxruntime on the source."""

from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from pipeline.plan.optimizing import Optimizing
from pipeline.registry.targets import BUILT_IN
from pipeline.target.target import Target
from stages.prepare.activations import store_joins, store_products
from stages.prepare.means import take_means_early
from stages.prepare.sizes import round_sizes
from stages.prepare.stage import prepare
from stages.prepare.writer import rewrite
from stages.protocol.rewriting import Rewrite, Rewriting
from tests.stages.prepare.test_prepare import assert_same_function, loaded, rewritten, stored
from tests.support.exported_graphs import case_of
from tests.support.graph_verdicts import write_case

TOKENS, IMAGE = "float[2,5,4] x, float[4,4] w, float[4] w2, float[5,4] w3", "float[1,4,3,5] x, float[4,4,1,1] w"
MEAN = "y = ReduceMean<axes = [1]>"


def source_of(folder, inputs, nodes):
    return write_case(folder / "source", *case_of(17, inputs, nodes))


def products(source, run_pass, tolerance=1e-5):
    """The shape of each product's result after the pass."""
    rewritten(source, run_pass, tolerance)
    shapes = []

    def note(write, node):
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            shapes.append(write.result_shape(node))

    run_pass(model := loaded(source))
    rewrite(model, note)
    return shapes


def ints(**lists):
    return " ".join(f"{name} = Constant<value_ints = {each}>()" for name, each in lists.items())


@pytest.mark.parametrize(
    ("inputs", "nodes", "shape"),
    [
        (TOKENS, f"p = MatMul(x, w) b = Add(p, w2) s = Mul(w2, b) r = Sub(x, s) q = Add(r, w3) {MEAN}(q)", (2, 1, 4)),
        (TOKENS, f"{ints(a=[0, -2])} p = MatMul(x, w) b = Add(p, w2) y = ReduceSum<keepdims = 0>(b, a)", (1, 1, 4)),
        (TOKENS, f"{ints(a=[1], z=[99])} p = MatMul(x, w) b = Add(p, w3) c = Slice(b, a, z, a) {MEAN}(c)", (2, 1, 4)),
        (TOKENS, f"p = MatMul(x, w) t = Transpose<perm = [1, 2, 0]>(p) {MEAN}(t)", (2, 5, 1)),
        (
            "float[1,6,4] x, float[4,4] w, float[4] w2",
            f"{ints(a=[6, 4], b=[1, 2, 3, 4])} r = Reshape(x, a) p = Gemm(r, w, w2) t = Reshape(p, b) "
            "y = ReduceMean<axes = [1, 2]>(t)",
            (1, 4),
        ),
        (
            f"{IMAGE}, float[4] w2",
            "v = Abs(w2) c = Conv(x, w, w2) n = BatchNormalization(c, w2, w2, w2, v) y = GlobalAveragePool(n)",
            (1, 4, 1, 1),
        ),
        # None of these is linear, or else the product is needed whole.
        (TOKENS, f"p = MatMul(x, w) r = Relu(p) {MEAN}(r)", (2, 5, 4)),
        (TOKENS, f"p = MatMul(x, w) r = Mul(p, w3) {MEAN}(r)", (2, 5, 4)),
        (TOKENS, f"e = Exp(x) a = Abs(w) p = MatMul(e, a) r = Div(w2, p) {MEAN}(r)", (2, 5, 4)),
        (TOKENS, f"y2 = MatMul(x, w) {MEAN}(y2)", (2, 5, 4)),
        (TOKENS, f"p = MatMul(x, w) i = Cast<to = 6>(p) f = Cast<to = 1>(i) {MEAN}(f)", (2, 5, 4)),
        (TOKENS, f"{ints(a=[2, 4, 5])} p = MatMul(x, w) r = Reshape(p, a) {MEAN}(r)", (2, 5, 4)),
        (TOKENS, "p = MatMul(x, w) y = ReduceMean<axes = [1, 2]>(p)", (2, 5, 4)),
        (IMAGE, "c = Conv<pads = [1, 0, 0, 0]>(x, w) y = GlobalAveragePool(c)", (1, 4, 4, 5)),
        (IMAGE, "c = Conv<strides = [2, 2]>(x, w) y = GlobalAveragePool(c)", (1, 4, 2, 3)),
    ],
)
def test_a_mean_is_taken_before_a_product_wherever_that_is_exact(tmp_path, inputs, nodes, shape):
    assert products(source_of(tmp_path, inputs, nodes), take_means_early) == [shape]


@pytest.mark.parametrize(("rows", "found"), [(256, [("Relu", False)]), (8, [])])
def test_only_a_large_product_is_stored_before_a_reduction(tmp_path, rows, found):
    nodes = "p = MatMul(x, w) r = Relu(p) t = Transpose(r) y = ReduceMax<axes = [1]>(t)"
    source = source_of(tmp_path, f"float[{rows},128] x, float[128,128] w", nodes)
    assert stored(rewritten(source, store_products)) == found


def test_a_concatenation_is_stored_once_before_the_norms_that_read_it(tmp_path):
    nodes = """c = Concat<axis = 0>(w3, x) a = Add(c, w2) n = LayerNormalization(a, w2) r = Add(a, n)
        y = LayerNormalization(r, w2)"""
    source = source_of(tmp_path, "float[2,4] x, float[4] w2, float[1,4] w3", nodes)
    assert stored(rewritten(source, store_joins)) == [("Add", False)]


@pytest.mark.parametrize("stores_weights", [False, True])
@pytest.mark.parametrize(
    ("inputs", "nodes", "on_gpu", "shape"),
    [
        ("float[1,197,130] x, float[130,192] w", "y = MatMul(x, w)", False, (1, 208, 192)),
        ("float[1,129,192] x, float[192,192] w", "y = MatMul(x, w)", False, (1, 129, 192)),
        ("float[1,197,64] x, float[64,64] w", "y = MatMul(x, w)", False, (1, 197, 64)),
        ("float16[1,1025,256] x, float16[256,256] w", "y = MatMul(x, w)", True, (1, 1088, 256)),
        (
            "float[130,197] x, float[191,130] w, float[191] w2",
            "y = Gemm<transA = 1, transB = 1>(x, w, w2)",
            False,
            (208, 192),
        ),
        ("float[1,58,16,16] x, float[58,58,3,3] w, float[58] w2", "y = Conv(x, w, w2)", False, (1, 64, 14, 14)),
    ],
)
def test_the_awkward_sides_of_large_products_are_rounded_up(tmp_path, inputs, nodes, on_gpu, shape, stores_weights):
    run_pass = partial(round_sizes, on_gpu=on_gpu, stores_weights=stores_weights)
    assert products(source_of(tmp_path, inputs, nodes), run_pass, 2e-3 if on_gpu else 1e-5) == [shape]


def test_any_choice_of_rewrites_keeps_the_function(tmp_path):
    inputs = "float[1,58,13,13] x, float[58,58,3,3] w, float[58] w2, float[58,58,1,1] w3"
    nodes = "c = Conv<pads = [1, 1, 1, 1]>(x, w, w2) r = Relu(c) d = Conv(r, w3) y = GlobalAveragePool(d)"
    source, random = source_of(tmp_path, inputs, nodes), np.random.default_rng(0)
    for number in range(12):
        rewriting = Rewriting(tuple(each for each in Rewrite if random.random() < 0.5), textures=number % 2 == 0)
        prepare(loaded(source), source, tmp_path / str(number), rewriting)
        assert_same_function(source, tmp_path / str(number))


@pytest.mark.parametrize(
    ("target", "optimize", "names"),
    [
        ("metal", None, "early_means round_sizes store_products"),
        ("qcom", None, "early_means store_products"),
        ("amd-egpu", None, "early_means store_products"),
        ("qcom", False, ""),
    ],
)
def test_they_reach_devices_that_get_no_other_rewrites(tmp_path, target, optimize, names):
    rewriting = Optimizing.of(Target(target, replace(BUILT_IN[target], optimize=optimize)), tmp_path, 0).rewriting
    assert " ".join(rewriting.rewrites) == names
    assert not rewriting.changes_weights
