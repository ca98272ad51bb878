"""Seeded, plausible inputs for a unit.

Sample 0 is the selftest's input, so it is part of the release format: never change what it yields.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..format.signature import Argument, Signature

Array = NDArray[Any]
_SEED = 20260817  # with the matrices below, what IQ.Pilot recomputes on the device
_MATRICES = {
    "tfm": ((0.7, 0.02, 300), (0.01, 0.7, 240), (0, 0, 1)),
    "big_tfm": ((0.5, 0.01, 380), (0.02, 0.5, 300), (0, 0, 1)),
}
# The monitoring warp gives a constant outside the frame, so this starts at the corner, which every camera has.
_MONITORING_MATRICES = {"tfm": ((0.7, 0.02, -1), (0.01, 0.7, -1), (0, 0, 1))}


def sample(signature: Signature, index: int = 0) -> dict[str, Array]:
    random = np.random.default_rng(_SEED + index)
    if signature.is_warp:
        matrices = _MONITORING_MATRICES if signature.monitors else _MATRICES
        return {
            name: np.array(matrices[name], np.float32)
            if name in matrices
            else random.integers(0, 256, argument.size, dtype=np.uint8)
            for name, argument in signature.arguments.items()
        }
    return {name: plausible(name, argument, random) for name, argument in signature.arguments.items()}


def digest(outputs: Mapping[str, Array]) -> str:
    return hashlib.sha256(b"".join(output.tobytes() for output in outputs.values())).hexdigest()


def plausible(name: str, argument: Argument, random: np.random.Generator) -> Array:
    """A value of the kind that an input of this name and dtype gets on the road."""
    return np.asarray(_values(name, argument, random)).astype(argument.dtype).reshape(argument.shape)


def _values(name: str, argument: Argument, random: np.random.Generator) -> Array:
    size, width = argument.size, (argument.shape or (1,))[-1]
    if argument.dtype == "uint8" and argument.bound is None and "mask" not in name:
        return _picture(size, random)
    if "float" not in argument.dtype:
        if "mask" in name:  # as a padded sequence has it: ones, then a few zeros
            return np.arange(size) % width < width - random.integers(0, width // 4 + 1)
        return random.integers(0, argument.bound or 2, size)
    if "img" in name:
        return _picture(size, random) / 128 - 1
    if name == "traffic_convention":
        return np.eye(1, size, int(random.integers(0, size)))
    if "desire" in name and "desired" not in name:
        return (random.random(size) < 0.1) & (np.arange(size) % width > 0)
    return random.random(size) * 2 - 1


def _picture(size: int, random: np.random.Generator) -> Array:
    """Bands of brightness under noise. Noise alone averages out, and every picture would look the same to a model."""
    bands = random.integers(0, 192, 97, dtype=np.uint8)
    return np.repeat(bands, -(-size // len(bands)))[:size] + random.integers(0, 64, size, dtype=np.uint8)
