"""Seeded, plausible inputs for a unit.

Sample 0 is the selftest's input, so it is part of the release format: never change what it yields.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..format.signature import Argument, Signature
from .draws import Draws

Array = NDArray[Any]
_SEED = 20260817  # IQ.Pilot repeats the selftest on the device, with this seed and the matrices below
DRIVING_MATRICES = {
    "tfm": ((0.7, 0.02, 300), (0.01, 0.7, 240), (0, 0, 1)),
    "big_tfm": ((0.5, 0.01, 380), (0.02, 0.5, 300), (0, 0, 1)),
}
# The monitoring warp gives a constant outside the frame, so this starts at the corner, which every camera has.
_MONITORING_MATRICES = {"tfm": ((0.7, 0.02, -1), (0.01, 0.7, -1), (0, 0, 1))}


def sample(signature: Signature, index: int = 0) -> dict[str, Array]:
    random = Draws(_SEED + index)
    if signature.is_warp:
        matrices = _MONITORING_MATRICES if signature.monitors else DRIVING_MATRICES
        return {
            name: np.array(matrices[name], np.float32) if name in matrices else random.bytes_below(256, argument.size)
            for name, argument in signature.arguments.items()
        }
    return {name: plausible(name, argument, random) for name, argument in signature.arguments.items()}


def digest(outputs: Mapping[str, Array]) -> str:
    return hashlib.sha256(b"".join(output.tobytes() for output in outputs.values())).hexdigest()


def plausible(name: str, argument: Argument, random: Draws) -> Array:
    """A value of the kind that an input of this name and dtype gets on the road."""
    return np.asarray(_values(name, argument, random)).astype(argument.dtype).reshape(argument.shape)


def _values(name: str, argument: Argument, random: Draws) -> Array:
    size, width = argument.size, (argument.shape or (1,))[-1]
    if argument.dtype == "uint8" and argument.bound is None and "mask" not in name:
        return _picture(size, random)
    if "float" not in argument.dtype:
        if "mask" in name:  # as a padded sequence has it: ones, then a few zeros
            return np.arange(size) % width < width - random.below(width // 4 + 1, 1)
        return random.below(argument.bound or 2, size)
    if "img" in name:
        return _picture(size, random) / 128 - 1
    if name == "traffic_convention":
        return np.eye(1, size, int(random.below(size, 1)[0]))
    if "desire" in name and "desired" not in name:
        return (random.fractions(size) < 0.1) & (np.arange(size) % width > 0)
    return random.fractions(size) * 2 - 1


def _picture(size: int, random: Draws) -> Array:
    """Bands of brightness under noise. Noise alone averages out, and every picture would look the same to a model."""
    bands = random.bytes_below(192, 97)
    return np.repeat(bands, -(-size // len(bands)))[:size] + random.bytes_below(64, size)
