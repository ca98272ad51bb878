"""Converts pictures to the frames that a warp takes, and a warp's output back to pictures."""

from collections.abc import Sequence

import numpy as np

from modelkiln_runtime.format.camera import MODEL_SIZES, Nv12Layout
from modelkiln_runtime.run.samples import Array


def nv12_frame(planes: Sequence[Array], layout: Nv12Layout, corner: tuple[int, int] = (0, 0)) -> Array:
    """Lays Y, and U and V of half its size, out on a black NV12 frame, from a corner at even pixels."""
    frame, (luma, *chroma), (left, top) = np.zeros(layout.size, np.uint8), planes, corner
    rows = frame[: layout.stride * (layout.luma_rows + layout.chroma_rows)].reshape(-1, layout.stride)
    rows[top:, left:][: len(luma), : luma.shape[1]] = luma
    rows[layout.luma_rows :] = 128
    for column, plane in enumerate(chroma, left):
        rows[layout.luma_rows + top // 2 :, column::2][: len(plane), : plane.shape[1]] = plane
    return frame


def for_model_size(matrix: Array, view: str, model_size: tuple[int, int]) -> Array:
    """Scales a warp matrix, so that a model of an unusual size sees the same view in fewer or more pixels."""
    return matrix * np.array([*np.divide(MODEL_SIZES[view], model_size), 1], np.float32)


def unpacked(planes: Array) -> Array:
    """Y, U and V for each pixel, from the six half-size channels that a driving model takes."""
    height, width = planes.shape[1:]
    luma = planes[:4].reshape(2, 2, height, width).transpose(2, 1, 3, 0).reshape(2 * height, 2 * width)
    return np.stack([luma, *planes[4:].repeat(2, 1).repeat(2, 2)], -1)
