"""Faults that show only after minutes of driving, or in one narrow situation. A changed graph plays the unit."""

import numpy as np
import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface, TensorSpec
from modelkiln_runtime.format.signature import network_signature
from stages.onnx_io import onnx_graph
from stages.reference import making
from stages.reference.branches import Branches
from stages.reference.expected import DECLARED, HALF
from stages.reference.network import Reference
from stages.validate import parity
from stages.validate.parity import ParityTolerance
from tests.support.small_onnx import write_graph

pytestmark = pytest.mark.slow
AVERAGE = """average (float16[1,4] x, float[1,4] state) => (float16[1,4] y, float[1,4] next_state)
<float keep = {0.9999}, float rate = {0.0001}> {
    y = Tanh(x)
    seen = Cast<to = 1>(y)
    step = Mul(seen, rate)
    kept = Mul(state, keep)
    next_state = Add(kept, step)
}"""
WINDOW = """window (float[1,2] lateral_control_params, float[1,2] traffic_convention) => (float[1,2] y)
<float kph = {3.6}, float low = {71}, float high = {75}, float half = {0.5}, float gain = {2}> {
    speed = Mul(lateral_control_params, kph)
    above = Greater(speed, low)
    below = Less(speed, high)
    inside = And(above, below)
    other = Mul(speed, gain)
    y = Where(inside, other, speed)
}"""
TWO_THINGS = WINDOW.replace(
    "inside = And(above, below)",
    "right = Less(traffic_convention, half)\nboth = And(above, below)\ninside = And(both, right)",
)
TIMER = """timer (int32[1] state) => (int32[1] y, int32[1] next_state)
<int32 one = {1}, int32 zero = {0}, int32 period = {6000}> {
    next_state = Add(state, one)
    rest = Mod(next_state, period)
    due = Equal(rest, zero)
    y = Where(due, one, zero)
}"""


def reference_of(folder, text):
    write_graph(folder / "model.onnx", text)
    return Reference(folder)


def expectations_of(folder, text):
    reference = reference_of(folder, text)
    graph = onnx_graph.read(folder).graph
    sides = (
        {x.name: TensorSpec(reference.declared[x.name].shape, onnx_graph.dtype_of(x)) for x in side}
        for side in (graph.input, graph.output)
    )
    interface, branches = Interface(*sides), Branches(reference)
    signature = network_signature("policy", interface)
    return making.for_network(reference, interface, signature, False, branches=branches), branches


@pytest.mark.parametrize("precision", [DECLARED, HALF])
@pytest.mark.parametrize(
    ("text", "sound", "faulty"),
    [
        (AVERAGE, "{0.9999}", "{1}"),
        (WINDOW, "gain = {2}", "gain = {3}"),
        (WINDOW, "{75}", "{80}"),
        (TWO_THINGS, "gain = {2}", "gain = {3}"),
        (TIMER, "{6000}", "{1904}"),
    ],
    ids=["a lost decay", "a narrow window", "a moved threshold", "two conditions", "a timer"],
)
def test_a_fault_that_a_few_frames_would_not_show_is_caught(tmp_path, text, sound, faulty, precision):
    expectations, branches = expectations_of(tmp_path / "sound", text)
    assert branches.untaken() == []
    parity.check(Reference(tmp_path / "sound"), {}, expectations, ParityTolerance(precision))
    unit = reference_of(tmp_path / "faulty", text.replace(sound, faulty))
    with pytest.raises(KilnError, match="parity: "):
        parity.check(unit, {}, expectations, ParityTolerance(precision))


@pytest.mark.parametrize("precision", [DECLARED, HALF])
def test_a_float32_state_that_passes_through_float16_is_caught(tmp_path, precision):
    expectations, sound = expectations_of(tmp_path, AVERAGE)[0], Reference(tmp_path)

    def unit(inputs):
        return {name: np.where(abs(x) < 1, x.clip(-1, 1).astype(np.float16), x) for name, x in sound(inputs).items()}

    with pytest.raises(KilnError, match="parity: next_state"):
        parity.check(unit, {}, expectations, ParityTolerance(precision))


def test_a_branch_that_no_car_can_take_is_named(tmp_path):
    branches = expectations_of(tmp_path, WINDOW.replace("{71}", "{900}"))[1]
    assert branches.untaken() == [
        "the true side of the Greater that gives above",
        "the true side of the And that gives inside",
    ]
