"""A rewrite that spoils a unit which the samples leave off, because of that unit's trained weights."""

import numpy as np
import pytest

from modelkiln_runtime.errors import KilnError
from stages.prepare import stage
from stages.prepare.editing import array_of
from stages.prepare.nodes import constant, set_input
from stages.prepare.normalize import recurrent
from stages.prepare.writer import rewrite
from stages.protocol.compile import Prepare
from stages.protocol.params import File
from stages.protocol.rewriting import Rewrite, Rewriting
from stages.reference import opened
from stages.validate import preparation
from tests.stages.prepare.test_normalize import read_metadata
from tests.support.small_onnx import write_graph

# The two layers are joined into one, so the prepared graph has no value that is named h.
SIBLINGS = """g (T[1,16] x) => (T[1,8] y) {
    h = Gemm(x, w, b) a = Relu(h) i = Gemm(x, w2, b2) c = Relu(i) s = Add(a, c) y = MatMul(s, v) }"""


def prepare(folder, text=SIBLINGS, dtype="f4"):
    """The last unit of the first layer is all but dead."""
    random, shapes = np.random.default_rng(0), {"w": (16, 300), "b": 300, "w2": (16, 300), "b2": 300, "v": (300, 8)}
    shapes |= {"gates": (1, 900, 300), "own": (1, 900, 300)}
    weights = {name: random.normal(0, 0.1, shape).astype(dtype) for name, shape in shapes.items() if name in text}
    weights["b"][-1] = -5
    write_graph(folder / "model.onnx", text.replace("T[", {"f2": "float16[", "f4": "float["}[dtype]), weights)
    rewriting, outputs = Rewriting(tuple(Rewrite)), (File(folder / "prepared"), File(folder / "parts"))
    assert Prepare.stage == "validate.preparation"
    preparation.run(Prepare(File(folder), *read_metadata(folder), rewriting, *outputs), None)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(
    ("shape", "pruned", "place"),
    [
        ((300,), lambda bias: np.where(bias < -4.5, -1000, bias), "the input of the Relu that gives a"),
        ((300, 8), lambda rows: rows * (np.arange(300) < 299)[:, None], "the output y"),
    ],
)
def test_a_rewrite_that_prunes_a_sleeping_unit_is_refused(tmp_path, monkeypatch, dtype, shape, pruned, place):
    def prune(write, node):
        for at, tensor in enumerate(map(constant, node.inputs)):
            if tensor and (values := array_of(tensor)).shape == shape:
                set_input(node, at, write.operand(pruned(values).astype(values.dtype)))

    monkeypatch.setattr(stage, "fold_constants", lambda model: rewrite(model, prune))
    with pytest.raises(KilnError, match=f"preparation: .* change {place}"):
        prepare(tmp_path, dtype=dtype)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_honest_rewrites_pass_without_a_search_for_tolerances(tmp_path, monkeypatch, capsys, dtype):
    monkeypatch.delattr(opened, "expect_of_few")
    prepare(tmp_path, dtype=dtype)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_sleeping_layer_that_is_normalised_wrongly_is_refused(tmp_path, monkeypatch, capsys, dtype):
    text = """g (T[1,16] x) => (T[1,8] y) <int64[1] first = {0}> {
        h = Gemm(x, w, b) a = Relu(h) row = Unsqueeze(a, first) all, last = GRU<hidden_size = 300>(row, gates, own)
        flat = Flatten(last) y = MatMul(flat, v) }"""
    for folder in ("honest", "faulty"):
        (tmp_path / folder).mkdir()
    prepare(tmp_path / "honest", text, dtype)
    assert not capsys.readouterr().out
    monkeypatch.setattr(recurrent._Cell, "complement", lambda cell, gate: gate)
    with pytest.raises(KilnError, match=r"preparation: .* change the output y"):
        prepare(tmp_path / "faulty", text, dtype)


def test_a_value_that_is_all_rounding_error_raises_no_alarm(tmp_path, monkeypatch):
    """The mean is 0 but for rounding, and it is taken before the product once the graph is prepared."""
    text = """g (T[9,16] x) => (T[1,300] y) {
        m = ReduceMean<axes = [0]>(x) c = Sub(x, m) p = MatMul(c, w) z = ReduceMean<axes = [0]>(p)
        a = Relu(z) y = Add(a, b) }"""
    searches, search = [], opened.expect_of_few
    monkeypatch.setattr(opened, "expect_of_few", lambda *given: searches.append(given) or search(*given))
    prepare(tmp_path, text)
    assert len(searches) == 1
