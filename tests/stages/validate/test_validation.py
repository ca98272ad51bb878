"""Each check catches a planted fault."""

import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln_runtime.check.warp_reference import wrong_driving_pixels, wrong_monitoring_pixels
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.camera import nv12_layout
from stages.validate import pose
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import Kiln
from tests.support.small_onnx import dense_weights, write_dense, write_graph

SLICES = {"plan": slice(0, 20), "lead": slice(20, 24)}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("faulty"), shared_cache)
    faults = ("zeros", "constant", "nan", "short", "biased", "sound")
    for fault in faults:
        write_dense(kiln.folder / f"{fault}.onnx", output=fault, slices=SLICES)
    text = """g (uint8[1,12,2,2] img) => (float[1,12] outputs) {
        wide = Cast<to = 1>(img)  flat = Flatten(wide)  product = MatMul(flat, w)  outputs = Add(product, speed) }"""
    weights = {"w": np.ones((48, 12), np.float32), "speed": 300 * np.eye(1, 12, dtype=np.float32)}
    write_graph(kiln.folder / "fast.onnx", text, weights, {"pose": slice(0, 12)})
    text = "g (float[1,16] x) => (float[1,16] y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, w) }"
    write_graph(kiln.folder / "twice.onnx", text, {"w": dense_weights(width=16)})
    models = {fault: {"onnx": f"{fault}.onnx"} for fault in faults} | {
        "lenient": {"onnx": "biased.onnx", "tolerance": {"rtol": 0.05}},
        "speeding": {"onnx": {"supercombo": "fast.onnx"}, "model_size": "4x4", "cameras": ["64x48"]},
        "kernels": {"onnx": "twice.onnx", "limits": {"kernels": 1}},
        "slow": {"onnx": "sound.onnx", "limits": {"step_ms": 1e-6}},
        "late": {"onnx": "sound.onnx", "limits": {"frame_ms": 1e-6}},
        "within": {"onnx": "sound.onnx", "limits": {"kernels": 5, "step_ms": 1e6, "frame_ms": 1e6}},
    }
    target = {"tinygrad": str(vendor_tinygrad(kiln.folder / "fork")), "env": {"BAD_DIVISION": 1}}
    return kiln, kiln.registry(models, targets={"cpu": target}).fail("--continue")


def cause(kiln, task):
    return kiln.receipt(task)["failure"]


@pytest.mark.parametrize(
    ("unit", "pattern"),
    [
        ("zeros:network", "varies: another input gave the same output"),
        ("constant:network", "varies: another input gave the same output"),
        ("nan:network", r"finite: \d+ values of nan are NaN"),
        ("short:network", r"shape: short is float32 \(1, 23\), not float32 \(1, 24\)"),
        ("biased:network", r"parity: lead\[\d\] is off by [\d.]+, and its tolerance is [\d.e-]+\. With "),
        ("speeding:supercombo", "pose: .* pose's translation has the norm 300, and the limit is 200"),
        ("speeding:warp_64x48", r"reference: .* \d+ of 48 bytes differ"),
        ("kernels:network", r"kernels: it has \d, and the model's limit is 1"),
        ("slow:network", "step_ms: a step takes"),
        ("late:network", "frame_ms: a frame takes too long"),
    ],
)
def test_a_faulty_unit_is_caught_and_never_released(faulty, unit, pattern):
    kiln, result = faulty
    assert f"validate:{unit}" in result.failed
    assert re.match(pattern, cause(kiln, f"validate:{unit}"))
    assert not kiln.release(unit.partition(":")[0]).exists()
    assert pattern[:5] in (kiln.folder / "artifacts/cpu/junit.xml").read_text()


def test_the_sound_models_beside_them_are_released_with_their_record(faulty):
    kiln, _ = faulty
    assert kiln.manifest("lenient")["units"]["network"]["checks"]["tolerance"] == {"rtol": 0.05}
    unit = kiln.manifest("within")["units"]["network"]
    assert set(unit["checks"]["passed"]) >= {"shape", "finite", "replay", "varies", "parity", "kernels", "step_ms"}
    assert "frame_ms" in unit["checks"]["passed"] and unit["checks"]["tolerance"] == {}
    assert unit["kernels"] == 1
    assert unit["gflop"] == pytest.approx(2 * 16 * 24 / 1e9, rel=0.2)
    measured = json.loads((kiln.release("within") / "measurements.json").read_text())["units"]["network"]
    assert set(measured["errors"]) == {"plan", "lead"}
    assert measured["size"] == (kiln.release("within") / "network_tinygrad.pkl").stat().st_size
    assert measured["step_ms"] > 0


def test_bytes_that_changed_after_a_check_never_ship_on_its_word(kiln):
    write_dense(kiln.folder / "a.onnx")
    kiln.registry({"a": {"onnx": "a.onnx"}}).run()
    released = shutil.copytree(kiln.release("a"), kiln.folder / "before")
    artifact, weight = kiln.build("a") / "network_tinygrad.pkl", dense_weights()[3, 3]
    assert weight.tobytes() in artifact.read_bytes()
    artifact.write_bytes(artifact.read_bytes().replace(weight.tobytes(), (weight * np.float32(1.001)).tobytes()))
    kiln.run("--single", "split:a")
    assert "has changed since it was validated" in kiln.fail("--single", "release:a").output
    assert "from one process to the next" in kiln.fail("--single", "selftest:a").output
    assert "load: a weight of 1,536 bytes" in kiln.fail("--single", "validate:a").output
    for path in released.iterdir():
        assert (kiln.release("a") / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("name", "index", "value", "words"),
    [
        ("pose", 1, 201, "translation has the norm 201"),
        ("road_transform", 4, 11, "rotation has the norm 11"),
        ("wide_from_device_euler", 0, 11, "rotation has the norm 11"),
        ("pose", 6, -12, "must exceed 1e-05"),
        ("pose", 7, 8, "translation has deviations of the norm 2981"),
        ("pose", 10, 5, "rotation has deviations of the norm 148"),
        ("pose", 0, np.nan, "the norm nan"),
    ],
)
def test_each_bound_on_the_pose_holds(name, index, value, words):
    values = np.zeros(6 if name == "wide_from_device_euler" else 12)
    pose.check({name: values})
    values[index] = value
    with pytest.raises(KilnError, match=words):
        pose.check({name: values})


LAYOUT = nv12_layout(64, 48)
FRAME = np.random.default_rng(0).integers(0, 256, LAYOUT.size, dtype=np.uint8)
LUMA = FRAME[: 48 * 128].reshape(48, 128)


@pytest.mark.parametrize(("shift", "accepted"), [(0.5, {0, 1}), (0.499, {0}), (0.501, {1})])
def test_either_neighbour_is_accepted_at_a_tie_and_only_there(shift, accepted):
    matrix = np.array([[1, 0, shift], [0, 1, 0], [0, 0, 1]], np.float32)
    results = {step: wrong_monitoring_pixels(LUMA[:8, step : step + 8], FRAME, matrix, LAYOUT) for step in (0, 1, 2)}
    assert {step for step, wrong in results.items() if not wrong} == accepted


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.lists(st.floats(-1, 1, width=32), min_size=8, max_size=8), st.integers(0, 95))
def test_the_warp_reference_accepts_a_plain_float32_loop_and_no_changed_byte(noise, damaged):
    spread = np.array([2, 1, 40, 1, 2, 40, 0.02, 0.02, 0])
    matrix = (np.array([3, 0, 20, 0, 3, 20, 0, 0, 1]) + np.array([*noise, 0]) * spread).reshape(3, 3).astype(np.float32)
    frame = FRAME // 2

    def source(matrix, x, y, width, height):
        column, row, depth = matrix[:, 0] * np.float32(x) + matrix[:, 1] * np.float32(y) + matrix[:, 2]
        return int(np.clip(np.rint(column / depth), 0, width - 1)), int(np.clip(np.rint(row / depth), 0, height - 1))

    warped = np.empty((6, 4, 4), np.uint8)
    halved = matrix * np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]], np.float32)
    for y, x in np.ndindex(8, 8):
        column, row = source(matrix, x, y, 64, 48)
        warped[y % 2 + 2 * (x % 2), y // 2, x // 2] = frame[row * 128 + column]
    for y, x in np.ndindex(4, 4):
        column, row = source(halved, x, y, 32, 24)
        warped[4:, y, x] = frame[64 * 128 + row * 128 + 2 * column :][:2]
    assert wrong_driving_pixels(warped, frame, matrix, LAYOUT) == 0
    warped.flat[damaged] = 255
    assert wrong_driving_pixels(warped, frame, matrix, LAYOUT) == 1


def test_a_model_whose_own_rounding_drowns_a_slice_is_released_with_that_said(kiln):
    text = """g (float16[1,16] x) => (float16[1,32] outputs) {
        up = Add(x, large)  down = Sub(up, large)  outputs = Concat<axis = 1>(x, down) }"""
    slices = {"sound": slice(0, 16), "drowned": slice(16, 32)}
    write_graph(kiln.folder / "m.onnx", text, {"large": np.float16(1000)}, slices)
    result = kiln.registry({"m": {"onnx": "m.onnx", "input_ranges": {"x": [-1, 1]}}}).run()
    assert "parity says little about drowned: " in result.output
    checks = kiln.manifest("m")["units"]["network"]["checks"]
    assert list(checks["not_made"]) == ["parity of drowned"] and "parity" not in checks["passed"]
