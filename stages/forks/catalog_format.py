"""What a fork's `catalog.py` says about its downloader. It sets CATALOG to a subclass of `CatalogFormat`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from stages.forks.publication import CatalogFile, ListedRelease, Publication, Site, label_of


@dataclass(frozen=True)
class Build:
    """How a published artifact was made. A fork's catalog has no place for this, so it is kept beside the catalog."""

    label: str
    size: int | None
    tinygrads: tuple[str, ...]  # the fingerprint of each tinygrad that has built these very bytes
    weights: str | None  # a hash of its ONNX files
    baseline: str  # the folder of the destination that has its release's manifest and measurements


@dataclass(frozen=True)
class ListedFile:
    """A file as a catalog describes it. An address is a URL, or a path within the destination."""

    sha256: str  # of the whole file, or as many of its first digits as the catalog gives
    size: int | None
    pieces: Mapping[str, str | None]  # the address of the file, or of each chunk, and the sha256 of that if it is given
    index: str | None = None  # the address of the file that counts the chunks, if a car asks for that


@dataclass(frozen=True)
class Artifact:
    """What a car downloads for one entry on one kind of hardware. The rules for all formats are about these."""

    model: str
    is_egpu: bool
    files: Sequence[ListedFile]  # the first stands for them all
    audience: str = ""  # the artifacts that have the same one are shown to the same cars
    is_portable: bool = False  # whether a later tinygrad loads it too
    commit: str | None = None  # tinygrad's, as the catalog states it
    is_bound_to_commit: bool = False  # whether a car refuses it under another commit, even of the same code
    noticed_by: Literal["hash", "size", "nothing"] = "hash"  # what tells a car that its copy is out of date
    build: Build | None = None  # if the catalog itself tells it
    served_from: Sequence[str] = ()  # the paths within the destination that its URLs may stand for

    @property
    def sha256(self) -> str:
        return self.files[0].sha256

    @property
    def label(self) -> str:
        return label_of(self.model, self.is_egpu)

    @property
    def addresses(self) -> list[str]:
        listed = (address for file in self.files for address in (*file.pieces, file.index) if address)
        return [*self.served_from, *listed]


@dataclass(frozen=True)
class CatalogFormat(ABC):
    """It writes nothing itself, and knows no registry or target: each release's manifest says what it was built for.

    A subclass's fields are its flags of `publish`. Each defaults to None, and has argparse's settings as its metadata.
    A bad value raises a ValueError. A path is that of a catalog within the destination.
    """

    export: ClassVar[str | None]  # the export that its entries stand for, or None for whole releases
    list_key: ClassVar[str]  # the key of a catalog's list of entries
    entry_type: ClassVar[type]  # a dataclass with the keys of an entry that the format reads, the id first

    @abstractmethod
    def paths(self, site: Site) -> Sequence[str]:
        """The catalogs that cars ask this site for."""

    @abstractmethod
    def paths_of(self, release: ListedRelease, publication: Publication) -> Sequence[str]:
        """The catalogs that list this release."""

    def paths_to_remove_from(self, site: Site) -> Sequence[str]:
        return self.paths(site)

    def shown_together(self, path: str) -> Sequence[str]:
        """All the catalogs that a car reads if it reads this one."""
        return (path,)

    def id_of(self, model: str, listing: Mapping[str, Any]) -> str:
        """The id of a model's entry."""
        return model

    def commit_of(self, release: ListedRelease) -> str | None:
        """The commit of tinygrad that a catalog states for a release."""
        return release.manifest.tinygrad_commit

    def holds_warps(self, release: ListedRelease) -> bool:
        """Whether a car needs a warp for its camera in what is published."""
        return bool(release.manifest.cameras)

    @abstractmethod
    def artifacts(self, catalog: CatalogFile) -> list[Artifact]:
        """All that a car may download by this catalog."""

    def head_problems(self, catalog: CatalogFile) -> list[str]:
        """Why a published catalog may not be changed at all, not even by `--remove`."""
        return []

    def problems(self, catalog: CatalogFile) -> list[str]:
        """Why a car would reject or misread the catalog, whoever wrote its entries."""
        return []

    def content_problem(self, artifact: Artifact, head: bytes) -> str | None:
        """Why a car could not load an artifact whose first file begins with these bytes."""
        return None

    @abstractmethod
    def update(self, catalog: CatalogFile, releases: Sequence[ListedRelease], publication: Publication) -> None:
        """Puts entries in the catalog, and adds to `publication` their files and all that the fork would reject."""

    def remove(self, catalog: CatalogFile, labels: Collection[str]) -> list[str]:
        """Takes entries out, or with a label of the eGPU only that build. Returns the labels that were listed."""
        return catalog.remove(labels)

    def finish(self, publication: Publication) -> None:
        """Makes the catalogs agree with each other, once each has its entries."""
        return

    def interim(
        self, old: CatalogFile, new: CatalogFile, replaced: Collection[str], copies: Mapping[str, str]
    ) -> CatalogFile | None:
        """A catalog that works while the files `replaced` change, for a format that fixes its files' names.

        `copies` tells where each of the old catalog's files has been copied to. Either catalog may be altered.
        """
        return None

    def index(
        self, releases: Sequence[ListedRelease], settings: Mapping[str, Any], leave_out: Callable[[str, str], None]
    ) -> dict[str, Any] | None:
        """What `modelkiln catalog` writes for releases that stay where they were built, if the format has such a form.

        `settings` are the keys of the registry's `catalog`, and `target`. `leave_out` takes an id and the reason.
        """
        return None
