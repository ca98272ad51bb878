import base64
import os
import pickle
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface, TensorSpec, check_slices
from stages.metadata import slices
from stages.protocol.synthetic import FAMILIES
from stages.synthetic.build import write_model
from tests.support.kiln import Kiln
from tests.support.small_onnx import dense_weights, write_dense, write_graph


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture(scope="module")
def preflight(tmp_path_factory, shared_cache):
    """One run over many faulty models."""
    kiln = Kiln(tmp_path_factory.mktemp("preflight"), shared_cache)
    folder = kiln.folder
    write_graph(folder / "op.onnx", "g (float[1,4] x) => (float[1,4] y) { t = Det(x)\n y = com.acme.Relu(t) }")
    write_dense(folder / "code.onnx", slices={"plan": Touch(folder / "ran")})
    write_dense(folder / "long.onnx", slices={"plan": slice(0, 25)})
    write_dense(folder / "overlap.onnx", slices={"a": slice(0, 10), "b": slice(8, None)})
    write_dense(folder / "good.onnx", slices={"a": slice(0, -4), "pad": slice(0, None)}, model_checkpoint="run/700")
    write_dense(folder / "bare.onnx")
    dynamic = "g (float[batch,rows,16] x) => (float[batch,rows,24] y) { y = MatMul(x, w) }"
    write_graph(folder / "dynamic.onnx", dynamic, {"w": dense_weights()})
    write_graph(folder / "ranged.onnx", "g (float[4,4] x, int64 k) => (float[4,4] y) { j = Neg(k) y = Trilu(x, j) }")
    branches = "then_branch = a () => (float[1] p) { p = Neg(x) }, "
    branches += "else_branch = b () => (float[2] q) { q = Concat<axis=0>(x, x) }"
    text = f"g (float[1] x, bool flag) => (float[n] y) {{ y = If(flag) <{branches}> }}"
    write_graph(folder / "branching.onnx", text)
    write_graph(folder / "self.onnx", "g (float[4] self) => (float[4] y) { y = Neg(self) }")
    vision, policy = FAMILIES["split"]["vision"], FAMILIES["split"]["policy"]
    write_model(folder / "v.onnx", vision, 0)
    write_model(folder / "p.onnx", policy, 0)
    narrow = replace(policy, inputs=policy.inputs | {"features_buffer": ((1, 25, 128), "float16")})
    write_model(folder / "narrow.onnx", narrow, 0)
    plain = ("op", "code", "long", "overlap", "good", "dynamic", "ranged", "branching", "self")
    models = {name: {"onnx": f"{name}.onnx"} for name in plain} | {
        "width": {"onnx": {"vision": "v.onnx", "policy": "narrow.onnx"}},
        "alone": {"onnx": {"vision": "v.onnx"}},
        "swapped": {"onnx": {"vision": "p.onnx", "policy": "v.onnx"}},
        "size": {"onnx": {"vision": "v.onnx", "policy": "p.onnx"}, "model_size": "1024x512"},
        "declared": {"onnx": "bare.onnx", "output_slices": {"plan": [0, 20]}},
        "contrary": {"onnx": "good.onnx", "output_slices": {"plan": [0, 20]}},
        "shaped": {"onnx": "dynamic.onnx", "input_shapes": {"x": [1, 5, 16]}},
        "misshaped": {"onnx": "dynamic.onnx", "input_shapes": {"x": [1, 5, 17]}},
        "misnamed": {"onnx": "dynamic.onnx", "input_shapes": {"z": [1, 5, 16]}},
        "absurd": {"onnx": "dynamic.onnx", "input_shapes": {"x": [10**6, 10**6, 16]}},
    }
    return kiln, kiln.registry(models).fail("metadata", "--continue")


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("op:network", "tinygrad lacks the operator Det, com.acme.Relu"),
        ("ranged:network", "the values of the input k decide a shape"),
        ("branching:network", "the values of the input flag decide a shape"),
        ("self:network", "an input named self"),
        ("code:network", "which could run code"),
        ("long:network", "the slice plan (0:25) reaches past the output, which has 24 values"),
        ("overlap:network", "the slices a and b overlap"),
        ("contrary:network", "differ from the registry's"),
        ("misshaped:network", "the file has [any, any, 16]"),
        ("absurd:network", "past the limit"),
        ("misnamed:family", "`input_shapes` names z"),
        ("width:family", "features 128 wide, but vision's hidden_state is 512"),
        ("alone:family", "a component is missing"),
        ("swapped:family", "check which file is which"),
        ("size:family", "set `model_size`"),
    ],
)
def test_the_preflight_refuses(preflight, task, words):
    kiln, result = preflight
    assert f"metadata:{task}" in result.failed
    assert words in " ".join(result.output.split())
    assert not (kiln.folder / "ran").exists()


def test_a_refused_model_is_never_compiled(preflight):
    assert preflight[0].fail("compile:width:vision").failed == {"metadata:width:family"}
    assert not list(preflight[0].build("width").glob("*_tinygrad.pkl"))


def test_metadata_is_as_the_file_or_the_registry_has_it(preflight):
    def metadata(model):
        return pickle.loads((preflight[0].build(model) / "network_metadata.pkl").read_bytes())

    assert metadata("good") == {
        "model_checkpoint": "run/700",
        "output_slices": {"a": slice(0, -4), "pad": slice(0, None)},
        "input_shapes": {"x": (1, 16)},
        "output_shapes": {"outputs": (1, 24)},
    }
    assert metadata("declared")["output_slices"] == {"plan": slice(0, 20)}
    assert metadata("dynamic")["output_shapes"] == {"y": (1, 1, 24)}
    assert metadata("shaped")["output_shapes"] == {"y": (1, 5, 24)}


BOUNDS = st.none() | st.integers(-12, 12)


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(st.dictionaries(st.sampled_from("abc"), st.builds(slice, BOUNDS, BOUNDS)), st.integers(2, 5))
def test_slices_are_accepted_just_when_they_are_distinct_parts_of_the_output(table, protocol):
    decoded = slices.decode(base64.encodebytes(pickle.dumps(table, protocol)).decode())
    interface = Interface({}, {"outputs": TensorSpec((1, 10), "float32")}, decoded)
    assert interface.output_slices == table
    covered = [list(range(10))[part] for part in table.values()]
    inside = all(abs(bound or 0) <= 10 for part in table.values() for bound in (part.start, part.stop))
    if inside and all(covered) and len({index for part in covered for index in part}) == sum(map(len, covered)):
        check_slices(interface)
    else:
        with pytest.raises(KilnError):
            check_slices(interface)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"),
        b"\x80\x04Nr\xff\xff\xff\x7f.",
        pickle.dumps([slice(0, 1)]),
        pickle.dumps({"a": slice(0, 4, 2)}),
        pickle.dumps({"a": slice("0", 4)}),
        pickle.dumps({"a": range(4)}),
        b"cbuiltins\neval\n(V1\ntR.",
    ],
)
def test_anything_but_a_table_of_slices_is_refused(data):
    with pytest.raises(KilnError, match="output_slices"):
        slices.decode(base64.b64encode(data).decode())
