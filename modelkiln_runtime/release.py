"""A release folder, read so that what was checked is what gets loaded, even while a build swaps it."""

import hashlib
import os
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self

from . import manifest, parts
from .errors import ReleaseError
from .manifest import Blob

_AGAIN = "copy or build the release again"
_SWAP_ATTEMPTS = 20


class Release:
    """Opens every file at once. A build removes the old folder after a swap, but open files outlive that."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._stack = ExitStack()
        self._files: dict[str, BinaryIO] = {}
        for _ in range(_SWAP_ATTEMPTS):
            text = self._manifest_text()
            self.manifest = manifest.parse(text, str(self.folder / manifest.NAME))
            self._open_files()
            if text == self._manifest_text():
                return
        self._stack.close()
        raise ReleaseError(f"{self.folder} keeps changing: wait for the build to end")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stack.close()

    def _manifest_text(self) -> bytes:
        try:
            with (self.folder / manifest.NAME).open("rb") as file:
                return file.read(manifest.MAX_BYTES + 1)
        except OSError as error:
            raise ReleaseError(f"{self.folder} is not a release ({manifest.NAME}: {error.strerror})") from None

    def _open_files(self) -> None:
        self._stack.close()
        self._files = {}
        for name in self.manifest.on_disk():
            if (path := self.folder / name).is_file():
                try:
                    self._files[name] = self._stack.enter_context(path.open("rb"))
                except FileNotFoundError:  # a swap took it just now
                    continue

    def problems(self, name: str) -> list[str]:
        """What is wrong with one of the manifest's files, or with its parts."""
        entry = self.manifest.files[name]
        what = "part" if entry.parts else "file"
        found = (self._problem(piece, blob, what) for piece, blob in (entry.pieces(name) | entry.index).items())
        return [f"{problem}: {_AGAIN}" for problem in found if problem]

    def _problem(self, name: str, blob: Blob, what: str) -> str | None:
        path, file = self.folder / name, self._files.get(name)
        if file is None:
            return f"a {what} is missing, {path}"
        if (size := os.fstat(file.fileno()).st_size) != blob.size:
            return f"{path} has {size} bytes, not {blob.size}"
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != blob.sha256:  # type: ignore[call-overload]
            return f"{path} is damaged, for its sha256 is not the manifest's"
        return None

    def read(self, name: str) -> BinaryIO:
        """The file's bytes from the start, across its parts."""
        files = [self._files[piece] for piece in self.manifest.files[name].pieces(name)]
        for file in files:
            file.seek(0)
        return parts.joined(files)
