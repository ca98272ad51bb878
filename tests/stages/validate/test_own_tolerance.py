"""A model's own tolerance loosens what it names, and never lets steering pass unchecked."""

from dataclasses import replace

import numpy as np
import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import manifest
from modelkiln_runtime.format.interface import Interface, TensorSpec
from modelkiln_runtime.format.toolchain import Toolchain
from stages.protocol.validate import Margins, OwnTolerance
from stages.reference.expected import DECLARED, Expected
from stages.synthetic.builder import writing
from stages.synthetic.wiring import write_outputs
from stages.validate import parity
from tests.support.echo_models import echo_blueprint
from tests.support.small_onnx import write_dense, write_graph

SLICES = {"plan": (0, 990), "lead": (990, 1134), "lane_lines": (1134, 1662)}
INTERFACE = Interface({}, {"outputs": TensorSpec((1, 1662), "float32")}, SLICES)
YAW_RATES, FIVE_CM = slice(14, 495, 15), Margins(atol=0.05)
RIGHT = np.ones((1, 1662), np.float32)
RIGHT[0, YAW_RATES] = 0.01


class Judge:
    def __init__(self, output="outputs", **own):
        self.output, self.sliced = output, {output: INTERFACE}
        tools = Toolchain("", "CPU", "CPU", "", "", {}, {})
        self.tolerance = parity.ParityTolerance.of(tools, OwnTolerance(**own), self.sliced)
        self.samples = [Expected("a road", {}, {output: RIGHT}, {DECLARED: {output: RIGHT / 1000}})]

    def passes(self, places, error):
        outputs = RIGHT.copy()
        outputs[0, places] += error
        try:
            parity.compare(self.sliced, [{self.output: outputs}], self.samples, self.tolerance)
        except KilnError:
            return False
        return True

    def unchecked(self):
        return parity.too_noisy(self.sliced, self.samples, self.tolerance)


@pytest.mark.parametrize("output", ["outputs", "policy"])
def test_one_for_the_whole_model_spares_the_controls(output):
    judge = Judge(output, whole=FIVE_CM, driving=True)
    assert judge.passes(1200, 0.04) and not judge.passes(1200, 0.1)
    assert not judge.passes(YAW_RATES, -0.02) and not judge.passes(1000, 0.04)
    assert judge.unchecked() == []
    assert judge.tolerance.overrides == {"atol": 0.05, "rtol": 0.01, manifest.SPARES_CONTROLS: 1}


def test_it_still_tightens_them_and_loosens_all_of_a_plain_network():
    assert not Judge(whole=Margins(0, 0), driving=True).passes(0, 1e-4)
    assert Judge(whole=FIVE_CM).passes(YAW_RATES, -0.02)


@pytest.mark.parametrize("output", ["outputs", "policy"])
def test_one_for_a_slice_loosens_only_that(output):
    judge = Judge(output, slices={"lead": FIVE_CM}, driving=True)
    assert judge.passes(1000, 0.04) and not judge.passes(1000, 0.1)
    assert not judge.passes(0, 0.04) and not judge.passes(1200, 0.04)
    assert judge.unchecked() == []
    assert judge.tolerance.overrides == {"lead.atol": 0.05, "lead.rtol": 0.01}


def test_one_that_would_let_mirrored_steering_through_leaves_it_unchecked():
    assert Judge(slices={"plan": FIVE_CM}, driving=True).unchecked() == ["plan (yaw rate)"]


def test_a_slice_that_the_model_lacks_is_refused(kiln):
    write_dense(kiln.folder / "m.onnx", slices={"plan": slice(0, 20), "lead": slice(20, 24)})
    result = kiln.registry({"m": {"onnx": "m.onnx", "tolerance": {"leads": {"atol": 1}}}}).fail("metadata")
    assert "`tolerance` names leads, but the model gives plan, lead" in " ".join(result.output.split())


def test_a_release_says_what_it_left_unchecked_and_that_only_zeros_upset_its_pose(kiln):
    text = """g (uint8[1,12,2,2] img) => (float[1,13] outputs) {
        wide = Cast<to = 1>(img)  flat = Flatten(wide)  seen = MatMul(flat, w)
        most = ReduceMax(flat)  lit = Min(most, one)  dark = Sub(one, lit)  wild = Mul(dark, speed)
        outputs = Add(seen, wild) }"""
    weights = {"w": np.full((48, 13), 1e-5, "f"), "one": np.float32(1), "speed": 300 * np.eye(1, 13, dtype="f")}
    write_graph(kiln.folder / "m.onnx", text, weights, {"pose": slice(0, 12), "desired_curvature": slice(12, 13)})
    entry = {"onnx": {"supercombo": "m.onnx"}, "model_size": "4x4", "cameras": []}
    result = kiln.registry({"m": entry | {"tolerance": {"rtol": 5, "desired_curvature": {"atol": 1}}}}).run()
    assert "but not on zeros" in " ".join(result.output.split())
    record = manifest.parse((kiln.release("m") / manifest.NAME).read_bytes(), "m")
    checks = record.units["supercombo"].checks
    assert manifest.unchecked_controls(record) == ["desired_curvature"]
    assert "pose" in checks.passed and "parity" not in checks.passed
    assert "has the norm 300" in checks.not_made["pose with all inputs zero"]


@pytest.mark.slow
@pytest.mark.parametrize("form", [1, 3])
def test_an_export_for_iqpilot_is_refused_if_zeros_upset_its_pose(kiln, form):
    models = {}
    for name, speed in (("sound", 100), ("wild", 300)):
        blueprint = replace(
            echo_blueprint("supercombo", "supercombo"), slices={"pose": (0, 12), "hidden_state": (12, 16)}
        )
        with writing(
            kiln.folder / f"{name}.onnx", replace(blueprint, outputs={"outputs": ((1, 16), "float32")})
        ) as graph:
            pixels = graph.cast(graph.reshape(graph.inputs["img"], 1, -1))
            lit = graph.op("Min", graph.op("ReduceMax", pixels, shape=(1, 1)), graph.constant([1]))
            wild = graph.op("Mul", graph.constant(speed * np.eye(1, 16)), graph.op("Sub", graph.constant([[1]]), lit))
            write_outputs(
                graph, graph.op("Add", graph.op("Mul", graph.cut(pixels, 1, 0, 16), graph.constant([1e-3])), wild)
            )
        entry = {"onnx": {"supercombo": f"{name}.onnx"}, "model_size": "16x8", "cameras": ["64x48"]}
        models[name] = entry | {"exports": {"iq_egpu": {"format": form}}}
    assert kiln.registry(models).fail("--continue", "export").failed == {"validate:wild:export_iq_egpu"}
    assert "the norm 300, and the limit is 200. The fork" in kiln.receipt("validate:wild:export_iq_egpu")["failure"]
