"""A picture as a video holds it, and the rate at which a model takes pictures."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run.samples import Array

Size = tuple[int, int]
Note = Callable[[str], None]  # tells the user what was assumed or skipped

RATE = 20  # frames a second, at which models run
_LONGEST_PAUSE_S = 2  # a longer one between two frames is a cut


class NoFrames(KilnError):
    """A video gives no frame, or no further one, though none that it gave was damaged."""


@dataclass(frozen=True)
class Picture:
    planes: tuple[Array, ...]  # Y, then U and V at half its size, rounded up
    file: Path | None = None  # this is None for a frame of a video or of an animation

    @property
    def size(self) -> Size:
        return self.planes[0].shape[1], self.planes[0].shape[0]

    def resized(self, size: Size) -> "Picture":
        half = (size[0] + 1) // 2, (size[1] + 1) // 2
        return Picture(tuple(map(np.asarray, map(_resized, self.planes, (size, half, half)))), self.file)

    def rgb(self, size: Size) -> Image.Image:
        luma, *chroma = self.planes
        coarse = (Image.fromarray(plane).resize(size, Image.Resampling.NEAREST) for plane in chroma)
        return Image.merge("YCbCr", [_resized(luma, size), *coarse]).convert("RGB")


def _resized(plane: Array, size: Size) -> Image.Image:
    return Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR, reducing_gap=1)


def at_model_rate(timed: Iterable[tuple[float, float, Picture]], name: str, note: Note) -> Iterator[Picture]:
    """Takes each picture with its time and its duration, and yields the one on show at each tick of `RATE`."""
    ticks, start, shown = 0, 0.0, None

    def until(end: float, picture: Picture) -> Iterator[Picture]:
        nonlocal ticks
        # The tick is looked at a little late, so that rounded times cannot drop one frame and repeat the next.
        for repeat in range(max(int(np.ceil((end - start) * RATE - 0.25)) - ticks, not ticks)):
            if repeat:
                note(f"{name} has fewer than {RATE} frames a second: repeating frames, which makes motion jerky")
            ticks += 1
            yield picture

    for seconds, duration, picture in timed:
        if shown and 0 <= seconds - shown[0] <= _LONGEST_PAUSE_S:
            yield from until(seconds, shown[2])
        else:
            if shown:
                note(f"the times in {name} jump: taking that for a cut")
                yield shown[2]
                ticks += 1
            start = seconds - ticks / RATE
        shown = seconds, duration, picture
    if shown:
        yield from until(shown[0] + min(shown[1] or 1 / RATE, _LONGEST_PAUSE_S), shown[2])
