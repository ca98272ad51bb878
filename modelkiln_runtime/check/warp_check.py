"""Holds a compiled warp against NumPy's. The builder does this, and the device does it again for a cross-build."""

from collections.abc import Mapping

import numpy as np

from ..errors import KilnError
from ..format.camera import Nv12Layout, nv12_layout
from ..format.signature import CLAMPED_WARP, FRAMES, IMAGE_QUEUES, MATRICES
from ..run import samples
from ..run.samples import Array
from ..run.unit import Unit
from . import warp_reference as reference

# These map the unit square of the model's picture to that of the frame: the road camera's, then the wide one's.
# A car's calibration is a small angle, so one has so little perspective that it could be taken for none.
_VIEWS = {
    "perspective terms": (
        ((0.83, 0.04, 0.06), (-0.03, 0.79, 0.11), (0.0009, -0.0007, 0.996)),
        ((0.61, -0.05, 0.23), (0.06, 0.57, 0.19), (-0.11, 0.17, 0.97)),
    ),
    "coordinates outside the frame": (
        ((1.71, 0.13, -0.41), (-0.11, 1.63, -0.29), (0.05, 0.07, 1.0)),
        ((-1.53, 0.07, 1.27), (0.09, 1.91, -0.47), (0.03, -0.04, 1.02)),
    ),
}
# openpilot's own figures: the stride, the rows of each plane, and the size. A warp and NumPy's share our formula.
_COMMA_FRAMES = {(1928, 1208): (2048, 1216, 608, 4804608), (1344, 760): (1408, 768, 384, 2428928)}


def check_warp(unit: Unit, camera: tuple[int, int], model_size: tuple[int, int]) -> None:
    """Judges every byte, on frames of noise."""
    signature, layout, inputs = unit.signature, nv12_layout(*camera), samples.sample(unit.signature)
    if camera in _COMMA_FRAMES and layout != Nv12Layout(*camera, *_COMMA_FRAMES[camera]):
        raise KilnError(f"reference: the warp reads {layout}, and openpilot lays that camera's frames out otherwise")
    cases = {"the selftest's inputs": inputs}
    for case, views in _VIEWS.items():
        cases[case] = inputs | dict(zip(MATRICES, reference.spanning(views, camera, model_size), strict=True))
    for case, given in cases.items():
        warped = newest_pictures(unit.run(given))
        pictures = warped.reshape(1, *model_size[::-1]) if signature.monitors else warped
        is_clamped = signature.kind == CLAMPED_WARP or not signature.monitors
        wrong = sum(
            reference.wrong_monitoring_pixels(picture, given[frame], given[matrix], layout, is_clamped)
            for picture, frame, matrix in zip(pictures, FRAMES, MATRICES, strict=False)
        )
        if wrong:
            raise KilnError(f"reference: with {case}, {wrong} of {warped.size} bytes differ from NumPy's warp")


def newest_pictures(outputs: Mapping[str, Array]) -> Array:
    """A warp that keeps the images' queues gives each camera's oldest picture too."""
    if "warped" in outputs:
        return outputs["warped"]
    return np.stack([outputs[image][0, -6:] for image in IMAGE_QUEUES.values()])
