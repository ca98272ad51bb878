"""Files travel by hash, in either direction: only those that are lacking, and from where an earlier try broke off.

Bytes that the other end has in another file, as it has a model's weights, stay behind.
"""

import hashlib
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import BinaryIO

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, remove
from modelkiln_runtime.format.manifest import Blob
from pipeline.common_runs import Bases, Run
from pipeline.ssh.wire import Chunk, FileList, FilesWanted, Repeat, Wire

LARGE_BYTES = _CHUNK_BYTES = 1 << 20
_TRIES = 2  # the start of a file may have been damaged while it waited for its end

OnProgress = Callable[[int, int], None]  # takes the bytes that have moved, and the total


def send(wire: Wire, lacking: FilesWanted, sources: Mapping[str, str | bytes], count: OnProgress) -> None:
    """`sources` has the path or the content of each file, by its hash."""
    known = {each: path for each in lacking.known if isinstance(path := sources.get(each), str) and is_large(path)}
    sizes = {each: _size(sources[each]) for each in lacking.offsets}
    done, total = 0, sum(sizes.values()) - sum(lacking.offsets.values())
    for sha256, offset in lacking.offsets.items():
        source, runs = sources[sha256], []
        if known and isinstance(source, str) and is_large(source):
            with Bases([*known.values()]) as bases:
                runs = bases.runs_of(source)
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            file.seek(offset)
            end = offset + lacking.most_bytes if lacking.most_bytes else sizes[sha256]
            for message, data in _messages(file, end, runs, [*known]):
                if wire.dropped.is_set():
                    break
                wire.send(message, data)
                count(done + file.tell() - offset, total)
        done += sizes[sha256] - offset
        wire.send(Chunk())


def _size(source: str | bytes) -> int:
    return len(source) if isinstance(source, bytes) else os.path.getsize(source)


def is_large(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) >= LARGE_BYTES


def _messages(file: BinaryIO, end: int, runs: list[Run], known: list[str]) -> Iterator[tuple[Chunk | Repeat, bytes]]:
    """Yields what makes up the file, from where it stands."""
    for start, base, offset, length in runs:
        yield from ((Chunk(), data) for data in _pieces(file, start))
        if (left := start + length - file.tell()) > 0:
            file.seek(start + length)
            yield Repeat(known[base], offset + length - left, left), b""
    yield from ((Chunk(), data) for data in _pieces(file, end))


def _pieces(file: BinaryIO, end: int) -> Iterator[bytes]:
    while file.tell() < end and (data := file.read(min(end - file.tell(), _CHUNK_BYTES))):
        yield data


def _arriving(wire: Wire, known: Mapping[str, str]) -> Iterator[bytes]:
    """Yields the next file's bytes."""
    while True:
        match wire.receive():
            case Repeat(sha256, offset, length), _ if sha256 in known:
                with open(known[sha256], "rb") as file:
                    file.seek(offset)
                    yield from _pieces(file, offset + length)
            case Chunk(), b"":
                return
            case Chunk(), data:
                yield data
            case other, _:
                raise ValueError(f"expected a part of a file, and got {other}")


class BlobStore:
    """A folder of files that are named by their hashes. None is trusted until this process has hashed it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._verified: dict[str, tuple[int, ...]] = {}

    def path(self, sha256: str) -> str:
        return f"{self._folder}/{bytes.fromhex(sha256).hex()}"

    def partial(self, sha256: str) -> str:
        return f"{self.path(sha256)}.partial"

    def lacking(self, blobs: Iterable[Blob]) -> dict[str, int]:
        """Returns how many bytes are still missing, by hash, for each file that is not here whole."""
        missing = (blob for blob in blobs if not self._has(blob.sha256))
        return {blob.sha256: max(blob.size - self._received(blob.sha256), 0) for blob in missing}

    def receive(
        self,
        wire: Wire,
        lacking: Mapping[str, int],
        count: OnProgress = lambda done, total: None,
        known: Mapping[str, str] = {},
    ) -> None:
        """`known` has the paths, by hash, of files here that the other end has too."""
        done, total, waiting = 0, sum(lacking.values()), list(lacking)
        for _ in range(_TRIES):
            if not waiting:
                return
            os.makedirs(self._folder, exist_ok=True)
            wire.send(FilesWanted({sha256: self._received(sha256) for sha256 in waiting}, tuple(known)))
            for sha256 in waiting:
                with open(self.partial(sha256), "a+b") as file:
                    file.seek(0)
                    digest = hashlib.file_digest(file, "sha256") if self._received(sha256) else hashlib.sha256()
                    for data in _arriving(wire, known):
                        file.write(data)
                        digest.update(data)
                        count(min(done := done + len(data), total), total)
                self._conclude(sha256, digest.hexdigest())
            # The second try does without the known files, since one of those may be what is damaged.
            waiting, known = [sha256 for sha256 in waiting if not self._has(sha256)], {}
        if waiting:
            raise KilnError(f"the file {waiting[0][:12]} twice arrived with another hash: it changes, so run it again")

    def receive_piece(self, wire: Wire, blob: Blob) -> bool:
        """Takes only a moment, and returns whether more of the file is to come."""
        os.makedirs(self._folder, exist_ok=True)
        wire.send(FilesWanted({blob.sha256: (before := self._received(blob.sha256))}, most_bytes=_CHUNK_BYTES))
        piece = b"".join(_arriving(wire, {}))  # so that a failed write leaves no message unread
        with open(self.partial(blob.sha256), "ab") as file:
            file.write(piece)
        if before < self._received(blob.sha256) < blob.size:
            return True
        self._conclude(blob.sha256, file_sha256(self.partial(blob.sha256)))
        return False

    def _conclude(self, sha256: str, found: str) -> None:
        if found == sha256:
            self.add(self.partial(sha256), sha256)
        remove(self.partial(sha256))

    def add(self, path: str, sha256: str) -> None:
        """Moves in a file that has just been hashed."""
        os.makedirs(self._folder, exist_ok=True)
        os.replace(path, self.path(sha256))
        self._verified[sha256] = _identity(os.stat(self.path(sha256)))

    def lay_out(self, listing: FileList, folder: str, put: Callable[[str, str], object]) -> None:
        """Makes the listed files below `folder`. `put` is the function that links, copies or moves one."""
        for name in (".", *listing.folders, *map(os.path.dirname, listing.files)):
            os.makedirs(_below(folder, name), exist_ok=True)
        for name, blob in listing.files.items():
            put(self.path(blob.sha256), _below(folder, name))

    def _has(self, sha256: str) -> bool:
        try:
            status = os.stat(path := self.path(sha256))
        except FileNotFoundError:
            return False
        if self._verified.get(sha256) != _identity(status) and file_sha256(path) != sha256:
            remove(path)
            return False
        self._verified[sha256] = _identity(status)
        # Eviction goes by the access time. A new modification time would have Python compile the file again.
        os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
        return True

    def _received(self, sha256: str) -> int:
        return os.path.getsize(self.partial(sha256)) if os.path.exists(self.partial(sha256)) else 0


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """Differs after a file is rewritten. It leaves out the change time, which every new link moves."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def _below(folder: str, name: str) -> str:
    if os.path.isabs(name) or ".." in name.split("/"):
        raise KilnError(f"the other end of the connection named a file outside its job: {name!r}")
    return os.path.join(folder, name)
