"""Recognises a weight in a JIT's buffers, since tinygrad keeps no record of the layer that a kernel comes from."""

from functools import cache

import numpy as np

from modelkiln_runtime.run.draws import Draws
from modelkiln_runtime.run.samples import Array

_HALVES = 1 << 16


@cache
def _codes() -> Array:
    codes: Array = Draws(0).below(1 << 32, _HALVES).astype(np.uint64)
    codes[[0, _HALVES // 2]] = 0  # the two zeros
    return codes


def fingerprint(values: Array) -> int:
    """It stays the same when the values are reordered, padded with zeros, or rounded to float16."""
    with np.errstate(all="ignore"):
        halves = values.reshape(-1).astype(np.float16).view(np.uint16)
    blocks = np.array_split(halves, 1 + halves.size // (1 << 22))
    return sum(int(np.bincount(block, minlength=_HALVES).astype(np.uint64) @ _codes()) for block in blocks)


def fingerprints_of(data: memoryview) -> list[int]:
    """A buffer does not always say which type of float it holds, so it is read as both."""
    return [fingerprint(np.frombuffer(data, f"f{size}")) for size in (4, 2) if data.nbytes % size == 0]
