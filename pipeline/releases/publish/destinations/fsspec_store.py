"""A folder, or a URL of any store that fsspec can write to."""

import contextlib
import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import write_atomically
from pipeline.cache.remote_files import Files
from pipeline.cache.settings import Settings
from pipeline.cache.timeouts import Unusable
from pipeline.releases.publish.destinations.destination import Copy, Source, StagedDestination, Step
from stages.forks.publication import Upload
from stages.protocol.urls import public

_TIMEOUT_S = 300
_VERSION_KEYS = ("ETag", "etag", "mtime", "modify", "created", "ino")  # what stores tell that changes with a write
_LEAST_REMEMBERED = 5000
_LEFT_BY_EARLIER_RELEASE = re.compile(r".*\.[0-9a-f]{32}\.tmp")


class FsspecStore(StagedDestination):
    """Comparing a file takes a download, so it remembers which versions it has read back.

    A store keeps that memory itself, where every clone finds it. A local folder's goes in `memory_file`, because its
    files' times mean nothing in a copy of it.
    """

    def __init__(self, url: str, own_folder: str, memory_file: str | None) -> None:
        super().__init__(own_folder)
        self._is_local = "://" not in url
        self.shown = (url if self._is_local else public(url)).rstrip("/")
        settings = Settings(url, True, None, _TIMEOUT_S)
        self._files = Files(settings, lambda reason: None, durable=True, temporary_folder=f"{own_folder}/staging")
        self._listings: dict[str, dict[str, dict[str, Any]]] = {}
        self._memory_file, self._memory_name = memory_file, f"{own_folder}/read_back.txt"
        self._remembered: dict[str, None] | None = None  # the oldest come first
        self._same: dict[str, str] = {}  # the sha256 of each file that is known to be right

    def close(self) -> None:
        self._files.close()

    def read(self, name: str) -> bytes | None:
        with self._trying("read", name):
            return self._files.read(name)

    def existing(self, names: Collection[str]) -> set[str]:
        return set(filter(self._info, names))

    def holds(self, upload: Upload) -> bool:
        name, sha256 = upload.name, upload.blob.sha256
        if self._info(name).get("size") != upload.blob.size:
            return False
        if self._version(name, sha256) not in self._memory():
            with self._trying("read", name):
                if self._files.sha256(name) != sha256:
                    return False
        self._same[name] = sha256
        return True

    def apply(self, new: Mapping[str, Upload], steps: Sequence[Step], confirm: Callable[[], None]) -> None:
        for name in (name for step in steps for name in step):
            if (info := self._info(name)).get("islink") or info.get("type") == "directory":
                what = "link" if info.get("islink") else "folder"  # the file that a link points to would stay old
                raise KilnError(f"nothing was published: {self.shown}/{name} is a {what}: put the file itself there")
        listed = [posixpath.join(folder, name) for folder, names in self._listings.items() for name in names]
        super().apply(new, [*steps, dict.fromkeys(filter(_LEFT_BY_EARLIER_RELEASE.fullmatch, listed))], confirm)
        if new or any(steps):
            self._listings.clear()
        with contextlib.suppress(KilnError, Unusable, OSError):  # the next publish then reads the files again
            self._remember()

    def _put(self, files: Sequence[tuple[str, str, Source]]) -> None:
        for place, name, source in files:
            with self._trying("write", name):
                if isinstance(source, Copy):
                    self._files.copy(source.of, place, self._info(source.of).get("size", 0))
                    continue
                if isinstance(source.source, Path):
                    self._files.upload(place, str(source.source))
                else:
                    self._files.write(place, source.source())
                if self._files.sha256(place) != source.blob.sha256:
                    raise KilnError(f"{self.shown}/{name} reads back differently from what was sent: publish again")
            self._same[name] = source.blob.sha256

    def _move(self, files: Sequence[tuple[str, str, Source]]) -> None:
        for place, name, source in files:
            with self._trying("write", name):
                self._files.move(place, name, source.blob.size if isinstance(source, Upload) else 0)

    def _remove(self, names: Collection[str]) -> None:
        for name in names:
            with self._trying("remove", name):
                self._files.remove(name)
            self._prune(posixpath.dirname(name))

    def _files_in(self, folder: str) -> list[str]:
        self._listings.pop(folder, None)
        if not (names := self._listing(folder)):
            self._prune(folder)
        return [f"{folder}/{name}" for name in names]

    def _prune(self, folder: str) -> None:
        with contextlib.suppress(OSError):  # it stops at the first folder that is not empty
            while self._is_local and folder:
                os.rmdir(f"{self.shown}/{folder}")
                folder = posixpath.dirname(folder)

    def _info(self, name: str) -> dict[str, Any]:
        """One listing of a folder costs less than a request for each of a model's chunks."""
        folder, file = posixpath.split(name)
        return self._listing(folder).get(file, {})

    def _listing(self, folder: str) -> dict[str, dict[str, Any]]:
        if folder not in self._listings:
            with self._trying("read", folder):
                self._listings[folder] = self._files.listing(folder)
        return self._listings[folder]

    def _version(self, name: str, sha256: str) -> str | None:
        """A short word that stands for this content in the file as it is now, if the store tells versions apart."""
        marks = [str(mark) for key in _VERSION_KEYS if (mark := self._info(name).get(key))]
        return hashlib.sha256(" ".join([name, sha256, *marks]).encode()).hexdigest()[:20] if marks else None

    def _memory(self) -> dict[str, None]:
        if self._remembered is None:
            text = b"" if self._is_local else self.read(self._memory_name) or b""
            if self._is_local and self._memory_file and os.path.exists(self._memory_file):
                text = Path(self._memory_file).read_bytes()
            self._remembered = dict.fromkeys(text.decode(errors="replace").split())
        return self._remembered

    def _remember(self) -> None:
        versions = (self._version(*each) for each in self._same.items() if not each[0].startswith(self.own_folder))
        current, memory = dict.fromkeys(filter(None, versions)), self._memory()
        if current.keys() <= memory.keys():
            return
        ordered = [*(version for version in memory if version not in current), *current]
        text = "\n".join(ordered[-max(_LEAST_REMEMBERED, len(current)) :]).encode()
        if not self._is_local:
            self._files.write(self._memory_name, text)
        elif self._memory_file:
            write_atomically(self._memory_file, text)

    @contextlib.contextmanager
    def _trying(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except Unusable as error:
            raise KilnError(f"cannot {verb} {self.shown}/{name}: {error}") from None
