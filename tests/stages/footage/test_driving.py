"""A release is driven through footage, beside the reference."""

import shutil

import numpy as np
import pytest
import yaml

from modelkiln_runtime.check.route import Route
from modelkiln_runtime.check.warp_reference import wrong_driving_pixels
from modelkiln_runtime.files import file_sha256
from modelkiln_runtime.format.camera import nv12_layout
from stages.footage.recording import Recording
from stages.reference import expected
from tests.support.clips import approach, road, write_clip
from tests.support.echo_models import ECHO_FAMILIES, write_echo_models
from tests.support.kiln import TINY, Kiln

pytestmark = pytest.mark.slow

ECHO = {"onnx": "staged", "model_size": "16x8", "cameras": ["64x48"]}


@pytest.fixture(scope="module")
def segment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segment")
    write_clip(folder / "fcamera.hevc", approach((64, 48), 150))
    write_clip(folder / "ecamera.hevc", (picture.rotate(180) for picture in approach((64, 48), 150)))
    return folder


@pytest.fixture(scope="module")
def driven(tmp_path_factory, shared_cache, segment):
    kiln = Kiln(tmp_path_factory.mktemp("driven"), shared_cache)
    write_echo_models(kiln.folder / "staged", "split")
    kiln.registry({"m": ECHO | {"exports": "starpilot"}, "plain": TINY}, footage=str(segment)).run()
    return kiln


@pytest.fixture
def again(driven, kiln):
    shutil.copytree(driven.folder, kiln.folder, dirs_exist_ok=True)
    return kiln


def with_a_fault(kiln, folder, file, right, wrong):
    kiln.own_code(folder / "code")
    source = (kiln.code / file).read_text()
    assert right in source
    (kiln.code / file).write_text(source.replace(right, wrong))
    return kiln


def test_the_manifest_says_which_units_passed_on_footage(driven):
    for unit in driven.manifest("m")["units"].values():
        assert "footage" in unit["checks"]["passed"]
    assert "footage" not in driven.manifest("plain")["units"]["network"]["checks"]["passed"]
    assert "footage" in driven.manifest("m")["exports"]["starpilot"]["checks"]["passed"]
    leg = Route.read(driven.build("m") / "expected/route.npz").legs[-1]
    assert leg.length == 140 and leg.desires.any(axis=0).all()
    assert not np.array_equal(leg.pictures(0), leg.pictures(139))
    assert [each.length for each in Route.read(driven.release("m") / "reference/drive.npz").legs] == [6]


def test_frames_of_the_footage_are_among_the_samples_of_the_vision_and_the_fused_model(driven):
    (leg,) = Route.read(driven.build("m") / "footage/clip.npz").legs
    frame = driven.manifest("m")["coverage"]["vision"]["frames"][0]
    vision, step = (
        next(each.inputs for each in expected.read(path).samples if each.label == f"frame {frame} of the footage")
        for path in (driven.build("m") / f"expected/{unit}.npz" for unit in ("vision", "step"))
    )
    assert np.array_equal(step["warped"], leg.scenes[frame])
    assert np.array_equal([vision["img"][0, 6:], vision["big_img"][0, 6:]], leg.scenes[frame])


@pytest.mark.parametrize("is_asked", [False, True])
def test_frames_of_the_footage_are_pushed_only_if_that_is_asked(again, tmp_path, is_asked):
    registry = yaml.safe_load((again.folder / "models.yaml").read_text())
    again.registry(**registry, cache={"remote": str(tmp_path / "remote"), "push": True, "push_footage": is_asked}).run()
    pushed = {blob.name for blob in (tmp_path / "remote/v1/blobs").iterdir()}
    for name in ("footage/clip", "expected/route", "expected/vision", "expected/step"):
        assert (file_sha256(again.build("m") / f"{name}.npz") in pushed) == is_asked, name
    assert again.receipt("compile:m:vision")["outputs"]["unit.artifact"] in pushed


def test_a_clip_keeps_all_that_a_warp_reads_and_the_drive_saw_the_real_frames(driven, segment):
    (leg,) = Route.read(driven.build("m") / "footage/clip.npz").legs
    shown = list(Recording(segment, ("road", "wide")))[77].shots.values()
    for shot, picture, matrix in zip(shown, leg.pictures(77), leg.matrices[0], strict=True):
        assert wrong_driving_pixels(picture, shot.frame((64, 48)), matrix, nv12_layout(64, 48)) == 0


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("{ROAD: pictures[0], WIDE: pictures[1]", "{ROAD: pictures[1], WIDE: pictures[0]", "parity: echo_"),
        ("current - self._last_desire > 0.99", "current > 0.99", "parity: echo_desire_pulse"),
        ('"big_tfm": big_tfm}', '"big_tfm": tfm}', "warp: on frame 0"),
    ],
)
def test_a_fault_that_only_a_drive_shows_stops_the_release(again, tmp_path, right, wrong, message):
    shutil.rmtree(again.release("m"))
    result = with_a_fault(again, tmp_path, "modelkiln_runtime/run/models.py", right, wrong).fail("release:m")
    assert result.failed == {"validate:m:drive"} and message in result.output
    assert not again.release("m").exists()


def test_other_footage_compiles_nothing_again_and_bad_footage_keeps_the_release(again):
    (again.folder / "frames").mkdir()
    road().save(again.folder / "frames/1.png")
    ran = again.registry({"m": {**ECHO, "exports": "starpilot", "footage": "frames"}}).run().ran
    assert {"fetch:m:footage", "validate:m:drive", "validate:m:export_starpilot"} <= ran
    assert not [task for task in ran if task.startswith("compile")]
    clip = write_clip(again.folder / "qcamera.ts", approach((526, 330), 20))
    clip.write_bytes(clip.read_bytes()[:1000])
    assert "qcamera.ts holds no whole frame" in again.registry({"m": {**ECHO, "footage": "qcamera.ts"}}).fail().output
    assert "gone is not there" in again.registry({"m": {**ECHO, "footage": "gone"}}).fail().output
    assert "only a model with `cameras`" in again.registry({"m": {**TINY, "footage": "frames"}}).fail().output
    assert again.release("m").exists()


def test_the_step_on_the_device_needs_only_numpy_and_tinygrad(kiln):
    loaded = kiln.python("import sys, stages.validate.drive; print(*sys.modules)", DEV="CPU").split()
    assert not {"av", "PIL", "onnx", "onnxruntime"}.intersection(loaded)


@pytest.mark.parametrize("family", ECHO_FAMILIES)
def test_every_family_gets_the_history_of_the_reference(kiln, segment, family):
    fused = family in ("split", "supercombo_20hz", "stateful")
    write_echo_models(kiln.folder / "staged", family)
    kiln.registry({"m": {**ECHO, "fused": fused, "footage": str(segment)}}).run()
    assert "footage" in kiln.manifest("m")["units"]["step" if fused else "warp_64x48"]["checks"]["passed"]


def test_real_weights_and_real_sizes_pass_on_the_road(kiln, data):
    write_clip(kiln.folder / "drive/qcamera.ts", approach((526, 330), 30))
    models = {
        "driver": {"onnx": {"dmonitoring": str(data / "dmonitoring_2022.onnx")}},
        "old_driver": {"onnx": {"dmonitoring": str(data / "dmonitoring_0.8.9.onnx")}},
        "stateful": {"onnx": {"synthetic": "stateful"}},
    }
    output = kiln.registry(models, cameras=["1344x760"], footage="drive").run().output
    assert "footage" in kiln.manifest("driver")["units"]["dmonitoring"]["checks"]["passed"]
    assert "footage" not in kiln.manifest("old_driver")["units"]["dmonitoring"]["checks"]["passed"]
    assert "footage" in kiln.manifest("stateful")["units"]["supercombo"]["checks"]["passed"], output
