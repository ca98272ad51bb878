"""The sha256 of files, remembered between runs for as long as a file is untouched."""

import contextlib
import marshal
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from modelkiln_runtime.files import file_sha256, read_sealed, signature, write_sealed
from pipeline import deltas

T = TypeVar("T")
FOLDER, ABSENT = "folder", "absent"  # in place of a digest
_Files = dict[str, tuple[tuple[int, ...], str]]  # by path: its signature, and what `_identity` gave
_Facts = dict[str, tuple[str, Any]]  # by subject: the digest of the content, and what was derived from it
_FORMAT = "digests 2"
_SETTLED_NS, _SETTLED_ON_COARSE_CLOCKS_NS = 20_000_000, 2_000_000_000


def is_settled(status: os.stat_result, now_ns: int) -> bool:
    """Whether any write from then on changes the file's times. One in the same tick of the disk's clock would not."""
    margin = _SETTLED_NS if status.st_ctime_ns % 1_000_000_000 else _SETTLED_ON_COARSE_CLOCKS_NS
    return now_ns - status.st_ctime_ns > margin


def files_of(role: str, path: str) -> Iterator[tuple[str, str]]:
    """The files below a folder, each as "<role>/<path>" and its real path."""
    with os.scandir(path) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from files_of(f"{role}/{entry.name}", entry.path)
        else:
            yield f"{role}/{entry.name}", entry.path


def files_in(paths: Mapping[str, str], digests: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yields the name and the real path of each file that `digests` lists."""
    for name, digest in digests.items():
        if digest not in (FOLDER, ABSENT):
            role, slash, inner = name.partition("/")
            yield name, paths.get(name) or f"{paths[role]}{slash}{inner}"


class Digests:
    """A cache of hashes.

    A new checkout starts from the file that `shared()` names, so it need not hash tinygrad and our code again.
    """

    def __init__(self, path: str, shared: Callable[[], str] | None = None) -> None:
        self._path, self._changed = path, False
        own = _load(path)
        self._shared = shared() if shared and not own else None
        self._files, self._facts = own or (self._shared and _load(self._shared)) or ({}, {})
        # A new link moves the change time under all of a file's names, and what is learnt under one holds for all.
        self._by_signature = dict(self._files.values())

    def file(self, path: str, status: os.stat_result | None = None) -> str:
        """A delta has the digest of the file that it stands for, for as long as its base is unchanged."""
        digest, *base = self._identity(path, status or os.stat(path)).split(" ", 2)
        if base:
            base_digest, base_path = base
            is_there = os.path.isfile(base_path) and self._identity(base_path, os.stat(base_path)) == base_digest
            return digest if is_there else ABSENT
        return digest

    def last_seen_at(self, digest: str) -> list[str]:
        """Returns the paths that had this content when they were last looked at."""
        return [path for path, known in list(self._files.items()) if known[1] == digest]

    def _identity(self, path: str, status: os.stat_result) -> str:
        known = self._files.get(path)
        if known and known[0] == signature(status):
            return known[1]
        if status.st_nlink > 1 and (digest := self._by_signature.get(signature(status))) and " " not in digest:
            self._remember(path, status, digest)
            return digest
        settled = is_settled(status, time.time_ns())  # the hash of a very new file is not remembered
        delta = deltas.read(path) if path.startswith(f"{os.path.dirname(self._path)}/") else None
        digest = f"{delta.digest} {delta.base_digest} {delta.base_of(path)}" if delta else file_sha256(path)
        if settled:
            self._remember(path, status, digest)
        return digest

    def of(self, paths: Mapping[str, str], counts: Callable[[str], object] = bool) -> dict[str, str]:
        """Hashes the paths, by role. A folder's files are listed as "<role>/<path>", if `counts` accepts that name."""
        digests = {}
        for role, path in paths.items():
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                digests[role] = ABSENT
                continue
            if stat.S_ISDIR(status.st_mode):
                digests[role] = FOLDER
                # A pipe, or a link to nothing or to a folder, has no content, and must not hide the other files.
                files = (each for each in files_of(role, path) if counts(each[0]) and os.path.isfile(each[1]))
                digests |= {inner: self.file(file) for inner, file in files}
            else:
                digests[role] = self.file(path, status) if stat.S_ISREG(status.st_mode) else ABSENT
        return digests

    def placed(self, paths: Mapping[str, str], digests: Mapping[str, str]) -> None:
        """Records hashes without reading the files, for a caller that has just hashed them and moved them here."""
        for name, file in files_in(paths, digests):
            self._remember(file, os.stat(file), digests[name])

    def fact(self, subject: str, digest: str, find: Callable[[], T]) -> T:
        """Returns `find()`, cached for as long as the subject's content has this digest."""
        known = self._facts.get(subject)
        if not known or known[0] != digest:
            known = self._facts[subject] = digest, find()
            self._changed = True
        return cast(T, known[1])

    def save(self) -> None:
        if not self._changed:
            return
        files = {path: known for path, known in list(self._files.items()) if os.path.exists(path)}
        _store(self._path, files, dict(self._facts))
        if self._shared:
            built = os.path.dirname(self._path)
            _store(self._shared, {path: files[path] for path in files if not path.startswith(built)}, dict(self._facts))

    def _remember(self, path: str, status: os.stat_result, digest: str) -> None:
        self._files[path], self._changed = (signature(status), digest), True
        self._by_signature[signature(status)] = digest


def _load(path: str) -> tuple[_Files, _Facts] | None:
    with contextlib.suppress(ValueError):  # a newer Python wrote it
        return marshal.loads(body) if (body := read_sealed(path, _FORMAT)) else None
    return None


def _store(path: str, files: _Files, facts: _Facts) -> None:
    with contextlib.suppress(OSError):  # the file only saves time, so failing to write it does no harm
        write_sealed(path, _FORMAT, marshal.dumps((files, facts)))
