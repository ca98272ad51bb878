"""Holds a compiled warp against NumPy's. The builder does this, and the device does it again for a cross-build."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..errors import KilnError
from ..format.camera import Nv12Layout
from ..format.signature import CLAMPED_WARP, IMAGE_QUEUES, Signature
from ..run import buffers, samples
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


def check_warp(
    warp: Callable[[Mapping[str, Array]], Array], signature: Signature, layout: Nv12Layout, model_size: Sequence[int]
) -> None:
    for case, inputs in _cases(signature, layout, model_size):
        warped = warp(inputs)
        if signature.monitors:
            picture = warped.reshape(model_size[1], model_size[0])
            clamped = signature.kind == CLAMPED_WARP
            wrong = reference.wrong_monitoring_pixels(picture, inputs["frame"], inputs["tfm"], layout, clamped)
        else:
            wrong = sum(
                reference.wrong_driving_pixels(picture, inputs[f"{prefix}frame"], inputs[f"{prefix}tfm"], layout)
                for picture, prefix in zip(warped, ("", "big_"), strict=True)
            )
        if wrong:
            raise KilnError(f"reference: with {case}, {wrong} of {warped.size} bytes differ from NumPy's warp")


def warped_by(unit: Unit, inputs: Mapping[str, Array]) -> Array:
    """The warp's newest pictures. Where it keeps queues, this checks how they move and what it gives of them."""
    outputs = unit.run(inputs)
    if "warped" in outputs:
        return outputs["warped"]
    newest = []
    for queue, image in IMAGE_QUEUES.items():
        picture = (-1, 6, *outputs[image].shape[2:])
        before, after = inputs[queue].reshape(picture), buffers.read(unit.slots[queue].tensor).reshape(picture)
        if not np.array_equal(after[:-1], before[1:]):
            raise KilnError(f"history: {queue} does not drop its oldest frame and keep the others in order")
        if not np.array_equal(outputs[image].reshape(picture), after[[0, -1]]):
            raise KilnError(f"history: {image} is not the oldest and the newest frame of {queue}")
        newest.append(after[-1])
    return np.stack(newest)


def _cases(signature: Signature, layout: Nv12Layout, size: Sequence[int]) -> Iterator[tuple[str, dict[str, Array]]]:
    inputs = samples.sample(signature)
    yield "the selftest's inputs", inputs
    to_frame, from_model = np.diag([layout.width, layout.height, 1]), np.diag([1 / size[0], 1 / size[1], 1])
    for case, views in _VIEWS.items():
        road, wide = ((to_frame @ np.array(view) @ from_model).astype(np.float32) for view in views)
        yield case, inputs | {"tfm": road, "big_tfm": wide}
