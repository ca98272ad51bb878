"""The remote cache's content. Whatever arrives is verified, and whatever fails that is a miss.

v1/blobs/<sha256>                           a step's output, or an input on its way to a worker
v1/steps/<key>                              a sealed entry, which names its blobs and is written after them
v1/kernels/<key>, v1/templates/<key>        a sealed kernel or template

A sealed file is the same as in the local cache, but for its signature.
"""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from modelkiln_runtime.files import (
    BrokenSeal,
    NotSigned,
    file_sha256,
    read_sealed,
    replacing,
    seal,
    unseal,
    write_sealed,
)
from pipeline import deltas
from pipeline.cache.local import CacheEntry, entry_name, lay_out
from pipeline.cache.remote_files import Files
from pipeline.cache.settings import Settings
from pipeline.cache.timeouts import Unusable
from pipeline.digests import FOLDER, files_in

_VERSION = "v1"
_DAMAGED = "damaged files"


class RemoteCache:
    """Reading never raises Unusable: it warns, and misses. Writing raises it."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self.settings, self._warn = settings, warn
        self.files = Files(settings, self._lost)
        self._known_intact: set[str] = set()  # the names that were read or written whole in this run
        self._writing: dict[str, threading.Lock] = {}

    def _lost(self, reason: str) -> None:
        self._warn(f"cannot use the remote cache {self.settings.shown} ({reason}): going on without it")

    def _refuse(self, what: str) -> None:
        self._warn(f"the remote cache {self.settings.shown} holds {what}: they are not used")

    def find(self, key: str) -> CacheEntry | None:
        return CacheEntry.decode(self._read(entry_name(key)), key)

    def has(self, key: str, paths: Mapping[str, str], digests: Mapping[str, str]) -> bool:
        """Whether the step can be restored, as far as sizes tell. A blob may expire before its entry."""
        if (entry := self.find(key)) is None:
            return False
        sizes = {digests[role]: deltas.whole_size(path) for role, path in files_in(paths, digests)}
        for digest in set(entry.outputs.values()) - {FOLDER}:  # another machine's outputs may differ from ours
            if f"blobs/{digest}" not in self._known_intact:
                size = self.files.size(f"{_VERSION}/blobs/{digest}")
                if size is None or size != sizes.get(digest, size):
                    return False
        return True

    def restore(self, key: str, outputs: Mapping[str, str]) -> CacheEntry | None:
        if (entry := self.find(key)) is None:
            return None
        if not _fits(entry.outputs, outputs):
            self._refuse(_DAMAGED)
        elif lay_out(entry.outputs, outputs, self.download):
            return entry
        return None

    def download(self, digest: str, path: str) -> bool:
        try:
            with replacing(path) as arriving:  # a download that was given up may go on writing
                self.files.download(f"{_VERSION}/blobs/{digest}", arriving)
                if not os.path.isfile(arriving):
                    raise Unusable("it has expired")
                if file_sha256(arriving) != digest:
                    raise BrokenSeal(digest)
        except Unusable:
            self._known_intact.discard(f"blobs/{digest}")
            return False
        except BrokenSeal:
            self._known_intact.discard(f"blobs/{digest}")
            self._refuse(_DAMAGED)
            return False
        self._known_intact.add(f"blobs/{digest}")
        return True

    def bring(self, name: str, cache: Path) -> None:
        """Copies a kernel or a template into the local cache."""
        if not (cache / name).exists() and (body := self._read(name)):
            with contextlib.suppress(OSError):
                write_sealed(cache / name, name, body)

    def upload(self, paths: Mapping[str, str], digests: Mapping[str, str], trust_size: bool = False) -> None:
        """With `trust_size`, a blob that is there with the right size is not sent again."""
        for role, path in files_in(paths, digests):
            name = f"blobs/{digests[role]}"
            with self._writing.setdefault(name, threading.Lock()):
                if name in self._known_intact or (
                    trust_size and self.files.size(f"{_VERSION}/{name}") == os.path.getsize(path)
                ):
                    continue
                with _whole(path) as whole:
                    if file_sha256(whole) != digests[role]:
                        raise OSError(f"{path} was changed during the build: run again")
                    self.files.upload(f"{_VERSION}/{name}", whole)
                self._known_intact.add(name)

    def distrust(self, digests: Iterable[str]) -> None:
        self._known_intact -= {f"blobs/{digest}" for digest in digests}

    def push(self, entry: CacheEntry, outputs: Mapping[str, str]) -> None:
        self.upload(outputs, entry.outputs)
        self._write(entry_name(entry.key), entry.encode())

    def push_cache_file(self, name: str, cache: Path) -> None:
        """Pushes a kernel or a template, if the local cache has it whole."""
        if name not in self._known_intact and (body := read_sealed(cache / name, name)) is not None:
            self._write(name, body)

    def _read(self, name: str) -> bytes | None:
        try:
            if (record := self.files.read(f"{_VERSION}/{name}")) is not None:
                body = unseal(name, record, self.settings.signing_key)
                self._known_intact.add(name)
                return body
        except NotSigned:
            self._refuse("entries that are not signed with your key")
        except BrokenSeal:
            self._refuse(_DAMAGED)
        except Unusable:
            pass
        return None

    def _write(self, name: str, body: bytes) -> None:
        self.files.write(f"{_VERSION}/{name}", seal(name, body, self.settings.signing_key))
        self._known_intact.add(name)


@contextlib.contextmanager
def _whole(path: str) -> Iterator[str]:
    """A step that an earlier build ran may have been packed since, and a remote cache holds only whole files."""
    if not (delta := deltas.read(path)):
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="modelkiln-") as file:
        delta.expand(delta.base_of(path), file.name)
        yield file.name


def _fits(digests: Mapping[str, str], outputs: Mapping[str, str]) -> bool:
    """Whether an entry lists just these outputs, and nothing that would be written outside them."""

    def is_sound(name: str, digest: str) -> bool:
        role, *inner = name.split("/")
        if inner and (digests.get(role) != FOLDER or "\0" in name or {"", ".", ".."} & set(inner)):
            return False
        return role in outputs and bool(re.fullmatch("[0-9a-f]{64}", digest) or (digest == FOLDER and not inner))

    return outputs.keys() <= digests.keys() and all(is_sound(*item) for item in digests.items())


_AT_ONCE = 4


class Pushes:
    def __init__(self, remote: RemoteCache, cache: Path) -> None:
        self._remote, self._cache = remote, cache
        self._pool = ThreadPoolExecutor(_AT_ONCE)
        self._steps: list[list[Future[None]]] = []
        self._failure: str | None = None

    def add(
        self, entries: Iterable[CacheEntry], outputs: Mapping[str, str], is_new: bool, cache_files: Iterable[str] = ()
    ) -> None:
        """What is new replaces what is there, which mends a damaged blob. The rest is sent only where it is missing."""

        def push() -> None:
            for entry in entries:
                if is_new or not self._remote.has(entry.key, outputs, entry.outputs):
                    self._remote.push(entry, outputs)

        parts = [
            self._pool.submit(self._attempt, self._remote.push_cache_file, name, self._cache) for name in cache_files
        ]
        self._steps.append([*parts, self._pool.submit(self._attempt, push)])

    def _attempt(self, push: Callable[..., None], *arguments: object) -> None:
        if self._failure:  # each further try could wait as long
            raise Unusable(self._failure)
        try:
            push(*arguments)
        except Unusable as error:
            self._failure = str(error)
            raise

    def finish(self) -> str | None:
        """Waits for all of them, and says what failed."""
        self._pool.shutdown()
        errors = [next(filter(None, (part.exception() for part in parts)), None) for parts in self._steps]
        if not (failed := list(filter(None, errors))):
            return None
        count = f"{len(failed)} of {len(errors)} steps"
        return f"the push to {self._remote.settings.shown} failed for {count} ({self._failure or failed[0]})"
