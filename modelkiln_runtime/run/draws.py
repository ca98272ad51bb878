"""Random numbers that are the same under every NumPy.

NumPy promises that a seed always gives the same PCG64 words, but not what its `Generator` makes of them. These are the
numbers that `default_rng` gives in NumPy 1.17 to 2, with which releases and IQ.Pilot's own selftest were made.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Draws:
    def __init__(self, seed: int) -> None:
        self._source = np.random.PCG64(seed)
        self._spare = np.empty(0, "<u4")  # the upper half of a word whose lower one was used

    def fractions(self, count: int) -> NDArray[np.float64]:
        """Draws numbers from 0 up to 1."""
        return (self._source.random_raw(count) >> np.uint64(11)) * 2.0**-53

    def below(self, bound: int, count: int) -> NDArray[np.int64]:
        return _scaled(self._halves, 32, bound, count).astype(np.int64)

    def bytes_below(self, bound: int, count: int) -> NDArray[np.uint8]:
        def draw(count: int) -> NDArray[np.uint8]:
            return self._halves(-(-count // 4)).view(np.uint8)

        return draw(count)[:count] if bound == 256 else _scaled(draw, 8, bound, count).astype(np.uint8)

    def _halves(self, count: int) -> NDArray[np.uint32]:
        words = self._source.random_raw((count - len(self._spare) + 1) // 2).astype("<u8", copy=False)
        halves = np.concatenate([self._spare, words.view("<u4")])
        self._spare = halves[count:].copy()
        return halves[:count]


def _scaled(draw: Callable[[int], NDArray[Any]], bits: int, bound: int, count: int) -> NDArray[Any]:
    """Lemire's method: the upper bits of a product with the bound, less the few draws that would bias them."""
    wide = np.dtype(f"u{bits // 4}").type
    found = np.zeros(count if bound == 1 else 0, wide)
    while len(found) < count:
        products = draw(count - len(found)).astype(wide) * wide(bound)
        if least := 2**bits % bound:
            products = products[products & wide(2**bits - 1) >= least]
        found = np.concatenate([found, products >> wide(bits)])
    return found[:count]
