"""A delta stands in for a large file whose bytes are nearly all in another file, its base.

A model's weights are in its prepared graph, in each compiled unit and in each export, at other offsets in each.
"""

import contextlib
import hashlib
import mmap
import os
from collections.abc import Iterator

import msgspec

from modelkiln_runtime.files import BrokenSeal, seal, unseal

_MAGIC = b"modelkiln packed this file, and unpacks it when a step needs it\n"
_SEAL = "delta 1"
_KEY_BYTES = 32  # a block of the base is known by so many of its first bytes
_LEAST_BLOCK, _MOST_BLOCKS = 512, 1 << 17
_LEAST_RUN = 128
_PROBES = 16
_PIECE = 1 << 20

Run = tuple[int, int, int]  # where it starts in the file, where in the base, and its length


class Delta(msgspec.Struct, frozen=True):
    digest: str  # this and the size are those of the whole file
    size: int
    base_digest: str
    base_path: str  # relative to the folder of the delta, when that lies in a project
    runs: list[Run]
    rest: bytes  # all that lies between the runs

    def write(self, path: str) -> None:
        with open(path, "wb") as file:
            file.write(_MAGIC + seal(_SEAL, msgspec.msgpack.encode(self)))

    def base_of(self, path: str) -> str:
        return os.path.normpath(os.path.join(os.path.dirname(path), self.base_path))

    def expand(self, base: str, path: str) -> bool:
        """Writes the whole file, and returns whether it has the right hash."""
        digest = hashlib.sha256()
        with open(path, "wb") as file:
            for piece in self._pieces(base):
                digest.update(piece)
                file.write(piece)
        return digest.hexdigest() == self.digest

    def _pieces(self, base: str) -> Iterator[bytes]:
        written = taken = 0
        with open(base, "rb") as file:
            for start, offset, length in self.runs:
                yield self.rest[taken : (taken := taken + start - written)]
                file.seek(offset)
                yield from (file.read(min(_PIECE, length - done)) for done in range(0, length, _PIECE))
                written = start + length
        yield self.rest[taken:]


def read(path: str) -> Delta | None:
    """Returns None for any other file, and for a damaged delta."""
    with contextlib.suppress(OSError, BrokenSeal, msgspec.DecodeError), open(path, "rb") as file:
        if file.read(len(_MAGIC)) == _MAGIC:
            return msgspec.msgpack.decode(unseal(_SEAL, file.read()), type=Delta)
    return None


def whole_size(path: str) -> int:
    return delta.size if (delta := read(path)) else os.path.getsize(path)


class Base(contextlib.ExitStack):
    """An index of a file's blocks, with which other files' runs of the same bytes are found."""

    def __init__(self, path: str, digest: str) -> None:
        super().__init__()
        self._path, self._digest, self._bytes = path, digest, self.enter_context(_mapped(path))
        self._block = max(_LEAST_BLOCK, len(self._bytes) // _MOST_BLOCKS)
        offsets = range(0, len(self._bytes), self._block)
        self._offsets = {self._bytes[offset : offset + _KEY_BYTES]: offset for offset in reversed(offsets)}

    def delta_of(self, path: str, digest: str) -> Delta | None:
        """Returns None unless most of the file is in the base."""
        with _mapped(path) as whole:
            probes = (self._run_near(whole, len(whole) * at // _PROBES, _PIECE) for at in range(_PROBES))
            if sum(map(bool, probes)) <= _PROBES // 2:
                return None
            runs = list(self._runs(whole))
            if 2 * sum(length for _, _, length in runs) < len(whole):
                return None
            ends = [0, *(start + length for start, _, length in runs)]
            rest = b"".join(whole[end:start] for end, (start, *_) in zip(ends, [*runs, [len(whole)]], strict=True))
            base_path = os.path.relpath(self._path, os.path.dirname(path))
            return Delta(digest, len(whole), self._digest, base_path, runs, rest)

    def _runs(self, whole: mmap.mmap) -> Iterator[Run]:
        at = end = 0
        while at < len(whole):
            if not (run := self._run_near(whole, at, len(whole))):
                at += 8 * self._block  # the search is slow, and a run that is entered late is followed back
                continue
            start, offset, length = run
            back = _alike(whole, start, self._bytes, offset, min(start - end, offset), backwards=True)
            yield start - back, offset - back, back + length
            at = end = start + length

    def _run_near(self, whole: mmap.mmap, at: int, longest: int) -> Run | None:
        """Any run that covers a block's length from `at` holds the beginning of one of the base's blocks."""
        for start in range(at, min(at + self._block, len(whole))):
            if (offset := self._offsets.get(whole[start : start + _KEY_BYTES])) is not None:
                most = min(longest, len(whole) - start, len(self._bytes) - offset)
                if (length := _alike(whole, start, self._bytes, offset, most)) >= _LEAST_RUN:
                    return start, offset, length
        return None


def _alike(one: mmap.mmap, at: int, other: mmap.mmap, offset: int, most: int, backwards: bool = False) -> int:
    """Counts the equal bytes after these two places, or before them. The stride grows until it meets a difference."""
    count, stride = 0, _LEAST_RUN
    while stride := min(stride, most - count):
        low = -count - stride if backwards else count
        if one[at + low : at + low + stride] == other[offset + low : offset + low + stride]:
            count, stride = count + stride, min(2 * stride, _PIECE)
        else:
            most, stride = count + stride - 1, stride // 2
    return count


def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
