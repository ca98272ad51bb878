"""Holds a compiled warp against NumPy's. The builder does this, and the device does it again for a cross-build."""

from collections.abc import Mapping

import numpy as np

from ..errors import KilnError
from ..format.camera import nv12_layout
from ..format.signature import CLAMPED_WARP, FRAMES, IMAGE_QUEUES, MATRICES
from ..run import samples
from ..run.samples import Array
from ..run.unit import Unit
from . import warp_reference as reference

# These map the unit square of the model's picture to that of the frame: the road camera's, then the wide one's.
_VIEWS = {
    "perspective terms": (
        ((0.83, 0.04, 0.06), (-0.03, 0.79, 0.11), (0.09, -0.13, 1.0)),
        ((0.61, -0.05, 0.23), (0.06, 0.57, 0.19), (-0.11, 0.17, 0.97)),
    ),
    "coordinates outside the frame": (
        ((1.71, 0.13, -0.41), (-0.11, 1.63, -0.29), (0.05, 0.07, 1.0)),
        ((-1.53, 0.07, 1.27), (0.09, 1.91, -0.47), (0.03, -0.04, 1.02)),
    ),
}


def check_warp(unit: Unit, camera: tuple[int, int], model_size: tuple[int, int]) -> None:
    """Judges every byte, on frames of noise."""
    signature, layout, inputs = unit.signature, nv12_layout(*camera), samples.sample(unit.signature)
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
