"""A delta stands in for a large file whose bytes are nearly all in another file, its base."""

import contextlib
import hashlib
import os
from collections.abc import Iterator

import msgspec

from modelkiln_runtime.files import BrokenSeal, seal, unseal
from pipeline.common_runs import Bases

_MAGIC = b"modelkiln packed this file, and unpacks it when a step needs it\n"
_SEAL = "delta 1"
_PIECE = 1 << 20


class Delta(msgspec.Struct, frozen=True):
    digest: str  # this and the size are those of the whole file
    size: int
    base_digest: str
    base_path: str  # relative to the folder of the delta, when that lies in a project
    runs: list[tuple[int, int, int]]  # where each starts in the file, where in the base, and its length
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


class Base(Bases):
    """A file that deltas can stand on."""

    def __init__(self, path: str, digest: str) -> None:
        super().__init__([path])
        self._path, self._digest = path, digest

    def delta_of(self, path: str, digest: str) -> Delta | None:
        """Returns None unless most of the file is in the base."""
        if not (runs := self.runs_of(path)):
            return None
        between = []
        with open(path, "rb") as file:
            for run in runs:
                between.append(file.read(run.start - file.tell()))
                file.seek(run.length, os.SEEK_CUR)
            rest, size = b"".join([*between, file.read()]), file.tell()
        base_path = os.path.relpath(self._path, os.path.dirname(path))
        return Delta(digest, size, self._digest, base_path, [(at, offset, n) for at, _, offset, n in runs], rest)
