"""Reads footage as each camera's pictures, from a comma segment's folder, a video, or a folder of pictures."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image, ImageOps

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.calibration import camera_matrix, known_focal_length, warp_matrix
from modelkiln_runtime.run.samples import Array
from stages.footage.frames import for_model_size, nv12_frame
from stages.process.channel import channel
from stages.protocol.extras import install_hint
from stages.protocol.footage import SEGMENT_FILES

Size = tuple[int, int]

# An unknown camera is assumed to have the field of view of the known camera with this size.
_LOOKALIKES = {"road": (1164, 874), "wide": (1928, 1208), "driver": (1928, 1208)}
_SMALL_COPY, _ITS_ORIGINAL = (526, 330), (1928, 1208)  # qcamera.ts


@dataclass(frozen=True)
class Shot:
    """One camera's picture of one moment."""

    picture: Image.Image  # in YCbCr
    focal_length: float  # in its pixels
    file: Path | None  # this is None for a frame of a video

    @property
    def size(self) -> Size:
        return self.picture.size

    def rgb(self, size: Size | None = None) -> Image.Image:
        """Returns the picture to show, at its own size or another."""
        return self.picture.resize(size or self.size).convert("RGB")

    def projection(self, calibration: Sequence[float]) -> Array:
        """Maps a point, in metres forward, right and down, to its pixel at the picture's own size, times its depth."""
        return camera_matrix(self.size, self.focal_length, calibration)

    def frame(self, camera: Size) -> Array:
        """Returns the picture as an NV12 frame of that camera: centred on black, and shrunk only if it does not fit."""
        scale = self._scale(camera)
        fitted = self.picture.resize([max(1, round(side * scale)) for side in self.picture.size])
        canvas = Image.new("YCbCr", camera, (0, 128, 128))
        canvas.paste(fitted, ((camera[0] - fitted.width) // 2, (camera[1] - fitted.height) // 2))
        luma, *chroma = canvas.split()
        halved = np.stack([np.asarray(plane.reduce(2)) for plane in chroma], -1)
        return nv12_frame(np.asarray(luma), halved, nv12_layout(*camera))

    def matrix(self, camera: Size, view: str, calibration: Sequence[float], model_size: Size) -> Array:
        """Returns the warp matrix that goes with `frame(camera)`."""
        matrix = warp_matrix(camera, view, calibration, self.focal_length * self._scale(camera))
        return for_model_size(matrix, view, model_size)

    def camera_among(self, cameras: Sequence[Size]) -> Size:
        return self.picture.size if self.picture.size in cameras else max(cameras)

    def _scale(self, camera: Size) -> float:
        return min(1, camera[0] / self.picture.width, camera[1] / self.picture.height)


def shots(footage: Path, views: Sequence[str], focal_length: float | None = None) -> Iterator[dict[str, Shot]]:
    """Yields each moment's pictures, by view. If a view has no camera of its own, the road camera stands in."""
    sources = {view: _source(footage, view) for view in views}
    distinct = list(dict.fromkeys(sources.values()))
    streams = [_shots(path, _view_of(path, views[0]), focal_length) for path in distinct]
    for moment in zip(*streams, strict=False):  # a segment's cameras may end a frame apart
        yield {view: moment[distinct.index(path)] for view, path in sources.items()}


def video_module(purpose: str) -> ModuleType:
    try:
        from stages.footage import video  # PyAV is an extra
    except ModuleNotFoundError:
        raise KilnError(f"{purpose} needs PyAV: {install_hint('footage')}") from None
    return video


def _source(footage: Path, view: str) -> Path:
    if not footage.is_dir():
        return footage
    own, road = ([footage / name for name in SEGMENT_FILES[each]] for each in (view, "road"))
    found = next((path for path in (*own, *road) if path.exists()), footage)
    if found != footage and found not in own:
        channel.note(f"the segment has no {own[0].name}, so {found.name} stands in for it")
    return found


def _view_of(path: Path, usual: str) -> str:
    return next((view for view, names in SEGMENT_FILES.items() if path.name.endswith(names)), usual)


def _shots(source: Path, view: str, focal_length: float | None) -> Iterator[Shot]:
    pictures = _pictures(source)
    first, first_file = next(pictures)
    focal_length = _focal_length(first.size, view) if focal_length is None else focal_length
    for picture, file in itertools.chain([(first, first_file)], pictures):
        if picture.size != first.size:
            where = f"{file} is {picture.size}, and {first_file.name} is" if file and first_file else None
            raise KilnError(f"{where or f'{source} changes its size from'} {first.size}: give frames of one camera")
        yield Shot(picture, focal_length, file)


def _pictures(source: Path) -> Iterator[tuple[Image.Image, Path | None]]:
    suffixes = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN and kind != "MPEG"
    }
    if source.is_dir():
        paths = [path for path in source.iterdir() if path.suffix.lower() in suffixes and not path.name.startswith(".")]
        if not paths:
            raise KilnError(
                f"{source} holds no pictures, and no fcamera.hevc or qcamera.ts: "
                "name a video, a picture, a folder of pictures or one segment's folder"
            )
        paths.sort(key=lambda path: (re.sub(r"\d+", lambda number: number[0].zfill(32), path.name), path.name))
        return ((open_picture(path), path) for path in paths)
    if source.suffix.lower() in suffixes:
        return iter([(open_picture(source), source)])
    return ((picture, None) for picture in video_module(f"reading {source.name}").frames(source))


def open_picture(path: Path) -> Image.Image:
    """Opens a picture, turns it upright and converts it to YCbCr."""
    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
            if picture.mode.startswith("I;16"):  # `convert` would clip 16-bit values instead of scaling them
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB").convert("YCbCr")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise KilnError(f"{path} cannot be read as a picture ({error}): replace or remove it") from None


def _focal_length(size: Size, view: str) -> float:
    if known := known_focal_length(size, view):
        return known
    lookalike = _ITS_ORIGINAL if size == _SMALL_COPY else _LOOKALIKES[view]
    guess = (known_focal_length(lookalike, view) or 0) * size[0] / lookalike[0]
    if size != _SMALL_COPY:
        channel.note(f"no camera of {size[0]}x{size[1]} is known: guessing --focal-length {guess:.0f}")
    return guess
