"""Frame layouts and warp matrices, against openpilot's own figures."""

import math

import numpy as np
import pytest

from modelkiln_runtime import InputError, nv12_layout, warp_matrix


@pytest.mark.parametrize(
    ("camera", "expected"),
    [((1928, 1208), (2048, 1216, 608, 4_804_608, 2_490_368)), ((1344, 760), (1408, 768, 384, 2_428_928, 1_081_344))],
)
def test_the_layouts_of_comma_cameras(camera, expected):
    layout = nv12_layout(*camera)
    assert (layout.stride, layout.luma_rows, layout.chroma_rows, layout.size, layout.uv_offset) == expected


@pytest.mark.parametrize(
    ("camera", "view", "scale", "x", "y"),
    [
        ((1928, 1208), "road", 2.90989, 219.068, 465.489),
        ((1928, 1208), "wide", 1.24615, 644.985, 414.834),
        ((1928, 1208), "driver", 1, 244, 248),
        ((1344, 760), "road", 1.25440, 350.875, 320.291),
        ((1344, 760), "wide", 0.93462, 432.738, 238.125),
        ((1344, 760), "driver", 0.75, 132, 113),
        ((1164, 874), "road", 1, 326, 389.4),
    ],
)
def test_the_matrices_at_zero_calibration(camera, view, scale, x, y):
    matrix = warp_matrix(camera, view)
    assert matrix.dtype == np.float32
    assert matrix == pytest.approx(np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]]), rel=1e-5, abs=1e-9)


QUARTER, TENTH = math.pi / 2, math.atan(0.1)


@pytest.mark.parametrize(
    ("calibration", "model_pixel", "camera_pixel"),
    [
        ((0, 0, TENTH), (256, 47.6), (600, 400)),
        ((0, TENTH, 0), (256, 47.6), (500, 300)),
        ((QUARTER, 0, 0), (347, 47.6), (500, 500)),
        # Roll first: a ray to the right turns downwards, and the pitch then lifts it to the centre.
        ((QUARTER, TENTH, 0), (347, 47.6), (500, 400)),
        # Pitch before yaw: the yaw then shortens the ray's forward part, which lengthens the lift.
        ((0, TENTH, TENTH), (256, 47.6), (600, 400 - 100 * math.sqrt(1.01))),
    ],
)
def test_a_calibration_turns_the_view_in_roll_then_pitch_then_yaw(calibration, model_pixel, camera_pixel):
    x, y, depth = warp_matrix((1000, 800), "road", calibration, focal_length=1000) @ (*model_pixel, 1)
    assert (x / depth, y / depth) == pytest.approx(camera_pixel, abs=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nv12_layout(1927, 1208), "both sides must be even"),
        (lambda: warp_matrix((1928, 1208), "rear"), "use road, wide, driver"),
        (lambda: warp_matrix((1164, 874), "wide"), "give its focal length"),
        (lambda: warp_matrix((1928, 1208), focal_length=0), "above 0"),
        (lambda: warp_matrix((1928, 1208), calibration=(0, 0)), "roll, pitch, yaw"),
        (lambda: warp_matrix((1928, 1208), calibration=(0, math.nan, 0)), "roll, pitch, yaw"),
    ],
)
def test_what_no_camera_can_be_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
