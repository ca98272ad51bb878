"""Faults that only a drive shows, each planted in a copy of tinygrad."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tinygrad

from benchmarks.back_end_faults import write_pictures
from benchmarks.sleeping import write_sleeping
from benchmarks.tinygrad_faults import FAULTS
from modelkiln_runtime.check import drive
from modelkiln_runtime.check.route import Route
from modelkiln_runtime.check.warp_reference import Painter, spanning, wrong_monitoring_pixels
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.devices import Dev
from stages.protocol.validate import Excerpt
from tests.support.exporting import echo_entry
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import TINY, Kiln
from tests.support.layouts import entry_of
from tests.support.small_onnx import write_graph

AVERAGING = """averaging (uint8[2,6,4,8] new_img, float16[1,384] state_mean)
        => (float[1,384] outputs, float16[1,384] next_state_mean) {
    flat = Flatten<axis = 0>(new_img)
    pixels = Cast<to = 1>(flat)
    mean = Cast<to = 1>(state_mean)
    apart = Sub(pixels, mean)
    move = Mul(apart, rate)
    outputs = Add(mean, move)
    next_state_mean = Cast<to = 10>(outputs)
}"""
# The same average, as the newest row of a state that shifts, and as features that are fed back.
SHIFTING = """shifting (uint8[2,6,4,8] new_img, float16[2,384] state_mean)
        => (float[1,384] outputs, float16[2,384] next_state_mean) <int64[1] one = {1}, int64[1] two = {2}> {
    flat = Flatten<axis = 0>(new_img)
    pixels = Cast<to = 1>(flat)
    last = Slice(state_mean, one, two)
    mean = Cast<to = 1>(last)
    apart = Sub(pixels, mean)
    move = Mul(apart, rate)
    outputs = Add(mean, move)
    row = Cast<to = 10>(outputs)
    next_state_mean = Concat<axis = 0>(last, row)
}"""
FED_BACK = """fed_back (uint8[1,12,4,8] img, uint8[1,12,4,8] big_img, float16[1,25,8] desire_pulse,
        float16[1,24,384] features_buffer) => (float[1,384] outputs) <int64 newest = {23}> {
    flat = Flatten(img)
    pixels = Cast<to = 1>(flat)
    last = Gather<axis = 1>(features_buffer, newest)
    mean = Cast<to = 1>(last)
    apart = Sub(pixels, mean)
    move = Mul(apart, rate)
    outputs = Add(mean, move)
}"""
# Its state is chaotic, so a free run soon says nothing. A part of its output wakes only after 50 frames.
CHAOTIC = """chaotic (uint8[2,6,4,8] new_img, float16[1,384] state_swirl, float16[1,1] state_age)
        => (float[1,384] outputs, float16[1,384] next_state_swirl, float16[1,1] next_state_age)
        <float one = {1}, float four = {4}, float old = {50}, float faint = {0.001}> {
    flat = Flatten<axis = 0>(new_img)
    pixels = Cast<to = 1>(flat)
    push = Mul(pixels, rate)
    swirl = Cast<to = 1>(state_swirl)
    stretched = Mul(swirl, four)
    pushed = Add(stretched, push)
    folded = Sin(pushed)
    next_state_swirl = Cast<to = 10>(folded)
    age = Cast<to = 1>(state_age)
    older = Add(age, one)
    next_state_age = Cast<to = 10>(older)
    beyond = Sub(age, old)
    awake = Relu(beyond)
    late = Mul(awake, faint)
    outputs = Add(folded, late)
}"""
MONITORING = """monitoring (uint8[1,96] input_img) => (float[1,4] outputs) {
    pixels = Cast<to = 1>(input_img)
    wide = MatMul(pixels, first)
    active = Relu(wide)
    outputs = MatMul(active, second)
}"""
# It shows its pictures and desires, and reads none of its features.
SHOWING = """showing (uint8[1,12,4,8] img, uint8[1,12,4,8] big_img, float16[1,25,8] desire_pulse,
        float16[1,24,384] features_buffer) => (float[1,584] outputs) {
    flat = Flatten(img)
    pixels = Cast<to = 1>(flat)
    pulses = Flatten(desire_pulse)
    desires = Cast<to = 1>(pulses)
    both = Concat<axis = 1>(pixels, desires)
    outputs = Mul(both, rate)
}"""
OUTSIDE = ((1.3, 0.1, -0.2), (-0.1, 1.4, -0.15), (0.07, -0.05, 1))


def averaging(kiln, graph=AVERAGING, slices=None):
    write_graph(kiln.folder / "averaging.onnx", graph, {"rate": np.full(1, 1 / 128, np.float32)}, slices)
    return {"onnx": {"supercombo": "averaging.onnx"}, "model_size": "16x8", "fused": True}


def monitoring(kiln, seed):
    random = np.random.default_rng(seed)
    weights = {
        "first": random.normal(size=(96, 16)).astype("f"),
        "second": random.normal(size=(16, 4)).astype("f"),
    }
    write_graph(kiln.folder / f"{seed}.onnx", MONITORING, weights)
    return {
        "onnx": {"dmonitoring": f"{seed}.onnx"},
        "model_size": "12x8",
        "cameras": ["64x48"],
        "exports": "dmonitoring",
    }


def showing(kiln):
    return averaging(kiln, SHOWING, {"hidden_state": slice(0, 384)})


def filmed(kiln):
    return showing(kiln) | {"cameras": ["64x48"], "footage": str(write_pictures(kiln.folder / "pictures"))}


def sleeping(kiln):
    write_sleeping(kiln.folder / "m.onnx")
    return {"onnx": {"dmonitoring": "m.onnx"}, "model_size": "16x8"}


def under(kiln, code, models):
    vendor_tinygrad(kiln.folder / "fork", code)
    return kiln.registry(models, targets={"cpu": {"tinygrad": "fork", "optimize": False}})


CAUGHT = {
    "stale_state": (
        lambda kiln: echo_entry(kiln, "stateful", ["starpilot"], cameras=["64x48"]),
        "validate:m:export_starpilot",
        "history: a call does not read the state that the last one wrote",
    ),
    "first_address": (
        lambda kiln: echo_entry(kiln, "split", ["starpilot"], cameras=["64x48"]),
        "validate:m:export_starpilot",
        "warp: on frame 1 of a drive with the 64x48 camera",
    ),
    "lost_clamp": (
        lambda kiln: echo_entry(kiln, "supercombo", {"iq_egpu": {"format": 3}}, cameras=["64x48"]),
        "validate:m:export_iq_egpu",
        "warp: on frame 0 of a drive with the 64x48 camera",
    ),
    "command_ring": (
        lambda kiln: TINY,
        "probe:m",
        r"replay: .* after 1\d\d calls, the same input gives another output",
    ),
    "late_freeze": (lambda kiln: TINY, "probe:m", r"replay: .* after [34]\d{3} calls"),
    "summed_desires": (showing, "validate:m:drive", r"parity: .* With frame \d of a drive"),
    "fog": (filmed, "validate:m:drive", "history: img_q does not drop its oldest row and add the newest"),
    "half_input": (sleeping, "validate:m:dmonitoring", "parity: "),
    "toward_zero": (averaging, "validate:m:drive", r"parity: .* With frame \d\d\d of a drive"),
    "toward_zero, in a state that shifts": (
        lambda kiln: averaging(kiln, SHIFTING),
        "validate:m:drive",
        r"parity: .* With frame \d\d\d of a drive",
    ),
    "lost_clamp, in a stateful model": (
        lambda kiln: echo_entry(kiln, "stateful", {"iq_egpu": {"format": 5}}, cameras=["64x48"]),
        "validate:m:export_iq_egpu",
        "warp: on frame 0 of a drive with the 64x48 camera",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", CAUGHT)
def test_a_fault_of_the_back_end_is_caught(kiln, fault):
    model, task, cause = CAUGHT[fault]
    kiln.probes_in_full = task == "probe:m"
    result = under(kiln, FAULTS[fault.partition(",")[0]].code, {"m": model(kiln)}).fail(task)
    assert result.failed == {task}
    assert re.match(cause, kiln.receipt(task)["failure"])


@pytest.mark.slow
def test_a_state_that_averages_passes_with_honest_rounding(kiln):
    kiln.registry({"m": averaging(kiln)}).run()
    assert "drive" in kiln.manifest("m")["units"]["step"]["checks"]["passed"]
    assert Route.read(kiln.release("m") / "reference/drive.npz").legs[0].length == 384


@pytest.mark.slow
def test_a_fault_that_hides_in_the_noise_of_a_free_run_is_caught_given_the_same_history(kiln):
    young = averaging(kiln, CHAOTIC) | {"input_ranges": {"state_age": [0, 1]}}  # so that only the drive gets old
    models = {"fused": young, "apart": young | {"fused": False, "cameras": ["64x48"]}}
    kiln.registry(models).run("validate:*:drive")
    result = under(kiln, "Tensor.relu = lambda self: self * 0", models).fail("--continue", "validate:*:drive")
    assert result.failed == {"validate:fused:drive", "validate:apart:drive"}
    assert result.output.count("With onnxruntime's history before frame") >= 2


@pytest.mark.slow
def test_features_that_average_their_own_past_get_the_longer_drive(kiln):
    kiln.registry({"m": averaging(kiln, FED_BACK, {"hidden_state": slice(0, 384)})}).run("reference:m:drive")
    assert Route.read(kiln.build("m") / "expected/route.npz").legs[0].length == 384


RESTARTED = """restarted (uint8[2,6,4,8] new_img, float[8] desire, float[1,384] state_mean)
        => (float[1,384] outputs, float[1,384] next_state_mean) <float one = {1}> {
    flat = Flatten<axis = 0>(new_img)
    pixels = Cast<to = 1>(flat)
    wish = ReduceMax<keepdims = 0>(desire)
    goes_on = Sub(one, wish)
    kept = Mul(state_mean, goes_on)
    apart = Sub(pixels, kept)
    step = Mul(apart, rate)
    next_state_mean = Add(kept, step)
    outputs = Identity(next_state_mean)
}"""


@pytest.mark.slow
def test_an_average_that_a_desire_restarts_gets_the_longer_drive_and_time_to_build_up(kiln):
    kiln.registry({"m": averaging(kiln, RESTARTED)}).run("reference:m:drive")
    leg = Route.read(kiln.build("m") / "expected/route.npz").legs[0]
    assert leg.length == 384 and leg.desires[:96, 1:].any(0).all() and not leg.desires[96:, 1:].any()


@pytest.mark.slow
def test_the_long_drive_runs_once_for_an_architecture_and_fills_a_segment(lone_kiln):
    lone_kiln.drives_long = True
    kiln = lone_kiln.registry({"a": monitoring(lone_kiln, 1), "b": monitoring(lone_kiln, 2)})
    assert {"validate:a:long", "validate:a:long_dmonitoring"} <= kiln.run("release:a").built
    assert json.loads((kiln.build("a") / "records/export_dmonitoring.frames.json").read_text()) == 1300
    result = kiln.run("release:b")
    assert {"validate:b:long", "validate:b:long_dmonitoring"} <= result.restored
    assert {"validate:b:drive", "validate:b:export_dmonitoring"} <= result.built


@pytest.mark.slow
def test_the_long_drive_catches_one_wrong_frame_late_in_a_segment(kiln):
    kiln.drives_long = True
    skips_once = FAULTS["frozen"].code.replace("count >= 20", 'count == 1100 and "input_img" in kwargs')
    result = under(kiln, skips_once, {"m": monitoring(kiln, 1)}).fail("export:m")
    assert result.failed == {"validate:m:long_dmonitoring"} and re.search(r"replay: after 10\d\d frames", result.output)


@pytest.mark.parametrize(
    ("dev", "cross", "is_emulated", "fills"),
    [
        ("QCOM", False, False, True),
        ("CPU", True, False, True),
        ("QCOM", True, True, False),
        ("CPU", False, False, False),
    ],
)
def test_slow_frames_fill_a_segment_in_a_car_and_on_the_device_of_a_cross_build(dev, cross, is_emulated, fills):
    tools = SimpleNamespace(dev=Dev.parse(dev), cross=cross)
    assert drive._fills_a_segment(tools, is_emulated, frame_s=0.2) == fills


@pytest.fixture(scope="module")
def exported(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("exported"), shared_cache)
    kiln.registry({"m": echo_entry(kiln, "stateful", ["starpilot"], cameras=["64x48", "320x200"], fused=True)}).run()
    kiln.drives_long = True
    return kiln


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    {
        "stale_state": "history: a call",
        "first_address": "warp: on frame 1",
        "skipped_copy": "parity: ",
        "glare": "parity: ",
        "few_addresses": "(warp|replay): ",
        "second_camera": "replay: with warp_320x200, after",
        "late_stale_state": "history: ",
        "late_nan": "finite: ",
        "worn_buffer": "history: state_feat_q",
        "short_shift": "history: state_feat_q",
        "every_20th": "(replay|history): ",
    }.items(),
)
def test_verify_catches_a_fault_that_only_the_device_of_a_native_build_has(exported, fault, cause):
    """It acts once the selftests are over, so nothing but the drive can see it."""
    script = f"""
import contextlib, pathlib, sys
from tinygrad import Tensor, TinyJit
from modelkiln_runtime.check import device_check, drive
from modelkiln_runtime.verify import verify
device_check.neighbour.running = lambda *_: contextlib.nullcontext()  # it lacks the fault, and would disagree first
def faulty(*arguments, sound=device_check.drive_problems):
    exec({FAULTS[fault].code!r}, globals())
    return sound(*arguments)
device_check.drive_problems = faulty
drive.SEGMENT, drive._LONG_LAP = 320, 293
print(*verify(pathlib.Path(sys.argv[1])).problems, sep="\\n")
"""
    own, export = exported.python(script, exported.release("m"), DEV="CPU").splitlines()
    assert re.match(f"m fails its drive on this device: {cause}", own)
    assert re.match(f"starpilot fails its drive on this device: {cause}", export)


@pytest.mark.slow
def test_the_long_drive_gives_the_release_the_time_of_each_unit_and_kernel(exported):
    measured = json.loads((exported.release("m") / "measurements.json").read_text())
    for unit in (*measured["units"].values(), *measured["exports"]["starpilot"].values()):
        assert unit["step_ms"] > 0 and unit["launches"] and all(launch["ms"] > 0 for launch in unit["launches"])


@pytest.mark.slow
def test_a_report_has_those_times_before_there_is_a_release(exported, kiln):
    shutil.copytree(exported.folder, kiln.folder, dirs_exist_ok=True)
    shutil.rmtree(kiln.release("m"))
    (model,) = json.loads(kiln.run("report", "--json").output)["models"]
    assert model["frames"] and {"step", "starpilot.model"} <= {unit["name"] for unit in model["units"]}
    assert all(unit["step_ms"] > 0 and unit["by_kernel"][0]["ms"] > 0 for unit in model["units"])


@pytest.mark.slow
def test_check_judges_an_export_by_its_samples_and_frames(exported, tmp_path):
    """The export's JIT takes arguments of the fork's own, so its selftest has no tolerances."""
    old = exported.release("m")
    new = shutil.copytree(old, tmp_path / "m")
    manifest = exported.manifest("m")
    digest = manifest["exports"]["starpilot"]["units"]["model"]["selftest"]
    (new / "manifest.json").write_text((old / "manifest.json").read_text().replace(digest, "0" * 64))
    for share, outcome in ((0.5, exported.run), (2, exported.fail)):
        measured = json.loads((old / "measurements.json").read_text())
        unit = measured["exports"]["starpilot"]["model"]
        unit["allowed"] = {}
        late = next(answer for inputs, answer in unit["answers"].items() if inputs.startswith("frame 5"))
        values, allowed = (np.float32(Excerpt(**late[part]["supercombo"]).values(slice(None))) for part in late)
        late["outputs"]["supercombo"] = vars(Excerpt.of(values + np.float32(share) * allowed))
        (new / "measurements.json").write_text(json.dumps(measured))
        assert "outputs moved" in outcome("diff", old, new, "--check").output


@pytest.mark.parametrize(
    ("shape", "camera"), [((6, 16, 32), (192, 96)), ((6, 128, 256), (320, 200)), ((96, 144), (134, 76))]
)
def test_every_correct_warp_gives_the_painted_picture_where_it_reaches_outside_the_frame(shape, camera):
    size, layout = [side * (len(shape) - 1) for side in shape[:-3:-1]], nv12_layout(*camera)
    matrix, scene = spanning(OUTSIDE, camera, size), np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    painter = Painter(matrix, shape, layout)
    frame, picture = painter.frame(scene), painter.picture(scene)
    for clamped in {True, len(shape) == 3}:
        assert wrong_monitoring_pixels(picture, frame, matrix, layout, clamped) == 0
    assert 0.1 < np.mean(picture == scene) < 0.9


def test_either_neighbour_of_a_tie_is_painted_alike():
    layout, scene = nv12_layout(64, 48), np.arange(64, dtype=np.uint8).reshape(8, 8)
    painter = Painter(np.array([[4, 0, 0.5], [0, 4, 0], [0, 0, 1]], np.float32), scene.shape, layout)
    luma = painter.frame(scene)[: 48 * 128].reshape(48, 128)
    assert np.array_equal(luma[:32:4, 0:32:4], scene) and np.array_equal(luma[:32:4, 1:32:4], scene)


SHARED_STAGING = """
import numpy as _np, time as _time
_kind, _staging = type(TinyJit(dict)), _np.memmap({file!r}, _np.uint8, "r+")
def _staged(self, *given, sound=_kind.__call__, **named):
    if self.fxn is None and "tfm" in named:
        matrix = named["tfm"].uop.buffer._buf.reshape(-1).view(_np.uint8)
        _staging[:] = right = matrix.copy()
        _time.sleep(0.001)  # the upload takes a while
        matrix[:] = _staging
        result = sound(self, *given, **named)
        Device["CPU"].synchronize()
        matrix[:] = right
        return result
    _staging[:] = 0  # another JIT's inputs
    return sound(self, *given, **named)
_kind.__call__ = _staged
"""


@pytest.mark.slow
def test_verify_catches_uploads_that_two_processes_stage_in_the_same_memory(kiln):
    (staging := kiln.folder / "staging").write_bytes(bytes(36))
    (fault := kiln.folder / "fault.py").touch()
    shutil.copytree(Path(tinygrad.__file__).parent, kiln.folder / "fork/tinygrad")
    with (kiln.folder / "fork/tinygrad/__init__.py").open("a") as file:
        file.write(f"exec(open({str(fault)!r}).read())\n")
    targets = {"forked": {"extends": "cpu", "tinygrad": "fork"}}
    kiln.registry({"m": echo_entry(kiln, "split", [], cameras=["64x48"])}, targets=targets, target="forked").run()
    kiln.drives_long = True
    kiln.run("verify")
    fault.write_text(SHARED_STAGING.format(file=str(staging)))
    assert "fails its drive on this device" in kiln.fail("verify").output


LAZY_CALLS = """
from tinygrad.engine import jit as _jit, realize as _realize
from tinygrad.runtime.ops_cpu import CPUDevice as _Device
_queued, _run, _wait = [], _realize.run_linear, _Device.synchronize
def _flush():
    calls, _queued[:] = _queued[:], []
    for linear, given, named in {submitted}:
        _run(linear, *given, **named)
def _lazily(linear, *given, **named):
    if _queued and _queued[0][0] is not linear:
        _flush()
    _queued.append((linear, given, named))
_jit.run_linear = _lazily
_Device.synchronize = lambda *given, **named: _flush() or _wait(*given, **named)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "submitted"), [("warp_history", "calls[-1:]"), ("ring_in_place", "calls[::-1]")])
def test_a_dropped_frame_s_call_that_is_lost_or_overtaken_is_caught(kiln, layout, submitted):
    script = f"""
import pathlib, sys
from modelkiln_runtime.verify import verify
exec({LAZY_CALLS.format(submitted=submitted)!r})
print(*verify(pathlib.Path(sys.argv[1])).problems)
"""
    kiln.registry({"m": entry_of(kiln, layout)}).run()
    found = kiln.python(script, kiln.release("m"), DEV="CPU")
    assert re.match("openpilot fails its drive .* otherwise after a frame that nothing waited for", found)
