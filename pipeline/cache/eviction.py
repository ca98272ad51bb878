"""Keeps the cache folder within its size: what was used least recently goes first. Builds may be running meanwhile.

Only files that modelkiln names are touched, so that a MODELKILN_CACHE which points at the wrong folder loses nothing.
"""

import contextlib
import math
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln_runtime.files import if_free, remove
from pipeline.digests import files_of
from pipeline.registry.targets import BUILT_IN

FOLDERS = (
    "steps",
    "blobs",
    "downloads",
    "kernels",
    "templates",
    "binaries",
    "patterns",
    "probes",
    "digests",
    "bytecode",
    "tinygrad",
    "benchmarks",
    "models",
)
_ABANDONED_S = 3600  # a temporary file that has not been written to for so long has lost its writer
_BY_HASH = re.compile(r"([0-9a-f]{64})(\.partial|\.lock)?")
_DATABASE = r"\.(lock|db|db-wal|db-shm|db-journal)"
_KEPT = {
    "tinygrad": re.compile(rf"([0-9a-f]{{16}}){_DATABASE}"),
    "benchmarks": re.compile(rf"(beam-[\w-]+){_DATABASE}"),
}
_LOCK = re.compile(r"[\w:-]+")  # a key, or a GPU
_TEMPORARY = re.compile(r"([0-9a-f]{64})?\.?[0-9a-f]{32}\.tmp")
_UNPINNED = ".unpinned-"  # the folder of a download


@dataclass
class _Item:
    """Files of one stem, which go together: a database and its journal, a download and its lock."""

    folder: str
    paths: list[str] = field(default_factory=list)
    size: int = 0
    used: float = 0

    def add(self, path: str, is_folder: bool = False) -> None:
        files = [file for _, file in files_of("", path)] if is_folder else []
        statuses = [os.lstat(file) for file in files or [path]]
        self.paths.append(path)
        self.size += sum(status.st_size for status in statuses)
        self.used = max(self.used, *(status.st_mtime for status in statuses))

    def remove(self) -> bool:
        """It is left alone while someone holds its lock."""
        lock = next((path for path in self.paths if path.endswith(".lock") or self.folder == "locks"), None)
        with contextlib.suppress(OSError), if_free(lock) if lock else contextlib.nullcontext():
            for path in sorted(self.paths, key=lambda path: path == lock):
                remove(path)
            if lock and self.folder == "models":
                for folder in (f"{lock.removesuffix('.lock')}/artifacts", lock.removesuffix(".lock")):
                    with contextlib.suppress(OSError):  # the folder holds other files
                        os.rmdir(folder)
            return True
        return False


@dataclass(frozen=True)
class Collection:
    remaining: dict[str, int]  # bytes, by folder
    freed: int
    files: int  # how many were removed


@dataclass(frozen=True)
class Spared:
    """What stays even if the cache is then over its limit."""

    names: Callable[[], set[str]] = set  # gives paths in the cache, and is called only if something must go
    used_since: float = math.inf


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError):
        return list(os.scandir(folder))
    return []


def _failed_build(lock: os.DirEntry[str]) -> _Item | None:
    """What `convert` or `models` left. It is known by its layout, and by an empty lock beside it."""
    if not lock.name.endswith(".lock") or lock.stat().st_size:
        return None
    folders = (Path(lock.path.removesuffix(".lock"), "artifacts", name) for name in BUILT_IN)
    targets = [folder for folder in folders if folder.is_dir() and not folder.is_symlink()]
    (item := _Item("models")).add(lock.path)
    for target in targets:
        item.add(str(target), is_folder=True)
    return item if targets or lock.name.endswith(".steps.lock") else None


def _survey(cache: Path) -> tuple[list[_Item], list[_Item]]:
    """What builds can use, and what they only left behind."""
    useful: dict[tuple[str, str], _Item] = {}
    litter = []
    for folder in (*FOLDERS, "locks"):
        for entry in _entries(cache / folder):
            with contextlib.suppress(OSError):  # a running build has renamed it
                is_file = entry.is_file(follow_symlinks=False)
                if folder == "locks":
                    if is_file and _LOCK.fullmatch(entry.name) and not entry.stat().st_size:
                        litter.append(_Item(folder, [entry.path]))
                elif folder == "models":
                    if is_file and (failed := _failed_build(entry)):
                        useful[folder, entry.name] = failed
                elif is_file and (match := _KEPT.get(folder, _BY_HASH).fullmatch(entry.name)):
                    useful.setdefault((folder, match[1]), _Item(folder)).add(entry.path)
                elif _TEMPORARY.fullmatch(entry.name) if is_file else entry.name.startswith(_UNPINNED):
                    (item := _Item(folder)).add(entry.path, is_folder=not is_file)
                    litter += [item] if time.time() - item.used > _ABANDONED_S else []
    # A lock alone is litter, but an output may well be an empty file.
    litter += [useful.pop(key) for key, item in list(useful.items()) if not item.size and item.folder != "blobs"]
    return list(useful.values()), litter


def collect(cache: Path, max_gib: float, dry_run: bool = False, spared: Spared | None = None) -> Collection:
    useful, litter = _survey(cache)
    removed = [item for item in litter if dry_run or item.remove()]
    excess = sum(item.size for item in useful) - max_gib * 2**30
    remaining = dict.fromkeys(FOLDERS, 0)
    spared = spared or Spared()
    names = spared.names() if excess > 0 else set()

    def may_go(item: _Item) -> bool:
        own = (f"{item.folder}/{os.path.basename(path)}" for path in item.paths)
        return item.used < spared.used_since and names.isdisjoint(own)

    for item in sorted(useful, key=lambda item: item.used):
        if excess > 0 and may_go(item) and (dry_run or item.remove()):
            removed.append(item)
            excess -= item.size
        else:
            remaining[item.folder] += item.size
    return Collection(remaining, sum(item.size for item in removed), sum(len(item.paths) for item in removed))
