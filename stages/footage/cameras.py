"""A camera's lens, and how its pictures reach a model's warp."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.calibration import camera_matrix, known_focal_length, warp_matrix
from modelkiln_runtime.run.samples import Array
from stages.footage.frames import for_model_size, nv12_frame
from stages.footage.picture import Note, Picture, Size

COMMA_TWO, COMMA_THREE, COMMA_FOUR = (1164, 874), (1928, 1208), (1344, 760)  # the size of each one's cameras
_SMALL_COPY = (526, 330)  # every device's qcamera.ts


@dataclass(frozen=True)
class Lens:
    focal_length: float  # across, in the picture's pixels
    stretch: float = 1.0  # the focal length down, over that across
    camera: Size | None = None  # the known camera of which the picture is a resized copy

    @classmethod
    def of(cls, size: Size, view: str, logged: Size | None, given: float | None, note: Note) -> "Lens":
        """`logged` is the size of the device's cameras, if a log tells it. `given` is the user's focal length."""
        camera = size if known_focal_length(size, view) else logged
        if camera and (known := known_focal_length(camera, view)):
            across, down = size[0] / camera[0], size[1] / camera[1]
            return cls(known * across if given is None else given, down / across, camera)
        if given is not None:
            return cls(given)
        if size == _SMALL_COPY:
            note("no log names the device: assuming a comma 3X's lens. A comma four's is wider, so bring the qlog too")
            return cls.of(size, view, COMMA_THREE, None, note)
        lookalike = COMMA_TWO if view == "road" else COMMA_THREE
        guess = (known_focal_length(lookalike, view) or 0) * size[0] / lookalike[0]
        note(f"no camera of {size[0]}x{size[1]} is known: guessing --focal-length {guess:.0f}")
        return cls(guess)


@dataclass(frozen=True)
class Shot:
    """One camera's picture of one moment."""

    picture: Picture
    lens: Lens
    view: str  # that of the camera which took it, though it may stand in for another
    _frames: dict[Size, Array] = field(default_factory=dict)  # views and models that share a shot share its frame

    @property
    def size(self) -> Size:
        return self.picture.size

    def projection(self, calibration: Sequence[float], size: Size) -> Array:
        """Maps a point, in metres forward, right and down, to its pixel in a copy of that size, times its depth."""
        return np.asarray(self._into(size, (0, 0)) @ camera_matrix((0, 0), self.lens.focal_length, calibration))

    def camera_among(self, cameras: Sequence[Size]) -> Size:
        return next((each for each in (self.size, self.lens.camera) if each and each in cameras), max(cameras))

    def frame(self, camera: Size) -> Array:
        """Returns the picture as an NV12 frame of that camera: centred on black, and shrunk only if it does not fit."""
        if camera not in self._frames:
            size, corner = self._place(camera)
            planes = (self.picture if size == self.size else self.picture.resized(size)).planes
            self._frames[camera] = nv12_frame(planes, nv12_layout(*camera), corner)
        return self._frames[camera]

    def matrix(self, camera: Size, view: str, calibration: Sequence[float], model_size: Size) -> Array:
        """Returns the warp matrix that goes with `frame(camera)`."""
        # Driver monitoring takes the calibration as an input, and openpilot never turns its picture.
        turn = (0, 0, 0) if view == "driver" else calibration
        matrix = self._into(*self._place(camera)) @ warp_matrix((0, 0), view, turn, self.lens.focal_length)
        return for_model_size(matrix.astype(np.float32), view, model_size)

    def _into(self, size: Size, corner: Size) -> Array:
        """Maps a pixel, counted from the picture's middle, into a copy of that size which lies at that corner."""
        (width, height), (left, top) = size, corner
        across, down = width / self.size[0], height / self.size[1] * self.lens.stretch
        return np.array([[across, 0, left + width / 2], [0, down, top + height / 2], [0, 0, 1]])

    def _place(self, camera: Size) -> tuple[Size, Size]:
        """Returns the picture's size in the frame, and its corner. That is at even pixels, where chroma begins."""
        scale = min(1, camera[0] / self.size[0], camera[1] / self.size[1])
        width, height = (max(1, round(side * scale)) for side in self.size)
        return (width, height), ((camera[0] - width) // 4 * 2, (camera[1] - height) // 4 * 2)
