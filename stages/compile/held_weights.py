"""Notes a JIT's weights before it is written, so that validation can find them again in the file that ships.

Parity misses a spoilt weight in a part that the samples leave off, and the twin has weights of its own.
"""

import io
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

from tinygrad.device import Buffer

from modelkiln_runtime.collector import no_collections
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import containers, memory


def noted(jit: Any) -> tuple[tuple[int, int], ...]:
    """Each weight's size and checksum, in a pickle's order. The JIT must not have run, or results would count."""
    contents = (bytes(memory.read(each)) for each in _buffers(jit))
    return tuple((len(each), zlib.crc32(each)) for each in contents if each != bytes(len(each)))


def check(jit: Any, weights: Sequence[tuple[int, int]]) -> None:
    """A loaded JIT may have further buffers between those that were noted."""
    found = iter(_buffers(jit) if weights else ())
    for size, checksum in weights:
        if not any(each.nbytes == size and zlib.crc32(memory.read(each)) == checksum for each in found):
            raise KilnError(f"load: a weight of {size:,} bytes is not as it was compiled. Please report it")


@no_collections()
def _buffers(jit: Any) -> list[Buffer]:
    found = []

    def note(buffer: Buffer) -> Any:
        found.append(buffer)
        return int, ()

    pickler = pickle.Pickler(io.BytesIO(), containers.PROTOCOL)
    pickler.dispatch_table = {Buffer: note}
    pickler.dump(jit)
    return [each for each in found if each.device != "NPY" and each.is_allocated()]
