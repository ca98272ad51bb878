"""Converts pictures to the frames that a warp takes, and a warp's output back to pictures."""

import numpy as np

from modelkiln_runtime.format.camera import MODEL_SIZES, Nv12Layout
from modelkiln_runtime.run.samples import Array


def nv12_frame(luma: Array, chroma: Array, layout: Nv12Layout) -> Array:
    """Lays luma and chroma out as an NV12 frame. `chroma` has the shape (H/2, W/2, 2)."""
    frame = np.zeros(layout.size, np.uint8)
    rows = frame[: layout.stride * (layout.luma_rows + layout.chroma_rows)].reshape(-1, layout.stride)
    rows[: layout.height, : layout.width] = luma
    rows[layout.luma_rows :][: layout.height // 2, : layout.width] = chroma.reshape(-1, layout.width)
    return frame


def for_model_size(matrix: Array, view: str, model_size: tuple[int, int]) -> Array:
    """Scales a warp matrix, so that a model of an unusual size sees the same view in fewer or more pixels."""
    return matrix * np.array([*np.divide(MODEL_SIZES[view], model_size), 1], np.float32)


def unpacked(planes: Array) -> Array:
    """Y, U and V for each pixel, from the six half-size channels that a driving model takes."""
    height, width = planes.shape[1:]
    luma = planes[:4].reshape(2, 2, height, width).transpose(2, 1, 3, 0).reshape(2 * height, 2 * width)
    return np.stack([luma, *planes[4:].repeat(2, 1).repeat(2, 2)], -1)
