"""The destination's record of the last publish. With it alone, that publish can be undone, also if it was killed.

It is written before anything that a car reads changes, and never marked as done: the catalogs show how far it got.
"""

import hashlib
from pathlib import PurePosixPath
from typing import Annotated, Self

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.releases.publish.destinations.destination import Destination
from stages.forks.publication import is_inside

FORMAT_VERSION = 1
Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
_BACKUP_MARK = ".replaced-"


class Change(msgspec.Struct):
    """What a publish did to one catalog. Each state is the sha256 of the catalog, or None where there was none."""

    before: Sha256 | None
    after: Sha256 | None
    between: list[Sha256 | None]  # the other states in which a kill may have left it
    backups: dict[str, str]  # the copy of each file that `before` lists, and whose name was needed for another
    dropped: list[str]  # the files that only `before` lists, which a rollback needs too


class Journal(msgspec.Struct):
    format_version: int = FORMAT_VERSION
    changes: dict[str, Change] = {}  # by the catalog's path
    obsolete: list[str] = []  # earlier publishes' backups and baselines, which are removed last

    @classmethod
    def read(cls, destination: Destination) -> Self:
        if (text := destination.read(name := journal_name(destination))) is None:
            return cls()
        try:
            journal = msgspec.json.decode(text, type=cls)
            if journal.format_version != FORMAT_VERSION:
                raise KilnError(f"{destination.shown}/{name} has format {journal.format_version}: update modelkiln")
            backups = [name for change in journal.changes.values() for name in change.backups.items()]
            copies = [*journal.obsolete, *(copy for _, copy in backups)]
            paths = [*journal.changes, *copies, *(name for name, _ in backups)]
            paths += [name for change in journal.changes.values() for name in change.dropped]
            if not all(map(is_inside, paths)):
                raise ValueError("it names a file outside the destination")
            if not all(_BACKUP_MARK in copy or copy.startswith(baselines_folder(destination)) for copy in copies):
                raise ValueError("it takes a file for a backup that is none")
        except ValueError as error:
            raise KilnError(
                f"{destination.shown}/{name} is damaged ({error}): delete it, which gives up the rollback"
            ) from None
        return journal


def baselines_folder(destination: Destination) -> str:
    return f"{destination.own_folder}/baselines/"


def journal_name(destination: Destination) -> str:
    return f"{destination.own_folder}/journal.json"


def catalog_backup(destination: Destination, sha256: str) -> str:
    return f"{destination.own_folder}/catalog{_BACKUP_MARK}{sha256[:16]}.json"


def file_backup(name: str, sha256: str) -> str:
    """It stays in the file's folder and keeps its suffix, so that a catalog can send cars to it."""
    path = PurePosixPath(name)
    return str(path.with_name(path.name.replace(".", f"{_BACKUP_MARK}{sha256[:16]}.", 1)))


def state_of(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()
