"""The part of a frame that a warp reads. For a comma device's cameras, that is about a fifth."""

import math

from ..format.camera import Nv12Layout
from ..run.samples import Array

_MARGIN = 4  # pixels. Rounding to the nearest chroma sample moves a point by one.
_ROUNDING = 1e-6  # several times what float32 loses of a sum of three products

Span = tuple[int, int]  # the first luma pixel, and one past the last. Both are even.


def as_rows(frame: Array, layout: Nv12Layout) -> Array:
    return frame[: frame.size - frame.size % layout.stride].reshape(-1, layout.stride)


def windows(matrix: Array, layout: Nv12Layout, model_size: tuple[int, int]) -> list[tuple[slice, slice]]:
    """Into `as_rows` of a frame: one for luma, and one for chroma."""
    across, (top, bottom) = _crop(matrix, layout, model_size)
    chroma = slice(layout.luma_rows + top // 2, layout.luma_rows + bottom // 2)
    return [(rows, slice(*across)) for rows in (slice(top, bottom), chroma)]


def _crop(matrix: Array, layout: Nv12Layout, model_size: tuple[int, int]) -> tuple[Span, Span]:
    """A picture that lies in front of the camera lies between its corners. Any other gets the whole frame."""
    (width, height), rows = model_size, matrix.tolist()
    xs, ys, depths = ((c, a * width + c, b * height + c, a * width + b * height + c) for a, b, c in rows)
    x_terms, y_terms, depth_terms = (abs(a) * width + abs(b) * height + abs(c) for a, b, c in rows)
    nearest, terms = min(depths), max(x_terms, y_terms)
    if not (nearest > max(1e-3 * depth_terms, 1e-20) and max(terms, depth_terms) < 1e20):
        return (0, layout.width), (0, layout.height)
    margin = _MARGIN + _ROUNDING * terms / nearest * (1 + depth_terms / nearest)

    def span(values: tuple[float, ...], count: int) -> Span:
        points = [value / depth for value, depth in zip(values, depths, strict=True)]
        first, last = math.floor((min(points) - margin) / 2), math.ceil((max(points) + margin) / 2)
        return min(max(2 * first, 0), count - 2), min(max(2 * last, 2), count)  # outside, the edge is read

    return span(xs, layout.width), span(ys, layout.height)
