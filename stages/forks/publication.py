"""All that a publish would do. A catalog format fills it in, and nothing is sent unless nothing is refused."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from modelkiln_runtime.format import parts
from modelkiln_runtime.format.manifest import Blob, Manifest

CatalogEntry = dict[str, Any]
_CHUNK_BYTES = parts.DEFAULT_PART_MIB["chunks"] << 20
_SYNTHETIC_MARK = " (synthetic: made-up weights)"


@dataclass(frozen=True)
class ListedRelease:
    """A release that is to be listed in a catalog."""

    manifest: Manifest
    folder: Path
    listing: Mapping[str, Any]  # the keys of the model's `catalog` in the registry

    def display_name(self, default: str | None = None) -> str:
        name: str = self.listing["name"] or default or self.manifest.model
        return name.removesuffix(_SYNTHETIC_MARK) + _SYNTHETIC_MARK * self.manifest.synthetic


@dataclass(frozen=True)
class Upload:
    name: str  # its path within the destination
    blob: Blob
    source: Path | Callable[[], bytes]

    @classmethod
    def of_bytes(cls, name: str, content: bytes) -> Self:
        return cls(name, _blob(content), lambda: content)


class CatalogFile:
    """A JSON file at the destination, with a list of entries. What is not changed here is written back as it was."""

    def __init__(self, name: str, published: bytes | None, list_key: str, id_key: str) -> None:
        """`published` is what the destination holds now, or None if it has no such file."""
        self.name, self.published, self._list_key, self._id_key = name, published, list_key, id_key
        self.content: dict[str, Any] = {list_key: []} if published is None else json.loads(published)
        self._written: set[str] = set()

    @property
    def entries(self) -> list[CatalogEntry]:
        entries: list[CatalogEntry] = self.content[self._list_key]
        return entries

    @property
    def untouched(self) -> list[CatalogEntry]:
        """The entries that this publish did not write."""
        return [entry for entry in self.entries if entry[self._id_key] not in self._written]

    @property
    def has_changed(self) -> bool:
        return self.encode() != CatalogFile(self.name, self.published, self._list_key, self._id_key).encode()

    def find(self, model: str) -> CatalogEntry:
        """The result is empty if the model is not listed."""
        return next((entry for entry in self.entries if entry[self._id_key] == model), {})

    def put(self, entry: CatalogEntry) -> None:
        self._written.add(model := entry[self._id_key])
        if old := self.find(model):
            self.entries[self.entries.index(old)] = entry
        else:
            self.entries.append(entry)

    def remove(self, models: Collection[str]) -> list[str]:
        """Returns those of the models that were listed."""
        found = [entry[self._id_key] for entry in self.entries if entry[self._id_key] in models]
        self.entries[:] = [entry for entry in self.entries if entry[self._id_key] not in models]
        return found

    def encode(self) -> bytes:
        head = {key: value for key, value in self.content.items() if key != self._list_key}
        return json.dumps(head | {self._list_key: self.entries}, indent=1).encode() + b"\n"


@dataclass
class Publication:
    read: Callable[[str], bytes | None]  # gives a file of the destination, or None if there is none
    base_url: str | None  # where the destination is served

    catalogs: list[CatalogFile] = field(default_factory=list)
    uploads: list[Upload] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)  # the ids whose entries are taken out
    refusals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_file(self, release: ListedRelease, file: str, name: str, in_chunks: bool) -> list[Upload]:
        """Has one of a release's files sent as `name`. Returns its chunks, or nothing if it goes whole.

        A file that the release holds in parts goes in chunks, since those are what forks' catalogs can describe.
        """
        entry = release.manifest.files[file]
        if not entry.parts and not in_chunks:
            self.uploads.append(Upload(name, Blob(entry.size, entry.sha256), release.folder / file))
            return []
        paths = [release.folder / piece for piece in entry.pieces(file)]
        pieces: list[tuple[Blob, Any]] = list(zip(entry.pieces(file).values(), paths, strict=True))
        if parts.index_name(file, "chunks") not in entry.index:
            readers = [partial(_chunk, paths, start) for start in range(0, entry.size, _CHUNK_BYTES)]
            pieces = [(_blob(read()), read) for read in readers]
        names = parts.part_names(name, "chunks", len(pieces))
        chunks = [Upload(chunk, *piece) for chunk, piece in zip(names, pieces, strict=True)]
        self.uploads += [*chunks, Upload.of_bytes(parts.index_name(name, "chunks"), str(len(chunks)).encode())]
        return chunks


def url_of(path: str, base_url: str | None) -> str:
    """With no base, the URL is relative."""
    return (f"{base_url.rstrip('/')}/" if base_url else "") + quote(path)


def _blob(content: bytes) -> Blob:
    return Blob(len(content), hashlib.sha256(content).hexdigest())


def _chunk(paths: Sequence[Path], start: int) -> bytes:
    with ExitStack() as stack:
        whole = parts.joined([stack.enter_context(path.open("rb")) for path in paths])
        whole.seek(start)
        return whole.read(_CHUNK_BYTES)
