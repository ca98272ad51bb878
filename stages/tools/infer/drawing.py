"""Draws what a model saw, and what it predicted."""

import functools

import numpy as np
from PIL import Image, ImageDraw

from modelkiln_runtime.run.samples import Array
from stages.footage.frames import unpacked
from stages.tools.infer.scene import Scene, projected

_SIZE, _CAR = (480, 720), (240, 690)  # in pixels
_PIXELS_PER_METRE = (20.0, 6.5)  # across and ahead: on one scale, a road would be a sliver
_GROUND, _GRID, _TEXT = (24, 26, 30), (52, 56, 62), (170, 174, 180)
LANE, EDGE, PLAN = (255, 255, 255), (240, 90, 80), (70, 220, 120)


def driving_view(warped: Array) -> Image.Image:
    """The cameras one above the other, from the warp's (cameras, 6, H/2, W/2)."""
    pixels = np.concatenate([unpacked(planes) for planes in warped])
    return Image.frombytes("YCbCr", (pixels.shape[1], pixels.shape[0]), pixels.tobytes()).convert("RGB")


def from_above(scene: Scene, caption: str) -> Image.Image | None:
    """Draws the plan and the lines from above, or returns None if the model gives neither."""
    if not (len(scene.path) or scene.lanes or scene.edges):
        return None
    picture = Image.new("RGB", _SIZE, _GROUND)
    pen = ImageDraw.Draw(picture)
    _grid(pen)
    for edge in scene.edges:
        _line(pen, edge, EDGE, 2)
    for lane, shade in zip(scene.lanes, _shades(scene), strict=False):
        _line(pen, lane, (shade, shade, shade), 2)
    _line(pen, scene.path, PLAN, 4)
    pen.rectangle((0, 0, _SIZE[0], 34), _GROUND)
    pen.text((8, 4), caption, _TEXT)
    for left, label, colour in ((8, "plan", PLAN), (48, "lane lines", LANE), (112, "road edges", EDGE)):
        pen.text((left, 19), label, colour)
    return picture


def on_the_road(picture: Image.Image, scene: Scene, projection: Array, caption: str) -> Image.Image:
    """Draws the plan, as a band of the car's width, and the lines onto the camera's RGB picture, and returns it."""
    pen, width = ImageDraw.Draw(picture, "RGBA"), max(2, picture.width // 300)
    left, right = scene.band
    if len(outline := _pixels(np.concatenate([left, right[::-1]]), projection)) > 4:
        pen.polygon(outline, (*PLAN, 110))
    colours = [(*LANE, shade) for shade in _shades(scene)]
    for lines, inks in ((scene.edges, [(*EDGE, 255)] * 2), (scene.lanes, colours)):
        for line, ink in zip(lines, inks, strict=False):
            pen.line(_pixels(line, projection), ink, width)
    lettering = _lettering(caption, 6 * width)
    picture.paste(lettering, (3 * width, 2 * width), lettering)
    return picture


@functools.cache
def _lettering(text: str, size: int) -> Image.Image:
    """Text takes longer to draw than all else on a frame, so it is drawn once."""
    picture = Image.new("RGBA", (size * (len(text) + 1), 2 * size))
    ImageDraw.Draw(picture).text((1, 1), text, LANE, font_size=size, stroke_width=1, stroke_fill=_GROUND)
    return picture


def _pixels(points: Array, projection: Array) -> list[float]:
    pixels = projected(points, projection)
    return list(pixels[np.isfinite(pixels).all(axis=1)].clip(-3e4, 3e4).ravel().tolist())


def _shades(scene: Scene) -> list[int]:
    """Returns each lane line's brightness, which grows with its odds."""
    return [round(90 + 165 * odds) for odds in scene.lane_odds.tolist()]


def _grid(pen: ImageDraw.ImageDraw) -> None:
    for ahead in range(0, 101, 20):
        _, row = _pixel(ahead, 0)
        pen.line((0, row, _SIZE[0], row), _GRID)
        pen.text((4, row + 1), f"{ahead} m", _TEXT)
    for right in range(-10, 11, 5):
        column, _ = _pixel(0, right)
        pen.line((column, 0, column, _CAR[1]), _GRID)
        pen.text((column, _CAR[1] + 14), f"{right} m", _TEXT, anchor="mm")


def _line(pen: ImageDraw.ImageDraw, points: Array, colour: tuple[int, int, int], width: int) -> None:
    points = points[:, :2].clip(-1e3, 1e3)
    pen.line([_pixel(*point) for point in points[np.isfinite(points).all(axis=1)].tolist()], colour, width)


def _pixel(ahead: float, right: float) -> tuple[float, float]:
    return _CAR[0] + right * _PIXELS_PER_METRE[0], _CAR[1] - ahead * _PIXELS_PER_METRE[1]
