"""The local cache of steps: an entry for each key, and each output file once, under its hash.

A large blob may be a link to a project's file under build/, or a delta. Whatever is taken out is checked.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec

from modelkiln_runtime.comma import state as comma
from modelkiln_runtime.files import copy, file_sha256, locked, read_sealed, reflink, remove, replacing, write_sealed
from pipeline import deltas
from pipeline.digests import FOLDER, files_in

FORMAT_VERSION = 1
_LARGE_BYTES = 1 << 20  # a smaller file is not worth sharing


class CacheEntry(msgspec.Struct, frozen=True):
    version: int
    key: str
    outputs: dict[str, str]  # their hashes, in a receipt's form
    seconds: float
    cache_files: tuple[str, ...] = ()  # as a receipt has them
    notes: tuple[str, ...] = ()

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, body: bytes | None, key: str) -> "CacheEntry | None":
        """Returns None if there is no entry, or it is of another version or another key."""
        try:
            entry = msgspec.json.decode(body or b"", type=cls)
        except (ValueError, msgspec.DecodeError):
            return None
        return entry if (entry.version, entry.key) == (FORMAT_VERSION, key) else None


def entry_name(key: str) -> str:
    """The entry's path within a cache, local or remote."""
    return f"steps/{key}"


class StepCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def entry_path(self, key: str) -> str:
        return f"{self.folder}/{entry_name(key)}"

    def blob_path(self, digest: str) -> str:
        return f"{self.folder}/blobs/{digest}"

    def digests_path(self) -> str:
        """Each installation of modelkiln has a file of its own."""
        return f"{self.folder}/digests/{hashlib.sha256(os.fsencode(__file__)).hexdigest()}"

    @contextlib.contextmanager
    def holding(self, name: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Excludes every other build on this cache that holds the name. A read-only cache excludes nobody."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(locked(f"{self.folder}/locks/{name}", on_wait))
            yield

    def find(self, key: str) -> CacheEntry | None:
        return CacheEntry.decode(read_sealed(self.entry_path(key), entry_name(key)), key)

    def restore(self, key: str, outputs: Mapping[str, str]) -> CacheEntry | None:
        """Puts an entry's files at `outputs`, which are scratch paths. Whatever is missing or damaged is a miss."""
        if (entry := self.find(key)) is None or not lay_out(entry.outputs, outputs, self.copy_out):
            return None
        _mark_used(self.entry_path(key))
        return entry

    def copy_out(self, digest: str, path: str) -> bool:
        """Returns False if the blob is missing or damaged, or cannot be copied."""
        blob = self.blob_path(digest)
        with contextlib.suppress(OSError):
            remove(path)
            if delta := deltas.read(blob):
                is_right = delta.digest == digest and self._expand(delta, path)
            else:
                _share(blob, path)
                is_right = file_sha256(path) == digest
            if is_right:
                _mark_used(blob)
                return True
            remove(blob)
            remove(path)
        return False

    def _expand(self, delta: deltas.Delta, path: str) -> bool:
        base = self.blob_path(delta.base_digest)
        if not deltas.read(base):
            _mark_used(base)
            return delta.expand(base, path)
        try:  # another project does not ship the base, and has packed that too
            return self.copy_out(delta.base_digest, f"{path}.base") and delta.expand(f"{path}.base", path)
        finally:
            remove(f"{path}.base")

    def shrink(self, delta: deltas.Delta) -> None:
        """Replaces a blob by its delta. The base must be whole here, so that no two deltas stand on each other."""
        blob, base = self.blob_path(delta.digest), self.blob_path(delta.base_digest)
        if os.path.exists(blob) and os.path.exists(base) and not deltas.read(base):
            with contextlib.suppress(OSError), replacing(blob) as temporary:
                delta.write(temporary)

    def copy_in(self, digest: str, path: str) -> None:
        comma.check_room([self.folder], lambda: os.path.getsize(path))
        with replacing(self.blob_path(digest)) as temporary:
            _share(path, temporary)
            _mark_used(temporary)

    def store(self, entry: CacheEntry, outputs: Mapping[str, str]) -> None:
        """The entry is written last, so that an interrupted store is never found."""
        for name, path in files_in(outputs, entry.outputs):
            self.copy_in(entry.outputs[name], path)
        write_sealed(self.entry_path(entry.key), entry_name(entry.key), entry.encode())


def is_large(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) >= _LARGE_BYTES


def link(source: str, new: str) -> None:
    """A hard link is only for files that we replace whole and check before use. Across disks, this raises OSError."""
    if not reflink(source, new):
        os.link(source, new)


def _share(source: str, new: str) -> None:
    if is_large(source):
        with contextlib.suppress(OSError):
            link(source, new)
            return
    copy(source, new)


def lay_out(digests: Mapping[str, str], paths: Mapping[str, str], fetch: Callable[[str, str], bool]) -> bool:
    """Makes the files and folders that `digests` lists, by `fetch(digest, path)`: all of them, or none."""
    for name, digest in digests.items():
        role, _, inner = name.partition("/")
        path = os.path.join(paths[role], inner) if inner else paths[role]
        os.makedirs(path if digest == FOLDER else os.path.dirname(path), exist_ok=True)
        if digest != FOLDER and not fetch(digest, path):
            for made in paths.values():
                remove(made)
            return False
    return True


def _mark_used(path: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)
