"""The warps in NumPy, from exact coordinates.

Compilers fuse multiplies and adds as they please, so a coordinate within float32's rounding error of a tie may fall to
either neighbour. Nowhere else may a pixel differ.

A driving model's picture has the shape (6, H/2, W/2), and driver monitoring's (H, W).
"""

import functools
from dataclasses import dataclass

import numpy as np

from ..format.camera import Nv12Layout
from ..run.draws import Draws
from ..run.samples import Array

_ROUNDING = 2.0**-24
_LUMA_CHANNELS = ((0, 0), (1, 0), (0, 1), (1, 1))  # the parity of the row and the column
BORDER = 16  # what driver monitoring sees outside the frame
_NEAR_A_TIE = 0.05  # pixels. Rounding errors are far smaller, so only such coordinates need theirs worked out.


@dataclass(frozen=True)
class Sources:
    """Where in a frame a correct warp may find each value of its flat picture."""

    offsets: Array  # a coordinate outside the frame is clamped to it
    outside: Array  # whether it was
    tied: Array  # the indices of the values that have other offsets too
    tied_offsets: Array  # this and the next have the shape (4, len(tied)): each coordinate, rounded both ways
    tied_outside: Array


def sources(matrix: Array, shape: tuple[int, ...], layout: Nv12Layout) -> Sources:
    exact = matrix.astype(np.float64)
    rows, columns = np.indices(shape[-2:], sparse=True)
    if len(shape) == 2:
        return _plane(exact, columns, rows, (layout.width, layout.height), (0, 1, layout.stride))
    size, halved = (layout.width, layout.height), exact * np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]])
    planes = [_plane(exact, 2 * columns + x, 2 * rows + y, size, (0, 1, layout.stride)) for y, x in _LUMA_CHANNELS]
    for start in (layout.uv_offset, layout.uv_offset + 1):
        planes.append(_plane(halved, columns, rows, (size[0] // 2, size[1] // 2), (start, 2, layout.stride)))
    joined = {name: np.concatenate([vars(each)[name] for each in planes], -1) for name in vars(planes[0])}
    tied = np.concatenate([each.tied + number * each.offsets.size for number, each in enumerate(planes)])
    return Sources(**joined | {"tied": tied})


def _plane(matrix: Array, columns: Array, rows: Array, size: tuple[int, int], steps: tuple[int, int, int]) -> Sources:
    """`steps` has the offset of the plane, and those from one column and from one row to the next."""

    def project(matrix: Array, columns: Array, rows: Array) -> Array:
        return np.stack([(a * columns + (b * rows + c)).ravel() for a, b, c in matrix])

    def place(x: Array, y: Array) -> tuple[Array, Array]:
        column, row = x.clip(0, size[0] - 1), y.clip(0, size[1] - 1)
        return (steps[0] + steps[1] * column + steps[2] * row).astype(np.int32), (column != x) | (row != y)

    projected = project(matrix, columns, rows)
    exact = projected[:2] / projected[2]
    nearest = np.rint(exact)
    near = np.flatnonzero((np.abs(exact - nearest) > 0.5 - _NEAR_A_TIE).any(axis=0))
    row, column = np.divmod(near, columns.size)
    exact, depth = exact[:, near], np.abs(projected[2, near])
    # Three roundings in each sum, and a division that may be a rounded reciprocal and a product.
    sums = 3 * _ROUNDING * project(np.abs(matrix), columns.ravel()[column], rows.ravel()[row]) / depth
    error = sums[:2] + np.abs(exact) * (sums[2] + 5 * _ROUNDING)
    low, high = np.rint(exact - error), np.rint(exact + error)
    is_tied = (low != high).any(axis=0)
    (low_x, low_y), (high_x, high_y) = low[:, is_tied], high[:, is_tied]
    ways = np.stack([low_x, high_x] * 2), np.stack([low_y, low_y, high_y, high_y])
    return Sources(*place(*nearest), near[is_tied], *place(*ways))


def wrong_driving_pixels(actual: Array, frame: Array, matrix: Array, layout: Nv12Layout) -> int:
    return wrong_monitoring_pixels(actual, frame, matrix, layout, clamped=True)


def wrong_monitoring_pixels(
    actual: Array, frame: Array, matrix: Array, layout: Nv12Layout, clamped: bool = False
) -> int:
    def read(offsets: Array, outside: Array) -> Array:
        return frame[offsets] if clamped else np.where(outside, BORDER, frame[offsets])

    found, values = sources(matrix, actual.shape, layout), actual.ravel()
    is_right = values == read(found.offsets, found.outside)
    is_right[found.tied] = (values[found.tied] == read(found.tied_offsets, found.tied_outside)).any(axis=0)
    return int((~is_right).sum())


class Painter:
    """Paints a scene into a camera's frame, so that every correct warp gives the same picture of it, to the byte.

    Each value goes where the matrix will look for it. Values that share a byte of the frame become one value, as they
    do where the warp clamps or near a tie. So the picture is the scene itself only if the matrix keeps them all apart.
    The rest of the frame is noise, which shows in a warp that reads a wrong byte.
    """

    def __init__(self, matrix: Array, shape: tuple[int, ...], layout: Nv12Layout) -> None:
        found, self._size = sources(matrix, shape, layout), layout.size
        owners = np.full(layout.size, -1, np.int32)  # for each byte, the index of its value in the flat scene
        np.maximum.at(owners, found.offsets, np.arange(border := found.offsets.size, dtype=np.int32))
        if len(shape) == 2:  # the edge gets the border's value, since some of driver monitoring's warps clamp
            owners[found.offsets[found.outside]] = owners[found.tied_offsets[found.tied_outside]] = border
        tied = found.tied_offsets
        while (owners[tied] != (shared := owners[tied].max(axis=0))).any():
            np.maximum.at(owners, tied, np.broadcast_to(shared, tied.shape))
        # NumPy would otherwise widen these indices again for every frame.
        self._places = np.concatenate([found.offsets, tied.ravel()], dtype=np.intp)
        self._owners = owners[self._places].astype(np.intp)

    def picture(self, scene: Array) -> Array:
        return self._values(scene)[: scene.size].reshape(scene.shape)

    def frame(self, scene: Array) -> Array:
        frame = _noise(self._size).copy()
        frame[self._places] = self._values(scene)
        return frame

    def _values(self, scene: Array) -> Array:
        values: Array = np.append(scene, np.uint8(BORDER)).take(self._owners)
        return values


@functools.lru_cache(2)
def _noise(size: int) -> Array:
    return Draws(0).bytes_below(256, size)


def spanning(views: object, camera: tuple[int, ...], model_size: tuple[int, ...]) -> Array:
    """Returns the warp matrices for `views`, which map the unit square of the model's picture to that of the frame."""
    to_frame, from_model = np.diag([*camera, 1]), np.diag([1 / model_size[0], 1 / model_size[1], 1])
    matrices: Array = (to_frame @ np.array(views) @ from_model).astype(np.float32)
    return matrices
