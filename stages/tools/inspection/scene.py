"""A drawn road as a camera would deliver it, and what a warp makes of it. Noise would show nothing to the eye."""

import base64
from collections.abc import Iterator

import numpy as np

from modelkiln_runtime.errors import InputError
from modelkiln_runtime.format.camera import Nv12Layout
from modelkiln_runtime.run.calibration import warp_matrix
from modelkiln_runtime.run.samples import Array
from modelkiln_runtime.run.unit import Unit
from stages.footage.frames import for_model_size, nv12_frame, unpacked
from stages.protocol.inspection import Picture, View

_FOCAL_PER_WIDTH = {"road": 1.37, "wide": 0.3, "driver": 0.3}
_CAMERA_HEIGHT_M, _LANE_M, _CAR_AT_M = 1.2, 3.6, 18
_SKY, _GRASS, _ASPHALT, _PAINT = (196, 152, 108), (116, 104, 112), (84, 130, 127), (236, 128, 128)  # Y, U, V
_CAR, _GLASS = (84, 106, 204), (48, 136, 122)
_SHOWN_WIDTH = 520


def views(unit: Unit, layout: Nv12Layout, size: tuple[int, int]) -> Iterator[View]:
    driving = unit.signature.kind == "driving_warp"
    prefixes = {"road": "", "wide": "big_"} if driving else {"driver": ""}
    scenes = {view: _road(layout, _FOCAL_PER_WIDTH[view] * layout.width) for view in prefixes}
    matrices = {view: _matrix(view, layout, size) for view in prefixes}
    inputs = {f"{prefix}frame": _frame(scenes[view], layout) for view, prefix in prefixes.items()}
    warped = unit.run(inputs | {f"{prefix}tfm": matrices[view] for view, prefix in prefixes.items()})["warped"]
    for view, planes in zip(prefixes, warped, strict=True):
        corners = matrices[view] @ np.array([[0, size[0], size[0], 0], [0, 0, size[1], size[1]], [1, 1, 1, 1]])
        outline = tuple((float(x), float(y)) for x, y in (corners[:2] / corners[2]).T / _shrinking(layout.width))
        picture = unpacked(planes) if driving else _grey(planes.reshape(size[1], size[0]))
        yield View(view, _picture(scenes[view]), outline, _picture(picture))


def _matrix(view: str, layout: Nv12Layout, size: tuple[int, int]) -> Array:
    camera = layout.width, layout.height
    try:
        matrix = warp_matrix(camera, view)
    except InputError:  # not a comma device's camera
        matrix = warp_matrix(camera, view, focal_length=_FOCAL_PER_WIDTH[view] * layout.width)
    return for_model_size(matrix, view, size)


def _road(layout: Nv12Layout, focal: float) -> Array:
    down = (np.arange(layout.height, dtype=np.float32)[:, None] - layout.height / 2) / focal
    right = (np.arange(layout.width, dtype=np.float32)[None, :] - layout.width / 2) / focal
    ahead = _CAMERA_HEIGHT_M / np.maximum(down, 1e-4)
    lanes = np.abs(right * ahead) / _LANE_M
    line = (np.abs(lanes - 1.5) < 0.02) | ((np.abs(lanes - 0.5) < 0.02) & (ahead % 6 < 3))
    across, up = np.abs(right * _CAR_AT_M - 0.3), _CAMERA_HEIGHT_M - down * _CAR_AT_M
    layers = {
        _GLASS: (across < 0.7) & (up > 0.95) & (up < 1.35),
        _CAR: (across < 0.9) & (up > 0.15) & (up < 1.5),
        _SKY: down <= 0,
        _PAINT: line,
        _ASPHALT: lanes < 1.6,
    }
    topmost = np.select(list(layers.values()), range(len(layers)), len(layers))
    scene: Array = np.array([*layers, _GRASS], np.uint8)[topmost]
    return scene


def _frame(scene: Array, layout: Nv12Layout) -> Array:
    return nv12_frame((scene[..., 0], scene[::2, ::2, 1], scene[::2, ::2, 2]), layout)


def _grey(luma: Array) -> Array:
    return np.stack([luma, *[np.full_like(luma, 128)] * 2], -1)


def _shrinking(width: int) -> int:
    return -(-width // _SHOWN_WIDTH)


def _picture(pixels: Array) -> Picture:
    small = pixels[:: (step := _shrinking(pixels.shape[1])), ::step]
    return Picture(small.shape[1], small.shape[0], base64.b64encode(small.tobytes()).decode())
