"""Faults in parts of a network that its own weights leave off, planted in a copy of tinygrad."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from stages.prepare.outline import outline
from stages.reference.expected import HALF
from stages.reference.inputs import Sample
from stages.reference.network import Reference
from stages.reference.tolerance import expect
from stages.synthetic.build import write_model
from stages.twin.weights import write_live
from tests.support.devices import HERE
from tests.support.echo_releases import variant
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import TINY
from tests.support.sleeping_models import GRAPHS, PICTURE, SCALED, write_sleeping
from tests.support.small_onnx import write_graph

# Each fault knows its layer by a width that no other has.
PLANTED = """
import traceback as _traceback

def _stuck(value, channel):
  keep = Tensor([float(index != channel) for index in range(value.shape[1])], device=value.device)
  return value * keep.reshape(1, -1, *[1] * (value.ndim - 2)).cast(value.dtype)

def _relu(self):
  in_an_export = any(frame.name == "step" for frame in _traceback.extract_stack())
  is_hit = self.ndim == 4 and self.shape[1] == 11 or self.shape == (1, 16) and in_an_export
  return _stuck(_sound_relu(self), 5) if is_hit else _sound_relu(self)

def _dot(self, other, *more, **named):
  if other.shape == (23, 16): return _sound_dot(self[..., :-4], other[:-4], *more, **named)
  return _sound_dot(self, other, *more, **named) * (-1 if other.shape == (192, 19) else 1)

_sound_relu, _sound_dot = Tensor.relu, Tensor.dot
Tensor.relu, Tensor.dot = _relu, _dot
"""


def sleeping(kiln, *kinds, seed=0):
    return {kind: {"onnx": str(write_sleeping(kiln.folder / f"{kind}{seed}.onnx", kind, seed))} for kind in kinds}


def with_a_dead_unit(kiln, family, export, **shapes):
    """A small driving model, in whose trunk unit 5 never fires."""
    path, blueprint = kiln.folder / "supercombo.onnx", variant(family, **shapes)["supercombo"]
    states = {f"next_{name}": port for name, port in blueprint.inputs.items() if name.startswith("state_")}
    write_model(path, replace(blueprint, outputs=blueprint.outputs | states), 0)
    model = onnx.load(path)
    trunk = [node for node in model.graph.node if node.op_type == "Softsign"][-1]
    trunk.op_type, layer = "Relu", next(node for node in model.graph.node if node.output == trunk.input)
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == layer.input[2])
    bias.raw_data = np.where(np.arange(16) == 5, -500, numpy_helper.to_array(bias)).astype(np.float16).tobytes()
    onnx.save(model, path)
    return {"onnx": {"supercombo": str(path)}, "model_size": "16x8", "cameras": ["128x64"], "exports": [export]}


def checks_of(kiln, model):
    return kiln.manifest(model)["units"]["network"]["checks"]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return {"cpu": {"tinygrad": str(vendor_tinygrad(tmp_path_factory.mktemp("faulty"), PLANTED))}}


@pytest.mark.slow
def test_only_the_twin_catches_a_fault_in_a_part_that_is_off(kiln, faulty):
    result = kiln.registry(sleeping(kiln, *GRAPHS), targets=faulty).fail("--continue")
    assert result.failed == {f"validate:{kind}:twin" for kind in GRAPHS}, result.output
    assert "twin: network fails with live weights: parity: outputs[" in result.output
    assert not any(kiln.release(kind).exists() for kind in GRAPHS)


@pytest.mark.slow
def test_the_twin_needs_no_relinking(kiln, faulty):
    plain = {"optimize": False, "env": {"MODELKILN_WITHOUT": "relinking"}}
    kiln.registry(sleeping(kiln, "biasless"), targets={"cpu": faulty["cpu"] | plain})
    assert kiln.fail().failed == {"validate:biasless:twin"}
    assert "relinked" not in kiln.log("validate:biasless:twin").read_text()


@pytest.mark.slow
def test_the_twin_runs_an_exports_own_kernels(kiln, faulty):
    entry = with_a_dead_unit(kiln, "supercombo", "sunnypilot", img=(1, 12, 4, 8), big_img=(1, 12, 4, 8))
    result = kiln.registry({"m": entry}, targets=faulty).fail()
    assert result.failed == {"validate:m:twin"} and "twin: export_sunnypilot" in result.output, result.output


@pytest.mark.slow
def test_an_honest_export_with_states_passes_here_and_on_its_device(kiln):
    entry = with_a_dead_unit(kiln, "stateful", "openpilot", new_img=(2, 6, 4, 8), state_img_q=(2, 5, 6, 4, 8))
    kiln.registry({"m": entry | {"exports_only": True}}, target="here", targets={"here": HERE}).run()
    kiln.run("verify", "--require-device")
    units = kiln.manifest("m", "here")["exports"]["openpilot"]["units"].values()
    assert ["twin" in unit["checks"]["passed"] for unit in units].count(True) == 1


@pytest.mark.slow
def test_honest_builds_pass_and_one_twin_serves_an_architecture(kiln):
    first = kiln.registry(sleeping(kiln, *GRAPHS)).run()
    assert all("twin" in checks_of(kiln, kind)["passed"] for kind in GRAPHS)
    assert "relinked" in kiln.log("validate:gate:twin").read_text() or "validate:gate:twin" in first.restored
    coverage = {kind: kiln.manifest(kind)["coverage"]["network"] for kind in GRAPHS}
    assert all(each["channels_on"] < each["channels"] or each["unreached"] for each in coverage.values())
    assert coverage["gate"]["unreached"][0] == "the MatMul that gives road"
    assert "Nothing reaches the MatMul that gives road" in kiln.run("report", "--markdown").output

    others = {f"other_{kind}": entry for kind, entry in sleeping(kiln, "transformer", seed=1).items()}
    restored = kiln.registry(others).run().restored
    assert {"reference:other_transformer:twin", "validate:other_transformer:twin"} <= restored


def test_a_residual_stream_does_not_drown_its_last_branch(tmp_path):
    """If every branch had a deviation of 1, losing the last of these 30 would move the output by under a fifth."""
    blocks = "".join(f"b{n} = MatMul(s{n}, w{n}) s{n + 1} = Add(s{n}, b{n}) " for n in range(30))
    weights = {f"w{n}": np.ones((64, 64), "f") for n in range(30)}
    path = write_graph(tmp_path / "m.onnx", f"m (float[1,64] s0) => (float[1,64] s30) {{ {blocks} }}", weights)
    samples = [{"s0": row} for row in np.random.default_rng(0).normal(size=(8, 1, 64)).astype("f")]
    write_live(outline(onnx.load(path), tmp_path, "digest"), samples, tmp_path / "twin")
    twin = onnx.load(tmp_path / "twin/model.onnx")
    sound = Reference(tmp_path / "twin")(samples[0])["s30"]
    twin.graph.node[-1].CopyFrom(onnx.helper.make_node("Identity", twin.graph.node[-1].input[:1], ["s30"]))
    assert np.std(Reference(tmp_path / "twin", twin)(samples[0])["s30"] - sound) > 0.25 * np.std(sound)


def twin_of(tmp_path, text, **shapes):
    """Returns the twin of a graph whose input is 64 values, and the samples that it was made for."""
    path = write_graph(tmp_path / "m.onnx", text, {name: np.full(shape, 2, "f") for name, shape in shapes.items()})
    samples = [{"x": row} for row in np.random.default_rng(0).normal(size=(8, 1, 64)).astype("f")]
    write_live(outline(onnx.load(path), tmp_path, "digest"), samples, tmp_path / "twin")
    return onnx.load(tmp_path / "twin/model.onnx"), samples


def test_one_stuck_unit_of_a_wide_layer_shows_after_many_layers_of_float16(tmp_path):
    deep = "".join(f"g{n} = Gemm(r{n}, w{n}, b{n}) r{n + 1} = Relu(g{n}) " for n in range(16))
    shapes = {f"{name}{n}": shape for n in range(16) for name, shape in (("w", (64, 64)), ("b", 64))}
    text = f"""m (float[1,64] x) => (float[1,256] y, float[1,2048] units) {{
        r0 = Identity(x) {deep} h = Gemm(r16, up, b) units = Relu(h) y = MatMul(units, down) }}"""
    twin, samples = twin_of(tmp_path, text, **shapes, up=(64, 2048), b=2048, down=(2048, 256))
    down = numpy_helper.to_array(twin.graph.initializer[-1])
    made = expect(Reference(tmp_path / "twin"), [Sample("", each) for each in samples], [HALF])
    effects = [np.abs(each.outputs["units"].T * down / each.allowed[HALF]["y"]).max(1) for each in made]
    assert np.max(effects, axis=0).min() > 1


def test_no_unit_of_a_narrow_head_cancels_on_its_way_to_one_value(tmp_path):
    text = """m (float[1,64] x) => (float[1,1] y) {
        a = Gemm(x, w1, b1) b = Gemm(a, w2, b2) c = Gemm(b, w3, b3) y = Gemm(c, w4, b4) }"""
    twin, _ = twin_of(tmp_path, text, w1=(64, 48), w2=(48, 32), w3=(32, 24), w4=(24, 1), b1=48, b2=32, b3=24, b4=1)
    effects = np.abs(np.linalg.multi_dot([numpy_helper.to_array(each) for each in twin.graph.initializer[2::2]]))
    assert effects.min() > 0.25 * np.median(effects)


def test_a_long_row_of_gates_does_not_drown_the_outputs(tmp_path):
    block = "g{0} = Gemm(r{0}, w{0}, b{0}) s{0} = Sigmoid(g{0}) m{0} = Mul(r{0}, s{0}) r{1} = MatMul(m{0}, v{0}) "
    shapes = {f"{name}{n}": (64,) * rank for n in range(20) for name, rank in (("w", 2), ("b", 1), ("v", 2))}
    blocks = "".join(block.format(n, n + 1) for n in range(20))
    _, samples = twin_of(tmp_path, f"m (float[1,64] x) => (float[1,64] r20) {{ r0 = Identity(x) {blocks} }}", **shapes)
    made = expect(Reference(tmp_path / "twin"), [Sample("", each) for each in samples], [HALF])
    assert np.median([each.allowed[HALF]["r20"] for each in made]) < 0.08


@pytest.mark.parametrize(
    "layer",
    ["h = Gemm(x, w, b)", "p = MatMul(x, w) h = Add(p, b)", "p = MatMul(x, w) h = BatchNormalization(p, g, b, m, v)"],
)
def test_every_channel_of_an_activation_is_cut_somewhere_and_some_go_far(tmp_path, layer):
    text = f"m (float[1,64] x) => (float[1,40] y, float[1,40] h) {{ {layer} y = Relu(h) }}"
    _, samples = twin_of(tmp_path, text, w=(64, 40), b=40, g=40, m=40, v=40)
    values = np.vstack([each["h"] for each in map(Reference(tmp_path / "twin"), samples)])
    assert values.min(0).max() < -0.2 and values.max(0).min() > 0.5 and 12 < values.max() < 20


@pytest.mark.parametrize(("activation", "threshold"), [("Sigmoid", 0.95), ("Identity", -30)])
def test_a_comparison_that_only_a_layer_can_turn_takes_both_sides(tmp_path, activation, threshold):
    text = f"""m (float[1,64] x) => (bool[1,1] y) <float limit = {{{threshold}}}> {{
        h = Gemm(x, w, b) a = {activation}(h) y = Greater(a, limit) }}"""
    _, samples = twin_of(tmp_path, text, w=(64, 1), b=1)
    assert {each["y"].item() for each in map(Reference(tmp_path / "twin"), samples)} == {False, True}


@pytest.mark.parametrize("node", ["Mul(x, g)", "LayerNormalization(x, g)", "BatchNormalization(x, g, b, m, v)"])
def test_gains_have_both_signs(tmp_path, node):
    twin, _ = twin_of(tmp_path, f"m (float[1,64] x) => (float[1,64] y) {{ y = {node} }}", g=64, b=64, m=64, v=64)
    assert set(np.sign(numpy_helper.to_array(twin.graph.initializer[0]))) == {-1, 1}


def test_a_model_that_is_all_on_gets_no_twin(kiln):
    kiln.registry({"m": TINY}).run()
    coverage, checks = kiln.manifest("m")["coverage"]["network"], checks_of(kiln, "m")
    assert (
        (coverage["channels_on"], coverage["layers_reached"]) == (coverage["channels"], coverage["layers"]) == (16, 2)
    )
    assert "twin" not in (*checks["passed"], *checks["not_made"])
    assert [path.name for path in (kiln.build("m") / "twin").iterdir()] == ["verdict.json"]


@pytest.mark.slow
def test_the_manifest_says_why_there_is_no_twin(kiln):
    """Its own weights keep the logarithm's argument positive, and random ones do not."""
    text = f"""{PICTURE} {{ {SCALED} a = Conv(x, dark_11_3_3_3) b = Relu(a) d = Flatten(b) e = MatMul(d, w_396_8)
        f = Sub(e, shut_8) g = Max(f, e) outputs = Log(g) }}"""
    path = write_sleeping(kiln.folder / "m.onnx", "logarithm", text=text)
    kiln.registry({"m": {"onnx": str(path)}}).run()
    assert "NaN" in checks_of(kiln, "m")["not_made"]["twin"] and "twin" not in checks_of(kiln, "m")["passed"]
