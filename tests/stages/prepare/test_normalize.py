"""Graphs as exporters write them are built with the right values, or refused by the name of a node."""

import os
from collections import Counter

import numpy as np
import onnx
import pytest

from modelkiln_runtime import load
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import Signature
from stages.metadata import component
from stages.onnx_io import onnx_graph
from stages.prepare import stage
from stages.prepare.normalize.graph import normalized
from stages.protocol.compile import ARCHITECTURE, Architecture, Prepare
from stages.protocol.metadata import ReadComponent
from stages.protocol.params import File, Record
from stages.protocol.rewriting import Rewrite, Rewriting
from stages.protocol.synthetic import FAMILIES
from stages.reference.network import Reference
from stages.synthetic.build import write_model
from tests.support import trees
from tests.support.devices import needs_mesa
from tests.support.exported_graphs import GRAPHS, IMAGE, case_of, model_of
from tests.support.graph_verdicts import verdicts, write_case
from tests.support.kiln import Kiln
from tests.support.operator_cases import operator_cases
from tests.support.small_onnx import write_graph

COMMONEST = (
    *("cast_comes_last", "position_ids", "same_1x1_stride_2", "softmax_11", "two_rows_in_place", "uint8_ties"),
    *("upsample_9", "log_sum_exp", "argmin_of_uint8", "int4_weights", "constant_outputs"),
)


def shapes_of(inputs):
    return {name: value.shape for name, value in inputs.items()}


def read_metadata(folder):
    written = (
        File(folder / "metadata"),
        Record(folder / "interface", Interface),
        Record(folder / "signature", Signature),
        File(folder / "normalized"),
    )
    component.run(ReadComponent("network", File(folder), (), {}, *written), None)
    return written[3], written[2]


def save(folder, opset, inputs, nodes):
    """With outputs that are declared as float32 tensors, and no more."""
    model = model_of(opset, inputs, nodes)[0]
    for value in model.graph.output:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_means_the_same_to_the_reference_before_and_after(tmp_path, name):
    model, inputs, right = case_of(*GRAPHS[name])
    source = write_case(tmp_path / "source", model, inputs, right)
    after = normalized(source, shapes_of(inputs))
    onnx.external_data_helper.load_external_data_for_model(after, str(source))
    for folder in (source, write_case(tmp_path / "after", after, inputs, right)):
        for output, ours in Reference(folder)(inputs).items():
            np.testing.assert_allclose(
                ours, right[output], rtol=2e-3, atol=2e-3 if "float16" in str(GRAPHS[name]) else 1e-4
            )


def not_right(names, folder, env, release, optimized):
    """Besides a case whose right values were planted wrong, which must be found out."""
    model, inputs, right = case_of(17, "float[4] x", "y = Neg(x)")
    folders = [write_case(folder / name, *case_of(*GRAPHS[name])) for name in names]
    folders.append(write_case(folder / "planted", model, inputs, {"y": right["y"] * np.float32(1.01)}))
    found = verdicts(folders, env, trees.released(release), optimized)
    assert found["planted"] == "wrong: y"
    return {name: found[name] for name in names if found[name] != "right"}


@pytest.mark.slow
def test_the_commonest_are_compiled_right(tmp_path, plain_tinygrad):
    assert not_right(COMMONEST, tmp_path, plain_tinygrad, trees.RELEASES[-1], optimized=True) == {}


@pytest.mark.slow
@pytest.mark.parametrize("release", trees.RELEASES)
def test_the_others_are_too_and_under_every_tinygrad(tmp_path, plain_tinygrad, release, pytestconfig):
    """The newest release has them all, and the older ones share them unless `--all-cases` is given."""
    names, is_newest = [name for name in GRAPHS if name not in COMMONEST], release == trees.RELEASES[-1]
    if not is_newest:
        names = [name for name in GRAPHS if (name, release) != ("bfloat16", "0.11.0")]  # it needs a processor that can
        names = names if pytestconfig.getoption("--all-cases") else names[trees.RELEASES.index(release) :: 3]
    env = plain_tinygrad | {"CACHEDB": str(tmp_path / "cache.db")}
    assert not_right(names, tmp_path, env, release, optimized=is_newest) == {}


@pytest.mark.slow
def test_none_of_onnxs_operator_cases_passes_wrong_or_ends_in_an_exception(tmp_path, plain_tinygrad, pytestconfig):
    cases = operator_cases(stride=1 if pytestconfig.getoption("--all-cases") else 10)
    folders = [write_case(tmp_path / name, *case) for name, case in cases.items()]
    found = verdicts(folders, plain_tinygrad, trees.released(trees.RELEASES[-1]), optimized=True)
    assert {name: verdict for name, verdict in found.items() if not verdict.startswith(("right", "refused"))} == {}
    counts = Counter(verdict.partition(":")[0] for verdict in found.values())
    assert counts["right"] > len(found) / 2
    assert counts["refused at validate"] < len(found) / 100


@pytest.mark.parametrize(
    ("opset", "inputs", "nodes", "words"),
    [
        (17, "float[2,2] x", "[last] y = Det(x)", "lacks the operator Det, for the Det named last: export"),
        (17, IMAGE, "a = Add(x, y) y = Neg(a)", "the Neg that gives y depends on its own result"),
        (17, IMAGE, "i = NonZero(x) y = Cast<to = 1>(i)", "x decide a shape, a range or a branch of the NonZero that"),
        (21, IMAGE, "h = Cast<to = 17>(x) y = Cast<to = 1>(h)", "lacks the type float8e4m3fn, for the Cast (to=17)"),
        (17, "float[2,0] x", "y = Neg(x)", "x has a side of 0"),
        (21, "int4[4] x", "y = Cast<to = 1>(x)", "x is int4, which tinygrad lacks"),
        (17, IMAGE, 't = Constant<value = bool {1}>() y = Dropout(x, "", t)', "Dropout that gives y drops values"),
        (17, IMAGE, "n = Size(x) y = Cast<to = 1>(n)", "no output depends on the values of an input"),
        (17, IMAGE, "a = Constant<value_ints = [1]>() y = Slice(x, a, a)", "the Slice that gives y has no values"),
        (17, IMAGE, "s = Constant<value_ints = [2]>() y = Resize(x, s, s, s)", "Resize that gives y does not fit"),
        (17, f"{IMAGE}, float[3] w", "[sum] y = Add(x, w)", "onnxruntime cannot load the Add named sum, so nothing"),
        (17, "uint16[4] x", "m = Max(x, x) y = Cast<to = 1>(m)", "onnxruntime cannot load the Max that gives m"),
        (
            29,
            "float[4] x, int64[4] w",
            'y = ScatterElements<reduction = "mean">(x, w, x)',
            "gives y at opset 29",
        ),
        (99, IMAGE, "y = Neg(x)", "opset 99, which is newer than onnx knows: export it at opset"),
        (
            19,
            IMAGE,
            "y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)",
            "is computed differently by onnx and by onnxruntime",
        ),
    ],
)
def test_what_can_be_known_ahead_is_refused_by_metadata(tmp_path, opset, inputs, nodes, words):
    with pytest.raises(KilnError) as refusal:
        read_metadata(save(tmp_path, opset, inputs, nodes))
    assert words in str(refusal.value)
    assert "::" not in str(refusal.value)


@pytest.mark.parametrize("name", ["position_ids", "int4_weights", "blocks_of_4_bits", "every_other_row", "detector"])
@pytest.mark.parametrize("rewrites", [(), tuple(Rewrite)], ids=["plain", "optimized"])
def test_new_weights_keep_the_architecture(tmp_path, name, rewrites):
    def digest(seed):
        folder = write_case(tmp_path / str(seed), *case_of(*GRAPHS[name], seed=seed))
        parts = File(folder / "parts")
        stage.run(
            Prepare(File(folder), *read_metadata(folder), Rewriting(rewrites), File(folder / "prepared"), parts), None
        )
        return records.read(Architecture, parts.path / ARCHITECTURE).digest

    assert digest(0) == digest(1) is not None


def test_what_only_an_unused_loop_reads_is_not_refused(tmp_path):
    body = "b (int64 i, bool c, float[2,2] v) => (bool d, float[2,2] u) { d = Identity(c) u = Add(v, t) }"
    save(tmp_path, 17, "float[2,2] x, int64 w", f't = Det(x) z = Loop<body = {body}>(w, "", x) y = Neg(x)')
    assert [node.op_type for node in normalized(tmp_path, {"x": (2, 2)}).graph.node] == ["Neg"]


def test_a_driving_model_keeps_its_operators_and_its_weights_stay_on_disk(tmp_path):
    write_model(tmp_path / "model.onnx", blueprint := FAMILIES["split"]["policy"], 0, "full")
    before = onnx_graph.read(tmp_path)
    after = normalized(tmp_path, {name: shape for name, (shape, _) in blueprint.inputs.items()})
    assert [node.op_type for node in after.graph.node] == [node.op_type for node in before.graph.node]
    assert after.ByteSize() < (tmp_path / "model.onnx").stat().st_size / 100


@pytest.mark.slow
def test_a_build_in_a_latin_1_folder_releases_notes_and_refuses(tmp_path, shared_cache):
    kiln = Kiln(tmp_path / os.fsdecode(b"mod\xe8les"), shared_cache)
    quantised = "s = Constant<value = float {0.25}>() q = QuantizeLinear(x, s) d = DequantizeLinear(q, s)"
    save(
        kiln.folder / "newest",
        onnx.defs.onnx_opset_version(),
        "float[1,4] x, float[4,512] w",
        f"{quantised} y = Gemm(d, w)",
    )
    write_graph(
        kiln.folder / "any.onnx", "g (float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Neg(x) }", unique=str(id(kiln))
    )
    write_graph(kiln.folder / "depth.onnx", "g (float[4] x) => (float[4] y) { [log] l = Log(x) y = Neg(l) }")
    write_graph(kiln.folder / "ids.onnx", "g (int64[3] x) => (int64[3] y) { y = Add(x, x) }")
    write_graph(kiln.folder / "stale.onnx", "g (float[n] x) => (float[3] y) { y = Neg(x) }")
    models = {name: {"onnx": f"{name}.onnx"} for name in ("any", "depth", "ids", "stale")}
    kiln.registry(models | {"newest": {"onnx": "newest/model.onnx"}})
    result = kiln.fail("--continue", "release:newest", *(f"reference:{name}" for name in models))
    assert result.failed == {f"reference:{name}:network" for name in ("depth", "ids", "stale")}
    for words in (
        "x is [any, 3, any, any], and is built as [1, 3, 1, 1]: give its sides in `input_shapes`",
        "is NaN or infinite, beginning with the Log named log. If the model is not meant for such inputs",
        "which float32 cannot hold, and a network's only output is released as float32",
        "the result of the Neg that gives y has the shape [1], but the file says [3]",
    ):
        assert words in " ".join(result.output.split())
    x = np.float32([[0.125, 0.375, 1, 2]])
    weights = onnx.numpy_helper.to_array(onnx.load(kiln.folder / "newest/model.onnx").graph.initializer[0])
    np.testing.assert_allclose(load(kiln.release("newest")).run(x=x)["y"], np.float32([[0, 0.5, 1, 2]]) @ weights)


@needs_mesa
@pytest.mark.slow
def test_a_comma_device_is_given_no_float64(kiln):
    names = ("float64_casts", "layer_norm_in_float64")
    for name in names:
        write_case(kiln.folder / name, *case_of(*GRAPHS[name]))
    models = {name: {"onnx": f"{name}/model.onnx"} for name in names}
    kiln.registry(models, target="qcom", targets={"qcom": {"cross": True}}).run()
    assert all("parity" in kiln.manifest(name, "qcom")["units"]["network"]["checks"]["passed"] for name in names)


@pytest.mark.slow
def test_the_sweep_excuses_a_quantisers_tie_and_nothing_else(tmp_path, plain_tinygrad):
    model, _, _ = case_of(17, "float[4] x", "y, y2, y3 = DynamicQuantizeLinear(x)")
    inputs, rest = {"x": np.float32([-3, 2, 0.5, 1.34])}, {"y2": np.float32(5 / 255), "y3": np.uint8(153)}
    levels = {"down": (178, 221), "up": (179, 221), "no_tie": (179, 222)}  # they lie at 178.5 and 221.34
    folders = [
        write_case(tmp_path / name, model, inputs, {"y": np.uint8([0, 255, *each])} | rest)
        for name, each in levels.items()
    ]
    found = verdicts(folders, plain_tinygrad, trees.released(trees.RELEASES[-1]))
    assert found == {"down": "right", "up": "right", "no_tie": "wrong: y"}
