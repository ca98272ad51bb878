"""Operators that tinygrad lacks, and products that it cannot take with textures, are restated and built right."""

import numpy as np
import onnx
import pytest

from modelkiln_runtime.errors import KilnError
from stages.prepare import editing
from stages.prepare.normalize.graph import normalized
from stages.prepare.textures import fit_to_textures
from stages.reference.network import Reference
from tests.stages.prepare.test_normalize import save, shapes_of
from tests.support import trees
from tests.support.devices import needs_mesa
from tests.support.exported_graphs import GRAPHS, case_of
from tests.support.graph_verdicts import verdicts, write_case
from tests.support.restated_graphs import FOR_TEXTURES, LACKING

ALL = GRAPHS | LACKING | FOR_TEXTURES
COMMONEST = ("lstm", "gru", "loop", "grid_sample", "fused_rms_norms", "large_hard_swish")


@pytest.mark.parametrize("name", [*LACKING, *FOR_TEXTURES])
def test_a_graph_means_the_same_once_it_is_restated(tmp_path, name):
    model, inputs, right = case_of(*ALL[name])
    source = write_case(tmp_path / "source", model, inputs, right)
    fit_to_textures(restated := editing.load(normalized(source, shapes_of(inputs)), source))
    editing.save(restated, tmp_path / "after")
    for output, ours in Reference(tmp_path / "after")(inputs).items():
        share = 2e-3 if right[output].dtype == np.float16 else 1e-5
        np.testing.assert_allclose(ours, right[output], rtol=0, atol=share * np.abs(right[output]).max())
    if name in FOR_TEXTURES.keys() - {"large_integers", "linear_attention", "normalised_input"}:
        assert {"Conv", "ConvTranspose", "MatMul"} & {node.op_type for node in restated.graph}, "it has no textures"


def test_queries_and_keys_go_into_their_textures_unscaled(tmp_path):
    model, inputs, right = case_of(*ALL["attention"])
    source = write_case(tmp_path, model, inputs, right)
    fit_to_textures(restated := editing.load(normalized(source, shapes_of(inputs)), source))
    scores = next(node for node in restated.graph if node.op_type == "MatMul")
    assert "Mul" not in {node.op_type for node in scores.predecessors()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "release", "names"),
    [
        ("cpu", trees.RELEASES[0], COMMONEST),
        pytest.param("qcom", trees.RELEASES[-1], (*COMMONEST, *FOR_TEXTURES), marks=needs_mesa),
    ],
)
def test_they_are_compiled_right(tmp_path, plain_tinygrad, target, release, names):
    folders = [write_case(tmp_path / name, *case_of(*ALL[name])) for name in names]
    env = plain_tinygrad | {"CACHEDB": str(tmp_path / "cache.db")}
    found = verdicts(folders, env, trees.released(release), False, target)
    assert found == dict.fromkeys(names, "right")


def test_an_unrolled_layer_grows_no_faster_than_its_steps_and_keeps_one_copy_of_its_weights(tmp_path):
    def sizes(steps):
        body = "b (float[64] s, float[64] v) => (float[64] t, float[64] u) <float[64] k = {%s}> "
        body = body % ", ".join(["1"] * 64) + "{ t = Add(s, v) u = Mul(t, k) }"
        nodes = f"y, y2 = Scan<num_scan_inputs = 1, body = {body}>(w, x)"
        graph = normalized(save(tmp_path, 17, f"float[{steps},64] x, float[64] w", nodes), {"x": (steps, 64)}).graph
        floats = [each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT]
        return len(graph.node), max(len(node.input) for node in graph.node), len(floats)

    (few, _, _), (many, widest, weights) = sizes(16), sizes(128)
    assert many < 8.1 * few
    assert (widest, weights) == (8, 2)


@pytest.mark.parametrize(("steps", "cuts"), [(4, 0), (64, 9)])
def test_a_long_elementwise_chain_is_cut_into_kernels(tmp_path, steps, cuts):
    nodes = " ".join(f"t{step} = Tanh(v{step}) v{step + 1} = Add(v{step}, t{step})" for step in range(steps))
    graph = normalized(save(tmp_path, 17, "float[4] x", f"v0 = Neg(x) {nodes} y = Neg(v{steps})"), {"x": (4,)}).graph
    assert cuts - 1 <= sum(node.op_type == "Contiguous" for node in graph.node) <= cuts


def test_the_reference_writes_out_what_onnxruntime_lacks(tmp_path):
    x = np.float32([-0.5, 1e-12, 1e-5, 3])
    found = Reference(save(tmp_path, 29, "float[4] x", "y = Log1p(x) y2 = Expm1(x) y3 = SwiGLU(x, x)"))({"x": x})
    np.testing.assert_allclose(list(found.values()), [np.log1p(x), np.expm1(x), x * x / (1 + np.exp(-x))], rtol=1e-6)


def test_a_loop_that_only_values_end_is_refused_by_name(tmp_path):
    opset, inputs, nodes = LACKING["loop_that_ends_early"]
    with pytest.raises(KilnError, match="lacks loops without a fixed count of at most 1024, for the Loop"):
        normalized(save(tmp_path, opset, inputs, nodes.replace("(n, on, x)", '("", on, x)')), {"x": (1, 4)})
