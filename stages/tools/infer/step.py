"""The arguments of one step of a replay, and which bytes of its frames matter."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln_runtime.check.warp_reference import BORDER, Sources, sources
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.samples import Array


@dataclass(frozen=True)
class Step:
    """Its frames may be overwritten by those of the next step."""

    camera: tuple[int, int]
    frames: list[Array]  # by view, as are the matrices
    matrices: list[Array]
    keywords: dict[str, Any]
    is_pictured: bool  # whether the user gets pictures of it


class Warps:
    """Knows where a warp reads. That is slow to work out, so it is kept while the calibration stays."""

    def __init__(self, picture_shape: tuple[int, ...]) -> None:
        self._shape = picture_shape
        self._matrices = b""
        self._sources: list[Sources] = []

    def sources(self, step: Step) -> list[Sources]:
        """Returns the very same list until a matrix changes."""
        if (matrices := np.array(step.matrices).tobytes()) != self._matrices:
            self._sources = [sources(each, self._shape, nv12_layout(*step.camera)) for each in step.matrices]
            self._matrices = matrices
        return self._sources

    def pictures(self, step: Step) -> Array:
        pictures = []
        for frame, found in zip(step.frames, self.sources(step), strict=True):
            pictures.append(picture := frame[found.offsets])
            if len(self._shape) == 2:  # a driving warp repeats the frame's edge, and driver monitoring's does not
                picture[found.outside] = BORDER
        return np.reshape(pictures, (-1, *self._shape))
