"""Turns the reference's named inputs into the arguments that a fork passes to a fused model."""

import numpy as np

from modelkiln_runtime.check.warp_reference import Painter, spanning
from modelkiln_runtime.check.watched import arguments
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import FRAMES, IMAGE_QUEUES, MATRICES, Signature
from stages.reference.expected import Arrays

# A fused model that warps is shown frames with the samples' pictures in them. With these views no two pixels fall
# together, in a frame of 1.5 times the picture's sides.
VIEWS = (
    ((0.88, 0.02, 0.03), (-0.02, 0.87, 0.06), (0.04, -0.03, 0.98)),
    ((0.86, -0.03, 0.08), (0.03, 0.89, 0.02), (-0.03, 0.04, 1.01)),
)


class Arguments:
    def __init__(self, signature: Signature, wiring: Wiring) -> None:
        self._signature, self._wiring, self._views = signature, wiring, []
        if camera := signature.camera:
            shape = (6, wiring.model_size[1] // 2, wiring.model_size[0] // 2)
            matrices = spanning(VIEWS, camera, wiring.model_size)
            self._views = [(matrix, Painter(matrix, shape, nv12_layout(*camera))) for matrix in matrices]

    def __call__(self, inputs: Arrays) -> Arrays:
        values = dict(inputs)
        for view, (matrix, painter) in enumerate(self._views):
            values |= {MATRICES[view]: matrix, FRAMES[view]: painter.frame(inputs["warped"][view])}
        for view, (queue, image) in enumerate(IMAGE_QUEUES.items()):
            if image in self._signature.arguments and queue in inputs:  # the fork's warp has already added this frame
                rows = np.concatenate([inputs[queue][1:], inputs["warped"][view : view + 1]])
                values[image] = rows[:: self._wiring.frame_skip]
        return arguments(self._signature, values)
