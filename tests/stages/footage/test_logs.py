"""What a segment's log says reaches the right frame."""

import os
import struct
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from modelkiln_runtime.check.route import Route
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import TensorSpec
from pipeline.plan.footage import Footage
from stages.footage import decode, schema
from stages.footage.feedback import Feedback
from stages.footage.inputs import StepInputs
from stages.footage.moment import Conditions
from stages.footage.recording import Recording
from stages.protocol.footage import DecodeFootage, Overrides
from stages.protocol.params import File
from stages.reference.footage import fitted_leg
from tests.support.clips import write_clip
from tests.support.logs import FIRST_ID, event, index, write_log

BOTH = ("road", "wide")


def write_video(path, frames, size=(64, 48)):
    """Each frame's brightness tells its number."""
    padded = {"muxrate": "400000"} if path.suffix == ".ts" else {}  # FFmpeg does not recognise a very small file
    return write_clip(path, [Image.new("RGB", size, (10 * n,) * 3) for n in frames], **padded)


def number(shot):
    return round((int(shot.picture.planes[0][0, 0]) - 16) * 255 / 219 / 10)


def write_segment(folder, events=(), frames=range(6), log="rlog.zst", size=(64, 48)):
    write_video(folder / "qcamera.ts", frames, size)
    write_log(folder / log, [*events, *index("qRoadEncodeIdx", frames)])
    return folder


def read(footage, views=("road",), **flags):
    recording = Recording(footage, views, Overrides(**flags))
    return list(recording), "\n".join(recording.notes)


def values(moments, name):
    return [getattr(each.conditions, name) for each in moments]


def wiring(frame_skip=1, slices=(), **shapes):
    given = {name: TensorSpec(shape, "float32") for name, shape in shapes.items()}
    interfaces = {"policy": SimpleNamespace(output_slices=slices)}
    return SimpleNamespace(given=given, interfaces=interfaces, frame_skip=frame_skip, desire=None, driving=True)


def test_each_field_lies_where_the_table_says():
    for name, fields in schema._STRUCTS.items():
        for field, (kind, place) in fields.items():
            offset = getattr(schema.load(), name).schema.fields[field].proto.slot.offset
            assert offset * schema._BYTES.get(kind, 1) == place, (name, field)


@pytest.mark.parametrize("log", ["rlog", "rlog.bz2", "rlog.zst", "qlog", "qlog.bz2", "qlog.zst"])
def test_a_frame_takes_the_last_value_before_it(tmp_path, log):
    events = [
        event("carState", 4, vEgo=-0.1),  # a log is only roughly in order
        event("carState", 1, vEgo=10),
        event("carState", 2, vEgo=float("nan")),
        event("liveCalibration", 0, rpyCalib=[]),
        event("liveCalibration", 0, rpyCalib=[0, 0.25, 0]),
        event("liveCalibration", 3, rpyCalib=[0, 0.5, 0]),
        event("liveDelay", 0, lateralDelay=0.25),
        event("carParams", 5, steerActuatorDelay=0.125, longitudinalActuatorDelay=0.5),
        event("driverMonitoringState", 0, flags=0b0111),
        event("driverMonitoringState", 5, flags=0b1000),
    ]
    moments, _ = read(write_segment(tmp_path, events, log=log))
    assert values(moments, "speed") == [10, 10, 10, 10, 0, 0]
    assert [pitch for _, pitch, _ in values(moments, "calibration")] == [0.25] * 3 + [0.5] * 3
    assert values(moments, "right_hand_drive") == [False] * 5 + [True]
    assert moments[0].conditions.action_times == pytest.approx((0.325, 0.875))
    assert moments[0].assumed == {"desire"}


def test_an_older_log_has_other_events_for_the_same_values(tmp_path):
    events = [
        event("carParams", 5, steerActuatorDelay=0.125),
        event("firstDriverMonitoringState", 0, flags=0b0100),
        event("lateralPlan", 2, desire=1),
        event("modelV2", 3, frameId=FIRST_ID + 2),
    ]
    write_video(tmp_path / "qcamera.ts", range(4))
    write_log(tmp_path / "qlog.bz2", events + index("roadEncodeIdx", range(4)))
    moments, _ = read(tmp_path)
    assert values(moments, "desire") == [0, 0, 1, 1]
    assert moments[0].conditions.right_hand_drive and moments[0].conditions.lateral_delay == pytest.approx(0.325)


@pytest.mark.parametrize("name", ["modelV2", "drivingModelData"])
def test_a_lane_change_is_desired_from_the_frame_after_the_one_that_began_it(tmp_path, name):
    states = [(1, 2), (2, 2), (3, 2), (0, 0), (2, 1)]
    events = [  # a slow model's message comes after the next frame
        event(name, n + 2, frameId=FIRST_ID + n, meta={"laneChangeState": state, "laneChangeDirection": side})
        for n, (state, side) in enumerate(states)
    ]
    assert values(read(write_segment(tmp_path, events))[0], "desire") == [0, 0, 4, 4, 0, 3]


def test_what_the_car_said_goes_with_the_frame_that_it_was_about(tmp_path):
    path = {"x": [0, 20], "y": [0, 0, 0.5], "z": [0]}
    seats = {"leftDriverData": {"faceProb": 0.25}, "rightDriverData": {"faceProb": 0.75}}
    events = [
        event("drivingModelData", 3, frameId=FIRST_ID + 2, action={"desiredCurvature": 0.5}, path=path),
        event("driverStateV2", 5, frameId=FIRST_ID + 4, **seats),
        event("driverMonitoringState", 0, flags=0b1000),
    ]
    moments, _ = read(write_segment(tmp_path, events))
    assert [each.prediction.curvature for each in moments] == [None, None, 0.5, None, None, None]
    assert moments[2].prediction.acceleration is None and moments[2].prediction.path[-1].tolist() == [200, 50, 0]
    assert not any(each.driver.face for each in read(tmp_path, ["driver"])[0])  # the road camera stands in
    write_video(tmp_path / "dcamera.hevc", range(6))
    write_log(tmp_path / "rlog.zst", events + index("driverEncodeIdx", range(6)))
    assert [each.driver.face for each in read(tmp_path, ["driver"])[0]] == [None] * 4 + [0.75, None]


def test_the_recorded_path_of_a_steady_turn_is_a_circle(tmp_path):
    events = [
        each
        for frame in range(0, 101, 5)
        for each in (
            event("carState", frame, vEgo=10),
            event("livePose", frame, angularVelocityDevice={"z": 0.125, "flags": 1}),
            event("cameraOdometry", frame, rot=[0, 0, -1]),
        )
    ]
    motion = read(write_segment(tmp_path, events))[0][0].motion
    assert (motion.speed, motion.curvature, len(motion.path)) == (10, 1 / 80, 23)  # the log ends after 5 s
    assert np.hypot(*(motion.path - (0, 80)).T) == pytest.approx(80, abs=0.01)


def test_nothing_is_made_up_of_the_cars_motion_where_a_route_lost_part_of_a_log(tmp_path):
    write_video(tmp_path / "0/qcamera.ts", [0] * 80), write_video(tmp_path / "1/qcamera.ts", [0] * 10)
    for at, frames in enumerate((range(20), range(80, 200))):
        rates = [x for n in frames for x in (event("carState", n, vEgo=n), event("cameraOdometry", n, rot=[0] * 3))]
        write_log(tmp_path / f"{at}/qlog", rates + index("qRoadEncodeIdx", frames, at))
    moments, notes = read(tmp_path)
    assert [n for n, each in enumerate(moments) if each.motion.speed is None] == list(range(29, 70))
    assert len(moments[0].motion.path) == 10 and len(moments[80].motion.path) == 25  # for 1 s, and for 6
    assert moments[50].conditions.speed == 19 and "no speed for some later frames" in notes


def test_a_segment_without_its_log_keeps_the_cars_settings_and_says_so(tmp_path):
    events = [event("liveCalibration", 0, rpyCalib=[0, 0.5, 0]), event("driverMonitoringState", 0, flags=0b1000)]
    write_segment(tmp_path / "0", [*events, event("carState", 0, vEgo=9), event("lateralPlan", 0, desire=3)])
    write_segment(tmp_path / "1", log="rlog").joinpath("rlog").write_bytes(b"")
    moments, notes = read(tmp_path)
    assert moments[-1].conditions == Conditions(calibration=(0, 0.5, 0), right_hand_drive=True)
    assert "calibration" in moments[-1].assumed
    assert "1/rlog holds no whole message" in notes and str(tmp_path) not in notes


@pytest.mark.parametrize(
    ("events", "focal_lengths"),
    [
        ([event("initData", 0, deviceType=7)], (447, 496)),
        ([event("initData", 0, deviceType=6), event("roadCameraState", 0, sensor=3)], (447, 496)),
        ([event("initData", 0, deviceType=4), event("roadCameraState", 0, sensor=0)], (722, 723)),
        ([event("initData", 0, deviceType=99)], None),
    ],
)
def test_the_small_copy_has_the_lens_of_the_device_in_the_log(tmp_path, events, focal_lengths):
    (moment,), notes = read(write_segment(tmp_path, events, range(1), size=(526, 330)))
    matrix = moment.shots["road"].matrix((1928, 1208), "road", (0, 0, 0), (512, 256))
    assert matrix.diagonal()[:2] * 910 == pytest.approx(focal_lengths or (722, 723), abs=0.5)
    assert ("assuming a comma 3X's lens" in notes) == (not focal_lengths)
    picture = np.argwhere(moment.shots["road"].frame((1928, 1208))[: 2048 * 1208].reshape(-1, 2048))
    assert (matrix @ (256, 47.6, 1))[:2] == pytest.approx(picture.mean(0)[::-1] + 0.5)  # straight ahead is its middle


def test_cameras_are_paired_by_when_their_frames_were_taken(tmp_path):
    road, wide = [0, 1, 2, 3, 5, 6, 7, 8], [2, 3, 4, 5, 7]
    write_video(tmp_path / "fcamera.hevc", road), write_video(tmp_path / "ecamera.hevc", wide)
    assert "no log says which frames" in read(tmp_path, BOTH)[1]
    speeds = [event("carState", n, vEgo=n) for n in range(9)]
    write_log(tmp_path / "qlog", speeds + index("roadEncodeIdx", road) + index("wideRoadEncodeIdx", wide))
    moments, notes = read(tmp_path, BOTH)
    assert [(*map(number, each.shots.values()), each.conditions.speed) for each in moments] == [
        (n, n, n) for n in (2, 3, 5, 7)
    ]
    assert "skipping frames that only one of" in notes


@pytest.mark.parametrize("log", ["rlog", "rlog.zst", "rlog.bz2"])
def test_a_log_that_ends_within_a_message_gives_what_it_has(tmp_path, log):
    noise = np.random.default_rng(0).bytes(1 << 20)  # it fills whole blocks of a compressed log
    unknown = struct.pack("<II", 0, 1 + len(noise) // 8) + bytes(8) + noise
    write_video(tmp_path / "qcamera.ts", range(6))
    events = [*index("qRoadEncodeIdx", range(2)), event("carState", 0, vEgo=3), event("carState", 4, vEgo=5), unknown]
    path = write_log(tmp_path / log, events)
    path.write_bytes(path.read_bytes()[:-50])
    moments, notes = read(tmp_path)
    assert values(moments, "speed") == [3, 3, 3, 3, 5, 5] and f"{log} ends within a message" in notes
    write_log(tmp_path / "qlog", [event("carState", 5, vEgo=7)])
    assert values(read(tmp_path)[0], "speed") == [3, 3, 3, 3, 5, 7]


def test_damage_and_a_forks_own_events_stop_nothing(tmp_path):
    random = np.random.default_rng(0)
    whole = (write_segment(tmp_path, [event("modelV2", 0, position={"x": [1] * 33})], log="rlog") / "rlog").read_bytes()
    for _ in range(40):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(len(whole), size=12)] = random.integers(256, size=12)
        (tmp_path / "rlog").write_bytes(damaged)
        assert len(read(tmp_path)[0]) == 6
    text = schema.load().Event.new_message(kind=144, body="a fork's own").to_bytes()
    assert "not laid out as openpilot's" in read(write_segment(tmp_path, [text], log="rlog"))[1]
    for content in (b"", b"<html>Not found</html>", b"BZh9" + bytes(99), b"\x28\xb5\x2f\xfd" + bytes(range(99))):
        (tmp_path / "rlog").write_bytes(content)
        moments, notes = read(tmp_path)
        assert "speed" in moments[0].assumed and "has no log that lists the frames" in notes


@pytest.mark.parametrize("form", ["a--b--{}/", "{}/", "dongle_a--b--{}--"])
def test_a_route_runs_through_its_segments_in_order(tmp_path, form):
    for at, frames in {9: range(3), 10: range(3, 6), 12: range(9, 11)}.items():
        write_video(tmp_path / f"{form.format(at)}qcamera.ts", frames)
        rates = [x for n in frames for x in (event("carState", n, vEgo=n), event("cameraOdometry", n, rot=[0] * 3))]
        only_once = [event("lateralPlan", 1, desire=3)] * (at == 9)
        write_log(tmp_path / f"{form.format(at)}qlog.zst", rates + only_once + index("qRoadEncodeIdx", frames, at))
    (last := tmp_path / f"{form.format(13)}qcamera.ts").parent.mkdir(exist_ok=True)
    last.touch()
    moments, notes = read(tmp_path)
    assert [number(each.shots["road"]) for each in moments] == values(moments, "speed") == [0, 1, 2, 3, 4, 5, 9, 10]
    assert values(moments, "desire") == [0, 3, 3, 3, 3, 3, 0, 0]
    assert len(moments[1].motion.path) > len(moments[4].motion.path)  # it reaches into the next segment
    assert "jumps from segment 10 to 12" in notes and moments[-1].name == "frame00007"


def test_one_route_is_named_among_a_devices_drives(tmp_path):
    for name in ("a--b--0", "a--b--1", "a--bc--0"):
        write_segment(tmp_path / name, frames=range(2))
    with pytest.raises(KilnError, match=r"holds 2 routes: name one, such as .*a--bc"):
        read(tmp_path)
    assert len(read(tmp_path / "a--b")[0]) == 4


def test_a_segment_or_a_route_is_named_among_downloads_also_for_validation(tmp_path):
    for name, frames in {"d_a--b--0": range(2), "d_a--b--1": range(3), "d_a--c--0": range(4)}.items():
        write_video(tmp_path / f"{name}--qcamera.ts", frames)
    for name, frames, of_first_segment in (("d_a--b", 5, 2), ("d_a--b--1", 3, 3)):
        assert len(read(tmp_path / name)[0]) == frames
        assert decoded(*Footage(tmp_path / name).start()).length == of_first_segment


def test_memory_does_not_grow_with_a_route(tmp_path):
    clip, peaks = write_video(tmp_path / "qcamera.ts", range(20)), []
    for at in range(12):
        frames = range(20 * at, 20 * at + 20)
        speeds = [event("carState", frames[0] + n / 20, vEgo=n) for n in range(400)]
        write_log(tmp_path / f"route/{at}/qlog", speeds + index("qRoadEncodeIdx", frames, at))
        os.link(clip, tmp_path / f"route/{at}/qcamera.ts")
    tracemalloc.start()
    peaks = [tracemalloc.get_traced_memory()[0] for _ in Recording(tmp_path / "route", ["road"])]
    tracemalloc.stop()
    assert max(peaks[160:]) < max(peaks[:60]) + 100_000  # each segment's values take 50 kB


def test_flags_win_over_the_log_and_the_rest_is_said(tmp_path):
    events = [event("liveCalibration", 0, rpyCalib=[0, 0.5, 0]), event("carState", 0, vEgo=9), event("initData", 0)]
    flags = Overrides(500, [0, 0.25, 0], {"traffic_convention": [0, 1], "nav_features": [2]})
    recording = Recording(write_segment(tmp_path, events), BOTH, flags)
    shapes = {"traffic_convention": (1, 2), "lateral_control_params": (1, 2), "nav_features": (1, 3), "radar": (1, 9)}
    moment = next(iter(recording))
    given = StepInputs(recording, wiring(**shapes), []).keywords(moment)
    assert (moment.conditions.calibration, moment.shots["road"].lens.focal_length) == ((0, 0.25, 0), 500)
    assert [given[name].ravel().tolist() for name in ("traffic_convention", "nav_features")] == [[0, 1], [2, 2, 2]]
    assert "assuming a lateral delay of 0.2 s" in recording.notes
    assert recording.notes[-1].startswith("assuming lateral_control_params 9 0.2, radar 0, desire 1 0 0")


@pytest.mark.parametrize(
    ("name", "shape", "frame_skip", "last_three"),
    [
        ("prev_desired_curv", (1, 100, 1), 1, [8, 9, 10]),
        ("prev_desired_curv", (1, 25, 1), 4, [2, 6, 10]),
        ("prev_desired_curvs", (1, 20), 1, [8, 9, 10]),
    ],
)
def test_the_last_curvatures_are_fed_back_at_the_models_own_rate(tmp_path, name, shape, frame_skip, last_three):
    said = [event("modelV2", n + 1, frameId=FIRST_ID + n, action={"desiredCurvature": n + 1}) for n in range(11)]
    recording = Recording(write_segment(tmp_path, said, range(11)), BOTH)
    feedback, fed = Feedback(wiring(frame_skip, ["desired_curvature"], **{name: shape})), []
    for count, _ in enumerate(recording, 1):
        fed.append(feedback.inputs()[name])
        feedback.take({"desired_curvature": np.array([[count]])})
    assert not fed[0].any() and fed[-1].shape == shape and fed[-1].ravel()[-3:].tolist() == last_three
    assert np.array_equal(fitted_leg(decoded(tmp_path), {name: np.array(fed)}, None, frame_skip).given[name], fed)


def decoded(folder, segment=""):
    warp = SimpleNamespace(kind="driving_warp", model_size=(16, 8), camera=(64, 48))
    decode.run(DecodeFootage(File(folder), folder.name, (warp,), File(folder / "clip.npz"), segment), None)
    return Route.read(folder / "clip.npz").legs[0]


@pytest.mark.slow
def test_validation_drives_with_the_values_that_infer_does(tmp_path):
    events = [event("carState", n, vEgo=n) for n in range(6)] + [event("lateralPlan", 2, desire=4)]
    events += [event("liveCalibration", n, rpyCalib=[0, n / 64, 0]) for n in (0, 3)]
    recording = Recording(write_segment(tmp_path, events), BOTH)
    model = wiring(lateral_control_params=(1, 2), action_t=(1, 2), traffic_convention=(1, 2), nav_features=(1, 4))
    model.model_size, examples = (16, 8), {name: np.ones((1, *spec.shape), "f") for name, spec in model.given.items()}
    leg, inputs = fitted_leg(decoded(tmp_path), examples, np.eye(8), 1), StepInputs(recording, model, [(64, 48)])
    for at, moment in enumerate(recording):
        given = {name: rows[at % len(rows)] for name, rows in leg.given.items()} | {"desire": leg.desires[at]}
        np.testing.assert_equal(given, inputs.keywords(moment))
        assert np.array_equal(leg.matrices[at], inputs.matrices(moment))
    assert leg.desires[:, 4].tolist() == [0, 0, 1, 1, 1, 1] and not np.array_equal(leg.matrices[2], leg.matrices[3])
