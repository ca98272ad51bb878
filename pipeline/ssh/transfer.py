"""Files travel by hash, in either direction: only those that are lacking, and from where an earlier try broke off."""

import io
import os
import time
from collections.abc import Callable, Iterable, Mapping

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, remove
from modelkiln_runtime.format.manifest import Blob
from pipeline.ssh.wire import Chunk, FileList, FilesWanted, Wire

_CHUNK_BYTES = 1 << 20
_TRIES = 2  # the start of a file may have been damaged while it waited for its end

OnProgress = Callable[[int, int], None]  # takes the bytes that have moved, and the total


def send(wire: Wire, lacking: FilesWanted, sources: Mapping[str, str | bytes], count: OnProgress) -> None:
    """`sources` has the path or the content of each file, by its hash."""
    wanted = [(sources[sha256], offset) for sha256, offset in lacking.offsets.items()]
    done, total = 0, sum((len(file) if isinstance(file, bytes) else os.path.getsize(file)) - at for file, at in wanted)
    for source, offset in wanted:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            file.seek(offset)
            while not wire.dropped.is_set() and (data := file.read(_CHUNK_BYTES)):
                wire.send(Chunk(), data)
                count(done := done + len(data), total)
        wire.send(Chunk())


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

    def receive(self, wire: Wire, lacking: Mapping[str, int], count: OnProgress = lambda done, total: None) -> None:
        done, total, waiting = 0, sum(lacking.values()), list(lacking)
        for _ in range(_TRIES):
            if not waiting:
                return
            os.makedirs(self._folder, exist_ok=True)
            wire.send(FilesWanted({sha256: self._received(sha256) for sha256 in waiting}))
            for sha256 in waiting:
                with open(self.partial(sha256), "ab") as file:
                    while data := wire.expect(Chunk)[1]:
                        file.write(data)
                        count(min(done := done + len(data), total), total)
                if file_sha256(self.partial(sha256)) == sha256:
                    self.add(self.partial(sha256), sha256)
                remove(self.partial(sha256))
            waiting = [sha256 for sha256 in waiting if not self._has(sha256)]
        if waiting:
            raise KilnError(f"the file {waiting[0][:12]} twice arrived with another hash: it changes, so run it again")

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
