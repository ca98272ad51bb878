"""Makes camera frames that a correct warp turns into a given picture, to check a fused model that includes its warp.

Each pixel is put where the matrix will look for it, and next to that where rounding could go either way. The frame is
black elsewhere. With these views no two pixels fall together, in a frame of 1.5 times the picture's sides.
"""

import itertools

import numpy as np

from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.run.samples import Array

# Each matrix maps the picture's unit square to the frame's, with perspective terms.
_VIEWS = {
    "": ((0.88, 0.02, 0.03), (-0.02, 0.87, 0.06), (0.04, -0.03, 1.0)),
    "big_": ((0.86, -0.03, 0.08), (0.03, 0.89, 0.02), (-0.03, 0.04, 1.0)),
}
_NEAR_A_TIE = 0.01  # in pixels; float32 is off by less in the largest frame
_LUMA_CHANNELS = ((0, 0), (1, 0), (0, 1), (1, 1))  # the parity of the row and the column


class Frames:
    def __init__(self, signature: Signature, camera: tuple[int, int], model_size: tuple[int, int]) -> None:
        self._layout, self._size = nv12_layout(*camera), signature.arguments["frame"].size
        to_frame, from_model = np.diag([*camera, 1]), np.diag([1 / model_size[0], 1 / model_size[1], 1])
        self._matrices = {name: (to_frame @ view @ from_model).astype(np.float32) for name, view in _VIEWS.items()}
        self._places = {name: self._places_of(matrix, model_size) for name, matrix in self._matrices.items()}

    def showing(self, warped: Array) -> dict[str, Array]:
        """Returns both frames and both matrices, as arguments from which the warp should make `warped`."""
        arguments: dict[str, Array] = {}
        for (prefix, matrix), picture in zip(self._matrices.items(), warped, strict=True):
            frame = np.zeros(self._size, np.uint8)
            frame[self._places[prefix]] = picture
            arguments |= {f"{prefix}frame": frame, f"{prefix}tfm": matrix}
        return arguments

    def _places_of(self, matrix: Array, size: tuple[int, int]) -> Array:
        """Returns each value's offsets in the frame, with each coordinate rounded both ways, as (4, 6, H/2, W/2)."""
        layout = self._layout
        rows, columns = np.indices((size[1] // 2, size[0] // 2))
        halved = matrix * np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]])
        places = []
        for nudge in itertools.product((-_NEAR_A_TIE, _NEAR_A_TIE), repeat=2):
            luma = (_source(matrix, 2 * columns + column, 2 * rows + row, nudge) for row, column in _LUMA_CHANNELS)
            x, y = _source(halved, columns, rows, nudge)
            chroma = layout.uv_offset + y * layout.stride + 2 * x
            places.append([*(y * layout.stride + x for x, y in luma), chroma, chroma + 1])
        return np.array(places)


def _source(matrix: Array, columns: Array, rows: Array, nudge: tuple[float, ...]) -> tuple[Array, Array]:
    x, y, depth = np.tensordot(matrix.astype(np.float64), [columns, rows, np.ones_like(rows)], 1)
    return np.rint(x / depth + nudge[0]).astype(int), np.rint(y / depth + nudge[1]).astype(int)
