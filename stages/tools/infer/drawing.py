"""Draws what a model saw, and what it predicted."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from modelkiln_runtime.format.quantities import LINE_METRES
from modelkiln_runtime.run.samples import Array
from stages.footage.frames import unpacked

_SIZE, _CAR = (480, 720), (240, 690)  # in pixels
_PIXELS_PER_METRE = (20.0, 6.5)  # across and ahead: on one scale, a road would be a sliver
_LINE_DISTANCES = np.array(LINE_METRES)
_CAMERA_HEIGHT, _HALF_CAR, _NEAREST = 1.22, 0.9, 1.0  # metres
_GROUND, _GRID, _TEXT = (24, 26, 30), (52, 56, 62), (170, 174, 180)
LANE, EDGE, PLAN = (255, 255, 255), (240, 90, 80), (70, 220, 120)


def driving_view(warped: Array) -> Image.Image:
    """The cameras one above the other, from the warp's (cameras, 6, H/2, W/2)."""
    pixels = np.concatenate([unpacked(planes) for planes in warped])
    return Image.frombytes("YCbCr", (pixels.shape[1], pixels.shape[0]), pixels.tobytes()).convert("RGB")


def from_above(outputs: Mapping[str, Array], caption: str) -> Image.Image | None:
    """Draws the plan and the lines from above, or returns None if the model gives neither."""
    plan, lanes, edges = _parts(outputs)
    if plan is None and lanes is None and edges is None:
        return None
    picture = Image.new("RGB", _SIZE, _GROUND)
    pen = ImageDraw.Draw(picture)
    _grid(pen)
    for edge in () if edges is None else edges:
        _line(pen, _LINE_DISTANCES, edge[:, 0], EDGE, 2)
    for lane, shade in zip(() if lanes is None else lanes, _shades(outputs), strict=False):
        _line(pen, _LINE_DISTANCES, lane[:, 0], (shade, shade, shade), 2)
    if plan is not None:
        _line(pen, plan[:, 0], plan[:, 1], PLAN, 4)
    pen.rectangle((0, 0, _SIZE[0], 34), _GROUND)
    pen.text((8, 4), caption, _TEXT)
    for left, label, colour in ((8, "plan", PLAN), (48, "lane lines", LANE), (112, "road edges", EDGE)):
        pen.text((left, 19), label, colour)
    return picture


def on_the_road(picture: Image.Image, outputs: Mapping[str, Array], camera_matrix: Array, caption: str) -> Image.Image:
    """Draws the plan, as a band of the car's width, and the lines onto the camera's picture."""
    (plan, lanes, edges), picture = _parts(outputs), picture.convert("RGB")
    pen, width = ImageDraw.Draw(picture, "RGBA"), max(2, picture.width // 300)
    if plan is not None:
        left, right = (plan[:, :3] + (0, side, _CAMERA_HEIGHT) for side in (-_HALF_CAR, _HALF_CAR))
        if len(outline := _projected(left, camera_matrix) + _projected(right, camera_matrix)[::-1]) > 2:
            pen.polygon(outline, (*PLAN, 110))
    colours = [(*LANE, shade) for shade in _shades(outputs)]
    for lines, inks in ((edges, [(*EDGE, 255)] * 2), (lanes, colours)):
        for line, ink in zip(() if lines is None else lines, inks, strict=False):
            pen.line(_projected(np.column_stack([_LINE_DISTANCES, line]), camera_matrix), ink, width)
    pen.text((3 * width, 2 * width), caption, LANE, font_size=6 * width, stroke_width=1, stroke_fill=_GROUND)
    return picture


def _projected(points: Array, camera_matrix: Array) -> list[tuple[float, float]]:
    seen = points[np.isfinite(points).all(axis=1)] @ camera_matrix.T
    seen = seen[seen[:, 2] > _NEAREST]
    return [(x, y) for x, y in (seen[:, :2] / seen[:, 2:]).clip(-3e4, 3e4).tolist()]


def _parts(outputs: Mapping[str, Array]) -> list[Array | None]:
    return [outputs[name][0] if f"{name}_stds" in outputs else None for name in ("plan", "lane_lines", "road_edges")]


def _shades(outputs: Mapping[str, Array]) -> list[int]:
    """Returns each lane line's brightness, which grows with its probability."""
    likelihoods = outputs.get("lane_lines_prob", np.ones((1, 8)))[0, 1::2]  # each line has two: absent, then present
    return [round(90 + 165 * float(likelihood)) for likelihood in np.nan_to_num(likelihoods)]


def _grid(pen: ImageDraw.ImageDraw) -> None:
    for ahead in range(0, 101, 20):
        _, row = _pixel(ahead, 0)
        pen.line((0, row, _SIZE[0], row), _GRID)
        pen.text((4, row + 1), f"{ahead} m", _TEXT)
    for right in range(-10, 11, 5):
        column, _ = _pixel(0, right)
        pen.line((column, 0, column, _CAR[1]), _GRID)
        pen.text((column, _CAR[1] + 14), f"{right} m", _TEXT, anchor="mm")


def _line(pen: ImageDraw.ImageDraw, ahead: Array, right: Array, colour: tuple[int, int, int], width: int) -> None:
    points = np.stack([ahead, right], axis=1).clip(-1e3, 1e3)
    pen.line([_pixel(*point) for point in points[np.isfinite(points).all(axis=1)].tolist()], colour, width)


def _pixel(ahead: float, right: float) -> tuple[float, float]:
    return _CAR[0] + right * _PIXELS_PER_METRE[0], _CAR[1] - ahead * _PIXELS_PER_METRE[1]
