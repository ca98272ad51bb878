"""A release folder, read so that what was checked is what gets loaded, even while a build swaps it."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

from ..errors import ReleaseError
from . import manifest, parts
from .manifest import Blob, Manifest

_AGAIN = "copy or build the release again"
_SWAP_ATTEMPTS = 20
_BLOCK_BYTES = 1 << 18


class Release:
    """Opens every file at once. A build removes the old folder after a swap, but open files outlive that."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._stack = ExitStack()
        self._files: dict[str, BinaryIO] = {}
        for _ in range(_SWAP_ATTEMPTS):
            if self._open_whole():
                return
        raise ReleaseError(f"{self.folder} keeps changing: wait for the build to end")

    @property
    def folder(self) -> Path:
        return self.path

    def _open_whole(self) -> bool:
        """False if the folder was swapped meanwhile. It is held open, so that no new one can pass for it."""
        try:
            folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise ReleaseError(f"{self.folder} is not a release ({error.strerror}): check the path") from None
        with ExitStack() as stack:
            stack.callback(os.close, folder)
            try:
                self.manifest = self._read_manifest()
                self._files = dict(self._open_files(stack))
            except ReleaseError:
                if self._is_still(folder):
                    raise
                return False
            if whole := self._is_still(folder):
                self._stack = stack.pop_all()
            return whole

    def _is_still(self, folder: int) -> bool:
        try:
            return os.path.samestat(os.fstat(folder), self.folder.stat())
        except FileNotFoundError:
            return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stack.close()

    def path_of(self, name: str) -> Path:
        return self.folder / name

    def _read_manifest(self) -> Manifest:
        return manifest.parse(self._text_of(manifest.NAME), str(self.folder / manifest.NAME))

    def _text_of(self, name: str) -> bytes:
        try:
            with (self.folder / name).open("rb") as file:
                return file.read(manifest.MAX_BYTES + 1)
        except OSError as error:
            raise ReleaseError(f"{self.folder} is not a release ({name}: {error.strerror})") from None

    def _open_files(self, stack: ExitStack) -> Iterator[tuple[str, BinaryIO]]:
        for name in self.manifest.on_disk():
            if os.path.isfile(path := self.path_of(name)):
                try:
                    yield name, stack.enter_context(path.open("rb"))
                except OSError as error:
                    raise ReleaseError(f"{path} cannot be read ({error.strerror}): {_AGAIN}") from None

    def problems(self, name: str, joins: bool = False) -> list[str]:
        """What is wrong with one of the manifest's files, or with its parts. `joins` also hashes those as one."""
        entry = self.manifest.files[name]
        what, whole = "part" if entry.parts else "file", [hashlib.sha256()] if joins and entry.parts else []
        found = [self._problem(piece, blob, what, *whole) for piece, blob in entry.pieces(name).items()]
        found += (self._problem(piece, blob, what) for piece, blob in entry.index.items())
        in_order = [*entry.parts] == sorted(entry.parts, key=lambda part: (len(part), part))  # a fork goes by the names
        if whole and not any(found) and not (in_order and whole[0].hexdigest() == entry.sha256):
            found.append(f"the parts of {self.path_of(name)} do not join to the manifest's sha256")
        return [f"{problem}: {_AGAIN}" for problem in found if problem]

    def _problem(self, name: str, blob: Blob, what: str, *others: Any) -> str | None:
        path, file = self.path_of(name), self._files.get(name)
        if file is None:
            return f"a {what} is missing, {path}"
        if (size := os.fstat(file.fileno()).st_size) != blob.size:
            return f"{path} has {size} bytes, not {blob.size}"
        file.seek(0)
        own = hashlib.sha256()
        while block := file.read(_BLOCK_BYTES):
            for digest in (own, *others):
                digest.update(block)
        if own.hexdigest() != blob.sha256:
            return f"{path} is damaged, for its sha256 is not the manifest's"
        return None

    def read(self, name: str) -> BinaryIO:
        """The file's bytes from the start, across its parts."""
        files = [self._files[piece] for piece in self.manifest.files[name].pieces(name)]
        for file in files:
            file.seek(0)
        return parts.joined(files)
