"""What a fork's `catalog.py` says about its downloader. It sets CATALOG to a subclass of `CatalogFormat`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from stages.forks.publication import CatalogFile, ListedRelease, Publication


@dataclass(frozen=True)
class CatalogFormat(ABC):
    """It writes nothing itself, and knows no registry or target: each release's manifest says what it was built for.

    A subclass's fields are its flags of `publish`. Each defaults to None, and has argparse's settings as its metadata.
    A bad value raises a ValueError.
    """

    export: ClassVar[str | None]  # the export that its entries stand for, or None for whole releases
    list_key: ClassVar[str]  # the key of a catalog's list of entries
    entry_type: ClassVar[type]  # a dataclass with the keys of an entry that the format reads, the id first

    @abstractmethod
    def path_of(self, release: ListedRelease) -> str:
        """The catalog that lists this release, as a path within the destination."""

    @abstractmethod
    def paths_to_remove_from(self, releases: Sequence[ListedRelease]) -> Sequence[str]:
        """The catalogs that `--remove` looks in, when these releases are published with it."""

    def head_problems(self, catalog: CatalogFile) -> list[str]:
        """Why a published catalog may not be changed at all, not even by `--remove`."""
        return []

    @abstractmethod
    def update(self, catalog: CatalogFile, releases: Sequence[ListedRelease], publication: Publication) -> None:
        """Puts entries in the catalog, and adds to `publication` their files and all that the fork would reject."""

    def index(
        self, releases: Sequence[ListedRelease], settings: Mapping[str, Any], leave_out: Callable[[str, str], None]
    ) -> dict[str, Any] | None:
        """What `modelkiln catalog` writes for releases that stay where they were built, if the format has such a form.

        `settings` are the keys of the registry's `catalog`, and `target`. `leave_out` takes an id and the reason.
        """
        return None
