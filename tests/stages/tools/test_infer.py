"""`modelkiln infer`, and a real road frame through a real-size warp."""

import json

import av
import numpy as np
import pytest
from PIL import Image

from modelkiln_runtime.run.calibration import camera_matrix
from stages.tools.infer import drawing
from stages.tools.infer.scene import Scene
from tests.support.clips import write_clip

pytestmark = pytest.mark.slow


def results(kiln, model):
    return kiln.folder / "artifacts/cpu/infer" / model


def outputs(kiln, model, name):
    return json.loads((results(kiln, model) / f"{name}.json").read_text())["outputs"]


def pixels(path):
    with Image.open(path) as picture:
        return np.asarray(picture).astype(int)


def test_a_folder_runs_as_consecutive_frames_in_the_order_of_their_numbers(echoes, tmp_path):
    (folder := tmp_path / "speed=30 \u00e9").mkdir()
    for number in (1, 2, 3, 9, 10, 11):
        Image.new("L", (1001, 701), 10 * number).save(folder / f"frame{number}.PNG")
    (folder / "notes.txt").write_text("not a picture")
    (folder / "._frame1.PNG").write_text("as macOS leaves them")
    result = echoes.run("infer", "split_fused", folder, "--input", "desire", *np.eye(8)[3])
    assert "assuming traffic_convention 1 0" in result.output
    assert "guessing --focal-length 783" in result.output
    last = outputs(echoes, "split_fused", "frame11.PNG")
    assert last["echo_img"] == [[20, 110]]
    assert last["echo_traffic_convention"] == [[1, 0]]
    assert np.argwhere(np.reshape(last["echo_desire_pulse"], (25, 8))).tolist() == [[22, 3]]
    assert outputs(echoes, "split_fused", "frame1.PNG")["echo_img"] == [[10, 10]]
    assert pixels(results(echoes, "split_fused") / "frame9.PNG.seen.png")[:8].tolist() == [[[90] * 3] * 16] * 8


def test_driver_monitoring_takes_a_picture_and_a_failed_run_loses_nothing(echoes, tmp_path):
    Image.new("RGB", (1928, 1208), (200, 200, 200)).save(tmp_path / "face.jpg")
    results(echoes, "dmonitoring").mkdir(parents=True, exist_ok=True)
    for name in ("notes.json", "earlier.png.seen.png"):
        (results(echoes, "dmonitoring") / name).touch()
    result = echoes.run("infer", "dmonitoring", tmp_path / "face.jpg", "--calibration", 0, -0.01, 0)
    left = {path.name for path in results(echoes, "dmonitoring").iterdir()}
    assert left == {"notes.json", "face.jpg.json", "face.jpg.seen.png"}
    assert "assuming" not in result.output
    assert "made-up weights" in result.output
    assert pixels(results(echoes, "dmonitoring") / "face.jpg.seen.png").tolist() == [[200] * 12] * 8
    assert (
        "roll, pitch, yaw"
        in echoes.fail("infer", "dmonitoring", tmp_path / "face.jpg", "--calibration", "nan", 0, 0).output
    )
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "face.jpg").read_bytes()[:1000])
    assert "cut.jpg cannot be read as a picture" in echoes.fail("infer", "dmonitoring", tmp_path).output
    assert "would be replaced" in echoes.fail("infer", "dmonitoring", results(echoes, "dmonitoring")).output
    assert 0 < outputs(echoes, "dmonitoring", "face.jpg")["face_prob_lhd"][0][0] < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("splt", "."), "there is no model splt"),
        (("split", "absent.png"), "absent.png is not there"),
        (("split", "onnx"), "holds no pictures"),
        (("network", "."), "network has no warp"),
        (("split", ".", "--input", "desire", "left"), "needs numbers"),
        (("split", ".", "target=cuda"), "no release yet: run `modelkiln target=cuda release:split`"),
    ],
)
def test_what_cannot_be_run_is_refused(echoes, arguments, message):
    assert message in echoes.fail("infer", *arguments).output


def test_a_segment_gives_each_frames_outputs_and_a_video(echoes, tmp_path):
    write_clip(tmp_path / "qcamera.ts", [Image.new("RGB", (526, 330), (10 * n,) * 3) for n in range(1, 13)])
    assert "qcamera.ts stands in" in echoes.run("infer", "split", tmp_path).output
    older, newer = outputs(echoes, "split", "frame00011")["echo_img"][0]
    assert (older, newer) == pytest.approx([16 + 80 * 219 / 255, 16 + 120 * 219 / 255], abs=2)  # as video stores them
    with av.open(str(results(echoes, "split") / "drive.mp4")) as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(526, 330)] * 12
    (tmp_path / "qcamera.ts").write_bytes((tmp_path / "qcamera.ts").read_bytes()[:100])
    assert "qcamera.ts cannot be read" in echoes.fail("infer", "split", tmp_path).output


def test_without_pyav_pictures_still_run_and_a_video_says_what_to_install(echoes, tmp_path):
    (tmp_path / "av.py").write_text("raise ModuleNotFoundError(name='av')")
    Image.new("L", (64, 48), 77).save(tmp_path / "road.png")
    hidden = {"PYTHONPATH": f"{tmp_path}:{echoes.environment()['PYTHONPATH']}"}
    assert "writing drive.mp4 needs PyAV" in echoes.run("infer", "split", tmp_path / "road.png", **hidden).output
    assert (results(echoes, "split") / "road.png.json").exists()
    clip = write_clip(tmp_path / "fcamera.hevc", [Image.new("RGB", (64, 48))])
    assert "[footage]'`" in echoes.fail("infer", "split", clip, **hidden).output


def test_on_the_road_puts_each_point_where_a_pinhole_camera_sees_it():
    plan, lanes = np.zeros((1, 33, 15)), np.zeros((1, 4, 33, 2))
    plan[0, :, 0], plan[0, :, 1] = np.linspace(0, 80, 33), np.linspace(0, 16, 33)
    lanes[0] = np.array([[-6, 1.2], [-2, 1.2], [6, 1.2], [9, 1.2]])[:, None]
    parsed = {"plan": plan, "plan_stds": plan, "lane_lines": lanes, "lane_lines_stds": lanes}
    picture = drawing.on_the_road(
        Image.new("RGB", (1000, 800)), Scene.of_outputs(parsed), camera_matrix((1000, 800), 900, (0, 0, 0)), ""
    )
    assert picture.getpixel((500 - 90 * 2, 400 + 108)) == drawing.LANE  # 10 m ahead, where a metre is 90 pixels
    red, green, _ = picture.getpixel((500 + 90 * 2, 400 + 110))
    assert green > red + 50
    assert picture.getpixel((500, 400 + 110)) == picture.getpixel((680, 390)) == (0, 0, 0)


def test_from_above_puts_ahead_up_and_right_on_the_right():
    plan, lanes = np.zeros((1, 33, 15)), np.zeros((1, 4, 33, 2))
    plan[0, :, 0], plan[0, :, 1] = np.linspace(0, 80, 33), np.linspace(0, 4, 33)
    lanes[0, :, :, 0] = np.array([[-6], [-2], [6], [9]])
    parsed = {"plan": plan, "plan_stds": plan, "lane_lines": lanes, "lane_lines_stds": lanes}
    picture = drawing.from_above(
        Scene.of_outputs(parsed | {"lane_lines_prob": np.array([[1, 0, 0, 1, 0, 1, 0, 1]])}), ""
    )
    assert picture.getpixel((240 + 2 * 20, 690 - 260)) == drawing.PLAN  # 40 m ahead, 2 m to the right
    assert picture.getpixel((240 - 2 * 20, 400)) == drawing.LANE
    assert picture.getpixel((240 - 6 * 20, 400)) == (90, 90, 90)  # the line that is not there
    assert drawing.from_above(Scene.of_outputs({"outputs": plan}), "") is None


def test_a_real_road_frame_goes_through_a_comma_cameras_warp(kiln, data):
    kiln.registry({"demo": {"onnx": {"synthetic": "supercombo"}}}, cameras=["1928x1208"]).run()
    kiln.run("infer", "demo", road := data / "road_1164x874.png")
    seen, original = pixels(results(kiln, "demo") / f"{road.name}.seen.png"), pixels(road)[..., :3]
    # That camera has the road view's own focal length, and twice the wide view's, so both are plain cuts of it.
    assert np.abs(seen[:256] - original[389:645, 326:838]).mean() < 2
    assert np.abs(seen[256:] - original[133:645:2, 70:1094:2]).mean() < 2
    assert np.abs(seen[:256] - original[391:647, 328:840]).mean() > 2
    assert np.shape(outputs(kiln, "demo", road.name)["plan"]) == (1, 33, 15)
    assert (results(kiln, "demo") / f"{road.name}.above.png").exists()
