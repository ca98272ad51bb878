"""A picture file of any size, as a frame of a camera that a release has a warp for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.calibration import known_focal_length
from modelkiln_runtime.run.samples import Array
from stages.tools.pictures import nv12_frame

Size = tuple[int, int]
# An unknown camera is taken to see as wide as this one does.
_LOOKALIKES = {"road": (1164, 874), "driver": (1928, 1208)}


@dataclass(frozen=True)
class Frame:
    nv12: Array
    focal_length: float  # in the frame's pixels


def open_picture(path: Path) -> Image.Image:
    """Upright, in RGB."""
    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
            if picture.mode.startswith("I;16"):  # which `convert` would clip, not scale
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise KilnError(f"{path} cannot be read as a picture ({error}): replace or remove it") from None


def camera_for(size: Size, cameras: Sequence[Size]) -> Size:
    return size if size in cameras else max(cameras)


def guess_focal_length(size: Size, view: str) -> float:
    lookalike = _LOOKALIKES[view]
    return (known_focal_length(lookalike, view) or 0) * size[0] / lookalike[0]


def as_frame(picture: Image.Image, focal_length: float, camera: Size) -> Frame:
    """Centred on black, and shrunk only if it does not fit."""
    scale = min(1, camera[0] / picture.width, camera[1] / picture.height)
    fitted = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
    canvas = Image.new("RGB", camera)
    canvas.paste(fitted, ((camera[0] - fitted.width) // 2, (camera[1] - fitted.height) // 2))
    luma, *chroma = canvas.convert("YCbCr").split()
    halved = np.stack([np.asarray(plane.reduce(2)) for plane in chroma], -1)
    return Frame(nv12_frame(np.asarray(luma), halved, nv12_layout(*camera)), focal_length * scale)
