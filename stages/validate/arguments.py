"""Turns the reference's named inputs into the arguments that a fork passes to a fused model."""

import numpy as np

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import IMAGE_QUEUES, PACKED, Signature
from stages.reference.expected import Arrays
from stages.validate.frames import Frames


class Arguments:
    def __init__(self, signature: Signature, wiring: Wiring) -> None:
        self._signature, self._wiring = signature, wiring
        self._frames = Frames(signature, signature.camera, wiring.model_size) if signature.camera else None

    def __call__(self, inputs: Arrays) -> Arrays:
        """Returns the JIT's arguments.

        Queues and states that are not among the inputs are left out, and keep their values.
        """
        signature = self._signature
        if self._frames:
            inputs = inputs | self._frames.showing(inputs["warped"])
        for camera, (queue, image) in enumerate(IMAGE_QUEUES.items()):
            if image in signature.arguments and queue in inputs:  # the fork's warp has already added this frame
                rows = np.concatenate([inputs[queue][1:], inputs["warped"][camera : camera + 1]])
                inputs = inputs | {image: rows[:: self._wiring.frame_skip]}
        if signature.packed:
            inputs = inputs | {PACKED: np.concatenate([inputs[name].reshape(-1) for name in signature.packed])}
        return {name: inputs[name].reshape(spec.shape) for name, spec in signature.arguments.items() if name in inputs}
