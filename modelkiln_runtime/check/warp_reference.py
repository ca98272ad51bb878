"""The warps in NumPy, from exact coordinates.

Compilers fuse multiplies and adds as they please, so a coordinate within float32's rounding error of a tie may fall to
either neighbour. Nowhere else may a pixel differ.
"""

from collections.abc import Callable

import numpy as np

from ..format.camera import Nv12Layout
from ..run.samples import Array

_ROUNDING = 2.0**-24
_LUMA_CHANNELS = ((0, 0), (1, 0), (0, 1), (1, 1))  # the parity of the row and the column


def wrong_driving_pixels(actual: Array, frame: Array, matrix: Array, layout: Nv12Layout) -> int:
    """`actual` is one camera's (6, H/2, W/2)."""
    rows, columns = _grid(actual[0])
    luma = frame[: layout.uv_offset].reshape(-1, layout.stride)[: layout.height, : layout.width]
    chroma = frame[layout.uv_offset :][: layout.chroma_rows * layout.stride].reshape(-1, layout.stride)
    chroma = chroma[: layout.height // 2, : layout.width]
    halved = matrix * np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]])
    wrong = sum(
        _wrong(actual[channel], _clamped(luma), matrix, 2 * columns + column, 2 * rows + row)
        for channel, (row, column) in enumerate(_LUMA_CHANNELS)
    )
    return wrong + sum(_wrong(actual[4 + i], _clamped(chroma[:, i::2]), halved, columns, rows) for i in range(2))


def wrong_monitoring_pixels(
    actual: Array, frame: Array, matrix: Array, layout: Nv12Layout, clamped: bool = False
) -> int:
    """`actual` is (H, W)."""
    rows, columns = _grid(actual)
    luma = frame[: layout.uv_offset].reshape(-1, layout.stride)[: layout.height, : layout.width]
    bordered = _clamped(np.pad(luma, 1, "edge") if clamped else np.pad(luma, 1, constant_values=16))
    return _wrong(actual, lambda x, y: bordered(x + 1, y + 1), matrix, columns, rows)


def _grid(picture: Array) -> list[Array]:
    return list(np.indices(picture.shape))


def _clamped(plane: Array) -> Callable[[Array, Array], Array]:
    height, width = plane.shape
    return lambda x, y: plane[np.clip(y, 0, height - 1).astype(int), np.clip(x, 0, width - 1).astype(int)]


def _wrong(actual: Array, pixel: Callable[[Array, Array], Array], matrix: Array, columns: Array, rows: Array) -> int:
    exact = matrix.astype(np.float64)
    points = np.stack([columns.ravel(), rows.ravel(), np.ones(rows.size)])
    projected = exact @ points
    differing = actual.ravel() != pixel(*np.rint(projected[:2] / projected[2]))
    points, projected, values = points[:, differing], projected[:, differing], actual.ravel()[differing]
    coordinates = projected[:2] / projected[2]
    # Three roundings in each sum, and a division that may be a rounded reciprocal and a product.
    sums = 3 * _ROUNDING * (np.abs(exact) @ points) / np.abs(projected[2])
    error = sums[:2] + np.abs(coordinates) * (sums[2] + 5 * _ROUNDING)
    (low_x, low_y), (high_x, high_y) = np.rint(coordinates - error), np.rint(coordinates + error)
    allowed = [values == pixel(x, y) for x in (low_x, high_x) for y in (low_y, high_y)]
    return int((~np.any(allowed, axis=0)).sum())
