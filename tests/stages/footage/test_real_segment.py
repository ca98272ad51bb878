"""A real minute on a highway. The expected values were read from its log with openpilot's own schema."""

import json
from dataclasses import replace
from unittest.mock import patch

import av
import numpy as np
import pytest

from modelkiln_runtime.check.route import Route
from modelkiln_runtime.run.calibration import warp_matrix
from stages.footage.recording import Recording
from stages.protocol.synthetic import FAMILIES
from tests.support import echo_models

SPEEDS = {100: 22.5985, 101: 22.5985, 102: 22.5616, 600: 27.8815, 601: 27.8815, 602: 27.8622, 1199: 27.9062}
CALIBRATIONS = {  # from each of these frames on
    0: (0, 0, 0),
    144: (0, 0.019202, -0.019463),
    244: (-0.000023, 0.017182, -0.020642),
    344: (-0.000022, 0.016521, -0.0206),
}
CALIBRATED_TO = 444
LANE_CHANGES = [[710, 3], [960, 4]]  # the frame, and the desire


def test_the_recorded_path_moves_by_a_lane_in_each_lane_change(data):
    seen = {}
    for frame, moment in enumerate(Recording(data / "segment", ["road"])):
        seen[frame] = moment.motion, moment.prediction
    assert [seen[frame][0].path[-1, 1] for frame, _ in LANE_CHANGES] == pytest.approx([-3.7, 3.7], abs=0.3)
    assert [frame for frame, (_, said) in seen.items() if said.speed is not None] == list(range(39, 1200, 40))
    motion, said = seen[599]
    assert (said.lead_distance, said.speed) == pytest.approx((39.4866, 27.2805), abs=1e-3)
    assert np.abs(motion.path[:25] - said.path[:25, :2]).max() < 2  # for 5 s, the car did as its model said


def with_curvature(*arguments, usual=echo_models.echo_blueprint):
    """The echo of the speed and the delay counts as a desired curvature, so the speed is what comes back later."""
    blueprint = usual(*arguments)
    renamed = {"echo_lateral_control_params": "desired_curvature"}
    return replace(blueprint, slices={renamed.get(name, name): part for name, part in blueprint.slices.items()})


@pytest.mark.slow
def test_each_logged_value_reaches_the_right_frame_of_an_echo_model(kiln, data):
    real = FAMILIES["supercombo_20hz"]["supercombo"]
    inputs = {name: port for name, port in real.inputs.items() if not name.startswith("nav_")}
    family = {"supercombo": replace(real, inputs=inputs | {"calib": ((1, 3), "float32")})}
    with patch.dict(FAMILIES, supercombo_20hz=family), patch.object(echo_models, "echo_blueprint", with_curvature):
        echo_models.write_echo_models(kiln.folder / "staged", "supercombo_20hz")
    entry = {"onnx": "staged", "model_size": "16x8", "cameras": ["526x330"], "footage": str(data / "segment")}
    kiln.registry({"m": entry}).run()
    said = kiln.run("infer", "m", data / "segment").output
    assert "no speed for some first frames" in said and "assuming a calibration" not in said
    files = sorted((kiln.folder / "artifacts/cpu/infer/m").glob("frame*.json"))
    frames = [json.loads(path.read_text())["outputs"] for path in files]

    def echo(name):
        return np.array([each[name][0] for each in frames])

    speeds = echo("desired_curvature")[:, 0]
    assert len(frames) == 1200 and {frame: speeds[frame] for frame in SPEEDS} == pytest.approx(SPEEDS, abs=1e-4)
    assert np.array_equal(echo("echo_prev_desired_curv")[1:, -1], speeds[:-1])
    assert np.argwhere(echo("echo_desire")[:, -8:]).tolist() == LANE_CHANGES
    assert (echo("echo_traffic_convention") == (1, 0)).all()
    calibrations = np.repeat([*CALIBRATIONS.values()], np.diff([*CALIBRATIONS, CALIBRATED_TO]), axis=0)
    assert echo("echo_calib")[:CALIBRATED_TO] == pytest.approx(calibrations, abs=1e-6)
    # The model's top left pixel is where the device's own camera, under that calibration, would have it.
    with av.open(str(data / "segment/qcamera.ts")) as video:
        for frame, calibration, seen in zip(video.decode(video=0), calibrations, echo("echo_input_imgs"), strict=False):
            x, y, depth = warp_matrix((1928, 1208), "road", calibration)[:, 2]
            assert frame.to_ndarray()[round(y / depth * 330 / 1208), round(x / depth * 526 / 1928)] == seen[1]
    leg = Route.read(kiln.build("m") / "expected/route.npz").legs[-1]
    assert np.array_equal(leg.given["lateral_control_params"][:, 0, 0], speeds[:140])
