"""Faults that need a late count, a quiet road, a signal, or a camera's frame in some form."""

import ctypes
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tinygrad import Tensor
from tinygrad.device import Buffer

from modelkiln_runtime import loading
from modelkiln_runtime.check import basics, consumers, drive, meanings, replay
from modelkiln_runtime.check.route import Route
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.quantities import DISTRIBUTIONS
from modelkiln_runtime.format.signature import COMPUTE, Argument
from modelkiln_runtime.run import buffers, frames, models
from modelkiln_runtime.run.frames import FrameWarper
from modelkiln_runtime.run.unit import Unit
from modelkiln_runtime.verify import verify
from stages.export import contents
from stages.reference.inputs import Inputs
from tests.runtime.check.test_drive import averaging, under
from tests.stages.validate.test_shared_faults import drive_two_laps, shipped_and_route, wiring_of  # noqa: F401

pytestmark = pytest.mark.slow
SEEN = "flat = Flatten<axis = 0>(new_img) pixels = Cast<to = 1>(flat) seen = Mul(pixels, rate)"
CYCLE = f"""cycle (uint8[2,6,4,8] new_img, int32[1] state_count) => (float[1,384] outputs, int32[1] next_state_count)
        <int32 one = {{1}}, int32 period = {{301}}> {{ {SEEN}
    phase = Mod(state_count, period)
    gain = Cast<to = 1>(phase)
    outputs = Mul(seen, gain)
    next_state_count = Add(state_count, one)
}}"""
MOTION = f"""motion (uint8[2,6,4,8] new_img, float[1,384] state_last)
        => (float[1,384] outputs, float[1,384] next_state_last) <float third = {{0.33}}> {{ {SEEN}
    next_state_last = Mul(seen, third)
    change = Sub(next_state_last, state_last)
    narrow = Cast<to = 10>(change)
    outputs = Cast<to = 1>(narrow)
}}"""
SPEEDS = f"""speeds (uint8[2,6,4,8] new_img, float[1,1] sim_speed, float[1,16] state_speeds)
        => (float[1,16] outputs, float[1,16] next_state_speeds) <int64[1] one = {{1}}, int64[1] end = {{16}}> {{ {SEEN}
    older = Slice(state_speeds, one, end, one)
    next_state_speeds = Concat<axis = 1>(older, sim_speed)
    mean = ReduceMean(next_state_speeds)
    outputs = Sub(next_state_speeds, mean)
}}"""
KEEPING = f"""keeping (uint8[2,6,4,8] new_img, uint8[2,6,4,8] state_img)
        => (float[1,384] outputs, uint8[2,6,4,8] next_state_img) {{ {SEEN}
    old = Flatten<axis = 0>(state_img)
    earlier = Cast<to = 1>(old)
    outputs = Sub(seen, earlier)
    next_state_img = Identity(new_img)
}}"""
ODOMETER = f"""odometer (uint8[2,6,4,8] new_img, float[1,1] sim_speed, float[1,1] state_way)
        => (float[1,384] outputs, float[1,1] next_state_way) {{ {SEEN}
    next_state_way = Add(state_way, sim_speed)
    outputs = Mul(seen, next_state_way)
}}"""
GLARE = """glare (uint8[2,6,4,8] new_img, float[1,384] state_mean)
        => (float[1,384] outputs, float[1,384] next_state_mean) <float most = {200}, float share = {0.02}> {
    flat = Flatten<axis = 0>(new_img) pixels = Cast<to = 1>(flat)
    change = Sub(pixels, state_mean)
    step = Mul(change, share)
    next_state_mean = Add(state_mean, step)
    outputs = Min(next_state_mean, most)
}"""
OPERATOR = """
from tinygrad.nn.onnx import OnnxRunner as _Runner
def _select(self, name, *more, sound=_Runner._select_op):
    operator = sound(self, name, *more)
    return (lambda a, b, **named: {}) if name == {!r} else operator
_Runner._select_op = _select
"""


@pytest.mark.parametrize(
    ("graph", "operator", "faulty", "leg"),
    [
        (CYCLE, "Mod", "operator(a, b) * ((operator(a, b) != 137) | (a < 65536))", "a drive after two hours"),
        (MOTION, "Sub", "(a.half().contiguous() - b.half().contiguous()).float()", "a quiet drive"),
    ],
    ids=["one phase of a late count", "a difference of rounded values"],
)
def test_a_fault_that_only_a_leg_of_its_own_shows_is_caught(kiln, graph, operator, faulty, leg):
    entries = {"m": averaging(kiln, graph)}
    under(kiln, "", entries).run("validate:m")
    (kiln.folder / "fork").rename(kiln.folder / "sound")
    result = under(kiln, OPERATOR.format(faulty, operator), entries).fail("--continue", "validate:m")
    assert result.failed == {"validate:m:drive"} and f"of {leg}" in " ".join(result.output.split())


def test_a_queue_of_speeds_is_judged_once_it_is_full_of_nearly_equal_ones(kiln):
    kiln.registry({"m": averaging(kiln, SPEEDS)}).run("validate:m:drive")
    leg = Route.read(kiln.build("m") / "expected/route.npz").legs[-1]
    speeds = leg.given["sim_speed"]
    assert leg.length == len(speeds) > 16 and 0 < np.ptp(speeds) < speeds.mean() / 100


def test_a_signed_count_is_tried_below_zero():
    arguments = {f"state_{dtype}": Argument((1,), dtype, COMPUTE) for dtype in ("int32", "uint32")}
    samples = Inputs(arguments, states=arguments).samples()
    assert -1 in [each.inputs["state_int32"] for each in samples]
    assert max(each.inputs["state_uint32"] for each in samples) < 1 << 21


def test_a_count_that_the_registry_bounds_begins_at_zero(kiln):
    entry = averaging(kiln, CYCLE)
    kiln.registry({"free": entry, "bound": entry | {"input_ranges": {"state_count": [0, 1000]}}})
    kiln.run("reference:*:drive")
    free, bound = (Route.read(kiln.build(name) / "expected/route.npz").legs[-1] for name in ("free", "bound"))
    assert free.begins["state_count"] > 100_000 and bound.begins["state_count"] == 0


def test_a_picture_that_is_kept_unchanged_as_a_state_builds(kiln):
    under(kiln, "", {"m": averaging(kiln, KEEPING)}).run()
    assert "parity" in kiln.manifest("m")["units"]["supercombo"]["checks"]["passed"]


def test_a_wait_that_a_signal_ends_early_is_caught(drive_two_laps, monkeypatch):  # noqa: F811
    def step(self, moment, sound=consumers._Fork.step):
        is_early = ctypes.CDLL(None).usleep(10_000) < 0
        return {name: each + is_early for name, each in sound(self, moment).items()}

    monkeypatch.setattr(consumers._Fork, "step", step)
    with pytest.raises(KilnError, match="the same drive gives other outputs"):
        drive_two_laps("split")
    assert signal.getsignal(signal.SIGALRM) == signal.SIG_DFL and not any(signal.getitimer(signal.ITIMER_REAL))


def test_a_caller_s_own_alarm_is_left_alone():
    signal.alarm(100)
    with replay.interrupted():
        pass
    assert signal.alarm(0) > 90


@pytest.mark.parametrize("form", [Tensor, memoryview])
def test_a_runtime_that_keeps_the_first_frame_of_one_form_is_caught(drive_two_laps, monkeypatch, form):  # noqa: F811
    first = {}

    def checked(self, name, frame, sound=FrameWarper._checked):
        return sound(self, name, first.setdefault(name, frame) if isinstance(frame, form) else frame)

    monkeypatch.setattr(FrameWarper, "_checked", checked)
    with pytest.raises(KilnError, match=r"(warp|replay): "):
        drive_two_laps("split")


def test_a_runtime_that_takes_a_refilled_buffer_for_the_last_frame_is_caught(drive_two_laps, monkeypatch):  # noqa: F811
    last = {}

    def checked(self, name, frame, sound=FrameWarper._checked):
        if isinstance(frame, np.ndarray) and last.get(name, [None])[0] is not frame:
            last[name] = frame, frame.copy()
        return sound(self, name, last[name][1] if isinstance(frame, np.ndarray) else frame)

    monkeypatch.setattr(FrameWarper, "_checked", checked)
    with pytest.raises(KilnError, match=r"(warp|replay): "):
        drive_two_laps("split")


def test_a_model_that_load_wires_wrongly_is_caught(drive_two_laps, monkeypatch):  # noqa: F811
    monkeypatch.setattr(models, "wire", lambda *given, sound=models.wire: sound(*given[:2], 2))
    with pytest.raises(KilnError, match="the same drive gives other outputs"):
        drive_two_laps("split")


def test_a_distribution_whose_axes_change_places_is_caught(monkeypatch):
    interfaces = wiring_of("supercombo").interfaces
    raw = {"supercombo": np.zeros(interfaces["supercombo"].width, np.float32)}
    meanings.check_parsing(interfaces, raw, models.OutputParser(interfaces)(raw))
    monkeypatch.setitem(DISTRIBUTIONS, "lead", (3, 4, 6))
    with pytest.raises(KilnError, match="another lead"):
        meanings.check_parsing(interfaces, raw, models.OutputParser(interfaces)(raw))


def test_a_jit_that_takes_two_views_of_one_buffer_for_one_input_is_caught(drive_two_laps, monkeypatch):  # noqa: F811
    def call(self, tensors=None, sound=Unit.call):
        given = dict(tensors or {})
        if given.keys() == {"frame", "big_frame"} and np.array_equal(*(each.numpy() for each in given.values())):
            del given["frame"]
        return sound(self, given)

    monkeypatch.setattr(Unit, "call", call)
    with pytest.raises(KilnError, match="both views share one camera's buffer"):
        drive_two_laps("split")


@pytest.mark.parametrize(("key", "wrong"), [("nv12", (1344, 760, 768, 1408, 384)), ("frame_copy_size", 1344 * 1140)])
def test_a_wrong_layout_of_a_camera_s_frame_is_caught(key, wrong):
    camera = 1344, 760
    subject = SimpleNamespace(wiring=wiring_of("supercombo"), behavior_version=None, cameras=[camera])
    content = {"nv12": {camera: (1344, 760, 1408, 768, 384)}, "frame_copy_size": {camera: 1408 * 1152}}
    contents.check_facts(content, subject, "m.pkl")
    with pytest.raises(KilnError, match=f"has a `{key}` of"):
        contents.check_facts(content | {key: {camera: wrong}}, subject, "m.pkl")


def test_a_jit_that_refuses_two_views_of_one_buffer_is_caught(drive_two_laps, monkeypatch):  # noqa: F811
    def call(self, tensors=None, sound=Unit.call):
        if len(tensors or ()) == 2 and np.shares_memory(*map(buffers.window_on, tensors.values())):
            raise RuntimeError("duplicate inputs")
        return sound(self, tensors)

    monkeypatch.setattr(Unit, "call", call)
    with pytest.raises(KilnError, match=r"refuses one camera's buffer for both views \(.*duplicate inputs"):
        drive_two_laps("split")


def test_a_fork_s_frames_come_in_memory_that_tinygrad_did_not_allocate(drive_two_laps, monkeypatch):  # noqa: F811
    def call(self, tensors=None, sound=Unit.call):
        """Reads the first frame's buffer again whenever the new one is a camera's."""
        if "frame" in self.slots and not tensors and getattr(self.slots["frame"]._buffer.options, "external_ptr", 0):
            tensors = {"frame": vars(self).setdefault("bound", self.slots["frame"].tensor)}
        return sound(self, tensors)

    monkeypatch.setattr(Unit, "call", call)
    with pytest.raises(KilnError, match="the same drive gives other outputs"):
        drive_two_laps("split")


@pytest.mark.parametrize(
    ("sound", "faulty"),
    [
        ("{name: buffers.read(tensor) for name, tensor in", "{name: unit.peek(name, tensor) for name, tensor in"),
        ("unit.call(buffers.distinct(tensors))", "unit.call()"),
        (
            "unit.write(arguments.checked(inputs, others, self._zeros))",
            "unit.write({k: v for k, v in inputs.items() if vars(self).get(k) is not v}); vars(self).update(inputs)",
        ),
    ],
    ids=["lends its result", "drops a tensor", "skips a known array"],
)
def test_a_fault_in_the_runtime_s_run_is_caught(kiln, tmp_path, sound, faulty):
    source = kiln.own_code(tmp_path / "code").code / "modelkiln_runtime/run/models.py"
    source.write_text(source.read_text().replace(sound, faulty, 1))
    kiln.registry({"m": {"onnx": {"synthetic": "dmonitoring"}}})
    assert "the runtime's `run` gives other outputs" in kiln.fail("validate:m:dmonitoring").output


@pytest.fixture
def drive_short(echoes, monkeypatch, plain_tinygrad):
    def run(name, **changes):
        shipped, route = shipped_and_route(echoes, name)
        return drive.drive(replace(shipped, **changes), route)

    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    return run


@pytest.mark.parametrize("entry", range(9))
def test_a_runtime_that_takes_an_entry_of_the_matrix_for_a_constant_is_caught(drive_short, monkeypatch, entry):
    def matrix(name, value, sound=frames._matrix):
        (changed := sound(name, value).copy()).flat[entry] = np.eye(3).flat[entry]
        return changed

    monkeypatch.setattr(frames, "_matrix", matrix)
    with pytest.raises(KilnError, match="warp: on frame"):
        drive_short("split")


def test_a_runtime_that_takes_a_nearly_equal_frame_for_the_last_is_caught(drive_short, monkeypatch):
    def checked(self, name, frame, sound=FrameWarper._checked):
        new = sound(self, name, frame)
        new = new.numpy() if isinstance(new, Tensor) else new.copy()
        if name not in last or (last[name] != new).sum() > 6:
            last[name] = new
        return last[name]

    last = {}
    monkeypatch.setattr(FrameWarper, "_checked", checked)
    with pytest.raises(KilnError, match="warp: on frame 2"):
        drive_short("split")


def test_a_result_that_the_next_step_overwrites_is_caught(drive_short, monkeypatch):
    def parse(self, raw, sound=models.OutputParser.__call__):
        vars(self).setdefault("result", {}).update(sound(self, raw))
        return self.result

    monkeypatch.setattr(meanings, "_meanings", lambda name, values, _: [(name, values)])  # an echo's have none
    drive_short("split")
    monkeypatch.setattr(models.OutputParser, "__call__", parse)
    with pytest.raises(KilnError, match="parsing: "):
        drive_short("split")


def test_a_buffer_that_is_read_too_early_is_caught(drive_short, monkeypatch):
    def numpy(self, sound=Buffer.numpy):
        late, earlier[self] = earlier.get(self, now := sound(self).copy()), now
        return late

    earlier = {}
    monkeypatch.setattr(Tensor, "numpy", buffers.read)
    drive_short("split", manifest=None)
    monkeypatch.setattr(Buffer, "numpy", numpy)
    with pytest.raises(KilnError, match="parity: "):
        drive_short("split", manifest=None)


def test_a_slow_model_s_reset_is_tried(drive_two_laps, monkeypatch):  # noqa: F811
    def reset(self, sound=models.DrivingModel.reset):
        queues = vars(self).get("_queues")
        sound(self)
        self._queues = queues or self._queues

    monkeypatch.setattr(models.DrivingModel, "reset", reset)
    with pytest.raises(KilnError, match="after 36 frames, the same drive gives other outputs"):
        drive_two_laps("split")


def test_a_distance_is_driven_from_two_hours_on(kiln):
    kiln.registry({"m": averaging(kiln, ODOMETER)}).run("validate:m:drive")
    assert Route.read(kiln.build("m") / "expected/route.npz").legs[-1].begins["state_way"] > 1e6


@pytest.mark.parametrize("unit", ["supercombo", "step"])
def test_a_fault_that_needs_a_long_bright_scene_is_caught(kiln, unit):
    entries = {"m": averaging(kiln, GLARE) | {"fused": True}}
    result = under(kiln, OPERATOR.format("operator(a, b) - (a > 220) * 50.0", "Min"), entries).fail(
        f"validate:m:{unit}"
    )
    assert "held for 384 frames" in " ".join(result.output.split())


@pytest.mark.parametrize("name", ["split_fused", "stateful"])
def test_a_load_that_leaves_the_selftest_s_values_in_the_history_is_caught(echoes, monkeypatch, plain_tinygrad, name):
    def model_of(manifest, units, *more, sound=loading.model_of):
        for unit in (model := sound(manifest, units, *more))._stepped.values():
            unit.selftest()
        return model

    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    monkeypatch.setattr(basics, "repeat", lambda *_: ([], None))
    monkeypatch.setattr(drive, "drive_long", lambda *_, **named: 0)
    assert not verify(echoes.release(name)).problems
    monkeypatch.setattr(loading, "model_of", model_of)
    assert "the model that `load` gives has other outputs" in verify(echoes.release(name)).problems[0]


def test_a_call_that_spoils_an_input_is_caught(kiln):
    spoiling = """
_Jit = type(TinyJit(lambda: None))
def _call(self, *given, sound=_Jit.__call__, **named):
  result = sound(self, *given, **named)
  Device["CPU"].synchronize()
  if self.fxn is None and "calib" in named: named["calib"].uop.base.buffer._buf[...] = 0
  return result
_Jit.__call__ = _call
"""
    result = under(kiln, spoiling, {"m": {"onnx": {"synthetic": "dmonitoring"}}}).fail("validate:m:dmonitoring")
    assert "a call changes its input calib" in result.output
