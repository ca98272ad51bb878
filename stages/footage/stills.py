"""Picture files, through Pillow."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from modelkiln_runtime.errors import KilnError
from stages.footage.picture import RATE, Note, Picture, at_model_rate


def is_picture(path: Path) -> bool:
    kind = Image.registered_extensions().get(path.suffix.lower())
    return kind in Image.OPEN and kind != "MPEG"


def pictures(path: Path, note: Note) -> Iterator[Picture]:
    """Yields the file's one picture, or the frames of an animation."""
    with _opened(path) as file:
        if file.format == "MPO" or not getattr(file, "is_animated", False):  # a JPEG's other pictures are previews
            yield _picture(file, path)
        else:
            yield from at_model_rate(_timed(file), path.name, note)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, Image.DecompressionBombError) as error:
        raise KilnError(f"{path} cannot be read as a picture ({error}): replace or remove it") from None


def _timed(file: Image.Image) -> Iterator[tuple[float, float, Picture]]:
    seconds = 0.0
    for frame in ImageSequence.Iterator(file):
        picture = _picture(frame, None)  # a frame's duration is known only once it is loaded
        duration = frame.info.get("duration", 0) / 1000 or 1 / RATE
        yield seconds, duration, picture
        seconds += duration


def _picture(file: Image.Image, path: Path | None) -> Picture:
    upright = ImageOps.exif_transpose(file)
    if upright.mode[0] in "IF":  # `convert` would clip deep values instead of scaling them
        values = np.nan_to_num(np.asarray(upright, np.float64))
        # Floats and 32-bit integers do not say what white is, so it is the first usual value that covers them.
        whites = (65535,) if file.format == "PPM" or "16" in upright.mode else (255, 65535, 2**31 - 1)
        is_fraction = upright.mode == "F" and values.max() <= 2
        white = 1 if is_fraction else next((each for each in whites if values.max() <= each), values.max())
        upright = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    luma, *chroma = upright.convert("RGB").convert("YCbCr").split()
    return Picture((np.asarray(luma), *(np.asarray(plane.reduce(2)) for plane in chroma)), path)
