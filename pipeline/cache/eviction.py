"""Keeps the cache folder within its size: what was used least recently goes first. Builds may be running meanwhile.

Only files that modelkiln names are touched, so that a MODELKILN_CACHE which points at the wrong folder loses nothing.
"""

import contextlib
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln_runtime.files import if_free, remove
from pipeline.digests import files_of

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
    "tinygrad",
    "benchmarks",
    "models",
)
_ABANDONED_S = 3600  # a temporary file that has not been written to for so long has lost its writer
_KEPT = re.compile(r"([0-9a-f]{16}|[0-9a-f]{64}|beam-[\w-]+)(\.(partial|lock|db|db-wal|db-shm|db-journal))?")
_TEMPORARY = re.compile(r"([0-9a-f]{64})?\.?[0-9a-f]{32}\.tmp|\.unpinned-\w+")


@dataclass
class _Item:
    """Files of one stem, which go together: a database and its journal, a download and its lock."""

    folder: str
    paths: list[str] = field(default_factory=list)
    size: int = 0
    used: float = 0

    def add(self, entry: os.DirEntry[str]) -> None:
        files = [path for _, path in files_of("", entry.path)] if entry.is_dir(follow_symlinks=False) else []
        statuses = [os.lstat(path) for path in files or [entry.path]]
        self.paths.append(entry.path)
        self.size += sum(status.st_size for status in statuses)
        self.used = max(self.used, *(status.st_mtime for status in statuses))

    def remove(self) -> bool:
        """Not while someone holds its lock."""
        lock = next((path for path in self.paths if path.endswith(".lock") or self.folder == "locks"), None)
        with contextlib.suppress(OSError), if_free(lock) if lock else contextlib.nullcontext():
            for path in sorted(self.paths, key=lambda path: path == lock):
                remove(path)
            return True
        return False


@dataclass(frozen=True)
class Collection:
    kept: dict[str, int]  # bytes, by folder
    freed: int
    files: int  # that were removed


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError):
        return list(os.scandir(folder))
    return []


def _stem(folder: str, entry: os.DirEntry[str]) -> str | None:
    """None for what is not ours to keep."""
    if folder == "models":  # the folder of a failed `modelkiln models` is known by its lock
        return entry.name.removesuffix(".lock") if os.path.isfile(f"{entry.path.removesuffix('.lock')}.lock") else None
    return match[1] if (match := _KEPT.fullmatch(entry.name)) else None


def _survey(cache: Path) -> tuple[list[_Item], list[_Item]]:
    """What builds can use, and what they only left behind."""
    useful: dict[tuple[str, str], _Item] = {}
    litter = []
    for folder in (*FOLDERS, "locks"):
        for entry in _entries(cache / folder):
            with contextlib.suppress(OSError):  # a running build has renamed it
                if folder == "locks":
                    (item := _Item(folder)).add(entry)
                    litter += [item] if entry.is_file() and not item.size else []
                elif stem := _stem(folder, entry):
                    useful.setdefault((folder, stem), _Item(folder)).add(entry)
                elif _TEMPORARY.fullmatch(entry.name):
                    (item := _Item(folder)).add(entry)
                    litter += [item] if time.time() - item.used > _ABANDONED_S else []
    # A lock alone is litter, but an output may well be an empty file.
    litter += [useful.pop(key) for key, item in list(useful.items()) if not item.size and item.folder != "blobs"]
    return list(useful.values()), litter


def collect(cache: Path, max_gib: float, dry_run: bool = False) -> Collection:
    useful, litter = _survey(cache)
    removed = [item for item in litter if dry_run or item.remove()]
    excess = sum(item.size for item in useful) - max_gib * 2**30
    kept = dict.fromkeys(FOLDERS, 0)
    for item in sorted(useful, key=lambda item: item.used):
        if excess > 0 and (dry_run or item.remove()):
            removed.append(item)
            excess -= item.size
        else:
            kept[item.folder] += item.size
    return Collection(kept, sum(item.size for item in removed), sum(len(item.paths) for item in removed))
