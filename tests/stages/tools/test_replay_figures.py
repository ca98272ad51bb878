"""What `infer` derives from a model's outputs: its actions, its figures, and the moments at which models differ."""

import math

import numpy as np
import pytest
from PIL import Image

from modelkiln_runtime.check.warp_reference import wrong_driving_pixels
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.quantities import PLAN_SECONDS
from modelkiln_runtime.run.calibration import camera_matrix
from stages.footage.moment import Conditions, DriverState, Moment, Motion
from stages.footage.recording import Recording
from stages.protocol.footage import Overrides
from stages.tools.infer import measures, tape
from stages.tools.infer.actions import Actions
from stages.tools.infer.figures import Tracks, findings
from stages.tools.infer.measures import DRIVING, MONITORING, Track
from stages.tools.infer.page import overlay
from stages.tools.infer.scene import Scene
from stages.tools.infer.step import Step, Warps

TIMES, DELAYS, RESPONSES = np.array(PLAN_SECONDS), Conditions().action_times, Conditions().response_times


def parsed(**means):
    arrays = {name: np.array([values], float) for name, values in means.items()}
    return arrays | {f"{name}_stds": values for name, values in arrays.items()}


def plan(speed=20.0, curvature=0.0, acceleration=0.0, right=0.0):
    rows = np.zeros((33, 15))
    rows[:, 0], rows[:, 1] = speed * TIMES, right + curvature * (speed * TIMES) ** 2 / 2
    rows[:, 3], rows[:, 6] = speed + acceleration * TIMES, acceleration
    rows[:, 11], rows[:, 14] = curvature * speed * TIMES, curvature * speed
    return rows


def settled(outputs, version=None, speed=20):
    actions = Actions(version)
    return [actions.next(outputs, speed, DELAYS) for _ in range(100)][-1]


def test_a_plan_gives_the_curvature_and_acceleration_that_reach_it_after_the_delay():
    assert settled(parsed(plan=plan(20, 0.004, -1.5))) == pytest.approx((0.004, -1.5))
    late = plan(20, 0.004, -1.5)
    late[0, [6, 14]] = 0  # the car has yet to begin, so it needs twice as much by the end
    assert settled(parsed(plan=late)) == pytest.approx((0.008, -3))


@pytest.mark.parametrize("delay", [0, 0.1, 0.275])
def test_a_short_delay_reads_the_plan_no_sooner_than_modeld_does(delay):
    jumpy = plan(20, 0.004, -1.5)
    jumpy[1:5, [3, 11]] += 1  # all points before 0.24 s
    jumpy[5, 11] = 0  # this one counts a little
    at_the_least = Actions(None).next(parsed(plan=jumpy), 20, (0.3, 0.3))
    assert Actions(None).next(parsed(plan=jumpy), 20, (delay, delay)) == pytest.approx(at_the_least)


def test_the_users_inputs_also_say_how_the_plan_is_read(tmp_path):
    Image.new("RGB", (64, 48)).save(picture := tmp_path / "road.png")

    def curvature(**inputs):
        (moment,) = Recording(picture, ["road"], Overrides(inputs=inputs))
        turning = plan(20)
        turning[:, 11] = 0.1 * (TIMES > 0.6)
        return measures.of_driving_model(parsed(plan=turning), moment, Actions(None))["curvature"]

    assert curvature() == 0
    assert curvature(action_t=[1]) == pytest.approx(2 * 0.1 / 20)
    assert curvature(lateral_control_params=[10, 0.925]) == pytest.approx(2 * 0.1 / 10)


@pytest.mark.parametrize(
    ("version", "expected"),
    [(None, (2 / 400, 0.7)), ("v15", (2 / 400, 0.7)), ("v14", (0.02, 0.7)), ("v9", (0.03, -1)), ("v11", (0.004, -1))],
)
def test_the_behavior_version_says_which_output_steers(version, expected):
    outputs = parsed(plan=plan(20, 0.004, -1), action=[2, 0.7], desired_curvature=[0.03])
    assert settled(outputs, version) == pytest.approx(expected)


def test_acceleration_is_smoothed_and_a_standing_car_holds_its_curvature():
    actions = Actions(None)
    assert actions.next(parsed(action=[2, 1]), 0.5, DELAYS) == pytest.approx((2, 1 - math.exp(-1 / 6)))
    assert actions.next(parsed(action=[9, 1]), 0.2, DELAYS)[0] == 2
    assert settled(parsed(plan=plan(), desired_curvature=[0.03])) == pytest.approx((0.03, 0))
    assert np.isnan(settled({"plan": np.zeros((1, 7))}, speed=0)).all()  # a slice of an unknown width


def replayed(car, **models):
    """Each argument gives a frame's plan. The car drives exactly along its own."""
    tracks = Tracks(DRIVING, {name: Track(DRIVING) for name in models}, Track(DRIVING), Track(DRIVING))
    actions = {name: Actions(None) for name in models}
    for frame in range(400):
        real = car and car(frame)
        motion = Motion(real[0, 3], real[0, 6], real[0, 14] / real[0, 3], real[:, :2]) if real is not None else Motion()
        conditions, assumed = Conditions(speed=motion.speed or 0), frozenset([] if car else ["speed"])
        tracks.car.append(measures.of_car(moment := Moment("", {}, conditions, motion, assumed=assumed)))
        tracks.cars_model.append(measures.of_cars_driving_model(moment))
        for name, model in models.items():
            tracks.models[name].append(measures.of_driving_model(parsed(plan=model(frame)), moment, actions[name]))
    return findings(tracks, RESPONSES)


def test_the_figures_measure_a_planted_offset_and_leave_out_the_first_frames():
    found = replayed(
        lambda _: plan(20, 0.001),
        right=lambda frame: plan(20, 0.001, right=50 * (frame < 140)),
        wrong=lambda _: plan(21, 0.002, 0.5, right=-0.2),
    )
    assert found.cars_model is None
    assert found.models["right"].frames == 254  # the car's steering is known 6 frames later
    assert [value or 0 for value in found.models["right"].figures.values()] == pytest.approx([0] * 8, abs=1e-5)
    expected = {"sideways_m": 0.765, "forward_m": 2, "speed_kmh": 3.6, "steering_ms2": 0.44, "acceleration_ms2": 0.5}
    assert {key: found.models["wrong"].figures[key] for key in expected} == pytest.approx(expected, rel=0.01)


def test_steering_is_held_against_what_the_car_did_after_the_delay():
    def weaving(lead):
        return lambda frame: plan(20, 0.005 * math.sin((frame + lead) / 10))

    found = replayed(weaving(0), early=weaving(round(20 * DELAYS[0])), late=weaving(0))
    assert found.models["early"].figures["steering_ms2"] < 1e-5
    assert found.models["late"].figures["steering_ms2"] > 0.5


def test_a_model_that_foresees_the_cars_acceleration_is_not_blamed_for_the_smoothing():
    def foreseeing(frame):
        rows, phases = plan(), frame / 20 + TIMES
        rows[:, 3], rows[:, 6] = 20 - np.cos(phases), np.sin(phases)
        return rows

    assert replayed(foreseeing, same=foreseeing).models["same"].figures["acceleration_ms2"] < 0.05


def test_only_frames_that_the_log_covers_are_counted():
    assert replayed(lambda frame: plan() if frame < 200 else None, m=lambda _: plan()).models["m"].frames == 54


def test_the_moments_are_where_models_differ_for_longer_than_a_frame():
    def swerving(frame):
        return plan(20, 0.003 * (250 <= frame < 270) + 0.006 * (frame in (130, 150)))

    found = replayed(None, steady=lambda _: plan(), swerving=swerving)
    assert "sideways_m" not in found.columns  # with no log, there is no recorded path
    first, *others = found.disagreements
    assert 250 <= first.frame < 270
    assert first.values == pytest.approx({"steady": 0, "swerving": 2.4 if "Path" in first.what else 1.2}, rel=0.01)
    assert [each.frame for each in others] == [150]
    assert replayed(None, one=swerving, other=swerving).disagreements == ()


def test_driver_monitoring_follows_the_drivers_seat():
    tracks = Tracks(MONITORING, {"m": Track(MONITORING)}, Track(MONITORING), Track(MONITORING))
    outputs = parsed(
        face_descs_lhd=[0] * 6, face_descs_rhd=[0.1, 0.3, 0, 0, 0, 0], face_prob_lhd=[0], face_prob_rhd=[1]
    )
    moment = Moment("", {}, Conditions(right_hand_drive=True), driver=DriverState(face_orientation=(0.1, 0.2, 0)))
    tracks.models["m"].append(measures.of_monitoring_model(outputs, moment))
    tracks.cars_model.append(measures.of_cars_monitoring_model(moment))
    tracks.car.append({})
    figures = findings(tracks, RESPONSES).models["m"].figures
    assert (figures["face_percent"], figures["phone_percent"], figures["pitch_degrees"]) == (100, None, 0)
    assert figures["yaw_degrees"] == pytest.approx(math.degrees(0.1))


def test_with_no_log_driver_monitoring_tells_the_seat_itself():
    outputs, moment = parsed(face_prob_lhd=[0], face_prob_rhd=[1]), Moment("", {}, assumed={"right_hand_drive"})
    for odds, face in ((0.1, 0), (0.9, 1)):
        assert measures.of_monitoring_model(outputs | parsed(wheel_on_right=[odds]), moment)["face"] == face


def test_the_overlay_puts_the_lead_where_a_pinhole_camera_sees_it():
    def points(odds):
        outputs = parsed(plan=plan(), lead=np.tile([30, 2, 0, 0], (3, 6, 1))) | {"lead_prob": np.array([[odds, 0, 0]])}
        row = overlay.row(Scene.of_outputs(outputs), camera_matrix((1024, 800), 900, (0, 0, 0)), 1024)
        assert len(row) == 2 * overlay.LAYOUT["row"]
        return np.frombuffer(row, "<i2")[:-4].reshape(-1, 2)

    # At 30 m, a metre is 30 pixels, and each of those is 4 of the overlay's.
    assert points(0.9)[-2:] / 4 == pytest.approx(np.array([[545, 436.6], [599, 436.6]]), abs=0.2)
    assert points(0.9)[0].tolist() == points(0.1)[-1].tolist() == [overlay.HIDDEN] * 2  # at the camera, and unlikely


def test_a_tape_keeps_every_byte_that_a_warp_may_read_as_the_calibration_changes(tmp_path):
    layout, shape, random = nv12_layout(384, 256), (6, 4, 8), np.random.default_rng(0)
    matrices = [np.array([[5, 0, shift], [0, 5, 9], [0, 0, 1]], np.float32) for shift in (3, 3, 100.5, 3)]  # with ties
    steps = [
        Step((384, 256), [random.integers(1, 255, layout.size, np.uint8)], [matrix], {"a": np.ones((1, 2))}, False)
        for matrix in matrices
    ]
    tape.write(path := tmp_path / "tape", steps, shape)
    assert path.stat().st_size < layout.size / 50
    for step, taped in zip(steps, tape.read(path), strict=True):
        assert (taped.camera, taped.keywords) == (step.camera, {"a": [[1, 1]]})
        for nudge in (-1e-3, 1e-3):  # a device may round a tie either way
            rounded = Step(**vars(taped) | {"matrices": [taped.matrices[0] + np.float32(nudge) * np.eye(3, k=2)]})
            assert not wrong_driving_pixels(Warps(shape).pictures(rounded)[0], *step.frames, *step.matrices, layout)
