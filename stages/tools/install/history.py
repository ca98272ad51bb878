"""Swaps files in a folder so that it can be undone, even after a kill or a power cut half way.

Each install has a numbered folder in FOLDER/.modelkiln-installs:

new/          its files, until they are swapped in
old/          the files that it replaces, all put here before any of them is touched
install.json  which files it brings; until this is written, the install has changed nothing
UNFINISHED    is there while the folder may be between the old files and the new
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, locked, remove, replacing, sync, sync_tree, write_durably
from modelkiln_runtime.format import export_manifest, parts, records

HISTORY = ".modelkiln-installs"
FORMAT_VERSION = 1
_UNDOS = 3  # so many installs of a file can be taken back one by one
_UNFINISHED_TEXT = b"An install was interrupted. `modelkiln install --undo` puts back the files that are in old/.\n"


@dataclass(frozen=True)
class InstallRecord:
    format_version: int
    model: str
    files: dict[str, str]  # the sha256 of each file that it put in the folder, by name


class Swap:
    """One install."""

    def __init__(self, folder: Path, number: int) -> None:
        self.number, self._folder, self._own = number, folder, folder / HISTORY / str(number)
        self.new, self._old = self._own / "new", self._own / "old"
        self._record, self._unfinished = self._own / "install.json", self._own / "UNFINISHED"

    @property
    def is_recorded(self) -> bool:
        return self._record.exists()

    @property
    def is_unfinished(self) -> bool:
        return self._unfinished.exists()

    def record(self) -> InstallRecord:
        try:
            record = records.read(InstallRecord, self._record)
        except (KilnError, ValueError, TypeError):
            record = None
        if not record or record.format_version != FORMAT_VERSION or any("/" in name for name in record.files):
            raise KilnError(f"cannot read {self._record}: take what you need from {self._old}, and delete {self._own}")
        return record

    def changed_since(self) -> list[str]:
        """Names the files that an undo would lose, since something else has put them there."""
        brought = self.record().files
        present = forms_of({parts.whole_of(name) or name for name in (*brought, *os.listdir(self._old))}, self._folder)
        return [name for name in sorted(present) if not holds(self._folder / name, brought.get(name))]

    def put_in(self, record: InstallRecord, leaving: Collection[str]) -> None:
        """Replaces the files `leaving` with those in `new`."""
        self._old.mkdir()
        for name in leaving:
            # A file that is equal in both stays where it is, and a later edit of it would reach a link too.
            keep = _copy if _are_same(self._folder / name, self.new / name) else _duplicate
            keep(self._folder / name, self._old / name)
        self._unfinished.write_bytes(_UNFINISHED_TEXT)
        sync_tree(self._own)
        sync(self._own.parent)
        sync(self._folder)
        write_durably(self._record, records.encode(record))
        try:
            self._exchange(leaving, self.new)
        except OSError:
            self.take_back()
            raise
        self._unfinished.unlink()
        sync(self._own)
        remove(str(self.new))

    def take_back(self) -> None:
        write_durably(self._unfinished, _UNFINISHED_TEXT)
        self._exchange(self.record().files, self._old)
        self.discard()

    def absorb(self, later: "Swap") -> bool:
        """Makes one install of both, if the later one replaced just what this one brought, which is then gone."""
        record, brought = later.record(), self.record().files
        if {*os.listdir(later._old)} != {*brought} or not all(holds(later._old / n, brought[n]) for n in brought):
            return False
        write_durably(self._record, records.encode(record))
        later.discard()
        return True

    def discard(self) -> None:
        remove(str(self._record))
        if self._own.exists():
            sync(self._own)
        remove(str(self._own))

    def _exchange(self, leaving: Collection[str], source: Path) -> None:
        """A loader never finds a mix of two models. It finds one of them whole, or a file missing.

        One file that differs is replaced in a single step. Otherwise all that differ leave before any comes.
        """
        coming = os.listdir(source)
        differing = {name for name in {*leaving, *coming} if not _are_same(self._folder / name, source / name)}
        loaded = [name for name in differing if not name.endswith((export_manifest.SUFFIX, ".npz"))]
        for name in sorted(differing, key=_rank, reverse=True):
            if name not in coming or name not in loaded or len(loaded) > 1:
                (self._folder / name).unlink(missing_ok=True)
        sync(self._folder)
        for name in sorted(differing.intersection(coming), key=_rank):
            with replacing(self._own / "next") as temporary:
                _duplicate(source / name, Path(temporary))
            os.replace(self._own / "next", self._folder / name)
        sync(self._folder)


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[list[Swap]]:
    """Gives the folder's installs, oldest first, and keeps other processes out meanwhile."""
    history = folder / HISTORY

    def tidied() -> list[Swap]:
        swaps = [Swap(folder, number) for number in sorted(map(int, filter(str.isdecimal, os.listdir(history))))]
        for swap in swaps:
            if not swap.is_recorded:
                swap.discard()
        return [swap for swap in swaps if swap.is_recorded]

    with locked(history / "lock"):
        (history / ".gitignore").write_text("*\n", encoding="utf-8")  # the folder is often in a fork's checkout
        try:
            yield tidied()
        finally:
            if not tidied() and {*os.listdir(history)} == {"lock", ".gitignore"}:
                remove(str(history))


def prune(swaps: list[Swap]) -> None:
    """Drops the files of old installs, after the last of these. Whatever else an install replaced stays."""
    with contextlib.suppress(KilnError, OSError):  # the install has succeeded, and this only saves space
        names = swaps[-1].record().files.keys()
        older = [swap for swap in swaps if names & swap.record().files.keys()][:-_UNDOS]
        for swap, later in reversed(list(itertools.pairwise(older))):
            swap.absorb(later)


def forms_of(wholes: Collection[str], folder: Path) -> set[str]:
    """Names all in the folder that stands for one of these files: itself, its chunks or parts, and their indexes."""
    names = set(wholes)
    for whole, scheme in itertools.product(wholes, parts.DEFAULT_PART_MIB):
        names |= {parts.index_name(whole, scheme), *(piece.name for piece in parts.earlier(folder / whole, scheme))}
    return names.intersection(os.listdir(folder))


def holds(path: Path, sha256: str | None) -> bool:
    return path.is_file() and file_sha256(path) == sha256


def _are_same(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        return first.is_symlink() and second.is_symlink() and first.readlink() == second.readlink()
    return first.is_file() and second.is_file() and holds(first, file_sha256(second))


def _rank(name: str) -> tuple[int, str]:
    """Orders files as they come: pieces, their index, a whole file that the index may hide, and our manifest last."""
    if not (whole := parts.whole_of(name)):
        return 2 + name.endswith(export_manifest.SUFFIX), name
    return int(name in (parts.index_name(whole, scheme) for scheme in parts.DEFAULT_PART_MIB)), name


def _duplicate(source: Path, copy: Path) -> None:
    try:
        os.link(source, copy, follow_symlinks=False)
    except OSError:  # the disk has no hard links, or the file is another user's
        _copy(source, copy)


def _copy(source: Path, copy: Path) -> None:
    shutil.copy2(source, copy, follow_symlinks=False)
    if not copy.is_symlink():
        sync(copy)
