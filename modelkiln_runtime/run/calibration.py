"""The matrices that map a model's pixels to a known camera's."""

import math
from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from .samples import Array

_FOCAL_LENGTHS = {
    (1928, 1208): {"road": 2648.0, "wide": 567.0, "driver": 567.0},
    (1344, 760): {"road": 1141.5, "wide": 425.25, "driver": 425.25},
    (1164, 874): {"road": 910.0},
}
_MODEL_VIEWS = {"road": (910.0, 256.0, 47.6), "wide": (455.0, 256.0, 151.8), "driver": (567.0, 720.0, 356.0)}
_VIEW_FROM_DEVICE = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])


def warp_matrix(
    camera: tuple[int, int],
    view: str = "road",
    calibration: Sequence[float] = (0, 0, 0),
    focal_length: float | None = None,
) -> Array:
    """The float32 matrix for the model's "road", "wide" or "driver" view, at a (roll, pitch, yaw) in radians.

    `focal_length`, in pixels, is needed for a camera that is not a comma device's.
    """
    if view not in _MODEL_VIEWS:
        raise InputError(f"there is no view {view!r}: use {', '.join(_MODEL_VIEWS)}")
    focal = known_focal_length(camera, view) if focal_length is None else focal_length
    if focal is None:
        raise InputError(f"no {view} camera of {camera[0]}x{camera[1]} is known: give its focal length")
    if not 0 < focal < math.inf:
        raise InputError(f"a focal length is a number of pixels above 0, not {focal}")
    if np.shape(calibration) != (3,) or not np.isfinite(calibration).all():
        raise InputError(f"a calibration is (roll, pitch, yaw) in radians, not {calibration!r}")
    matrix: Array = camera_matrix(camera, focal, calibration) @ np.linalg.inv(_projection(*_MODEL_VIEWS[view]))
    return matrix.astype(np.float32)


def camera_matrix(camera: tuple[int, int], focal_length: float, calibration: Sequence[float]) -> Array:
    """Maps a point, in metres forward, right and down from the camera, to its pixel times its depth."""
    roll, pitch, yaw = calibration
    rotation = _turn(yaw, 0, 1) @ _turn(pitch, 2, 0) @ _turn(roll, 1, 2)
    matrix: Array = _projection(focal_length, camera[0] / 2, camera[1] / 2) @ rotation
    return matrix


def known_focal_length(camera: tuple[int, int], view: str) -> float | None:
    return _FOCAL_LENGTHS.get((camera[0], camera[1]), {}).get(view)


def _projection(focal: float, centre_x: float, centre_y: float) -> Array:
    projection: Array = np.array([[focal, 0, centre_x], [0, focal, centre_y], [0, 0, 1]]) @ _VIEW_FROM_DEVICE
    return projection


def _turn(angle: float, from_axis: int, to_axis: int) -> Array:
    matrix = np.eye(3)
    matrix[from_axis, from_axis] = matrix[to_axis, to_axis] = np.cos(angle)
    matrix[to_axis, from_axis], matrix[from_axis, to_axis] = np.sin(angle), -np.sin(angle)
    return matrix
