"""All that a publish would do. A catalog format fills it in, and nothing is sent unless nothing is refused."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import quote, unquote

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

    @property
    def is_egpu(self) -> bool:
        return self.manifest.toolchain.dev.is_external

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
        """`published` is the file before this publish, or None if the destination has none."""
        self.name, self.published, self._list_key, self._id_key = name, published, list_key, id_key
        self.content: dict[str, Any] = {list_key: []} if published is None else json.loads(published)
        self.written: dict[tuple[str, str], ListedRelease] = {}  # by the label and the sha256 of each new artifact

    @property
    def entries(self) -> list[CatalogEntry]:
        entries: list[CatalogEntry] = self.content[self._list_key]
        return entries

    @property
    def ids(self) -> list[str]:
        return [entry[self._id_key] for entry in self.entries]

    @property
    def has_changed(self) -> bool:
        """It compares them as JSON, which has no tuples, and tells 1 from true."""
        now, before = (json.dumps(each.content, sort_keys=True) for each in (self, self.with_bytes(self.published)))
        return now != before

    def with_bytes(self, published: bytes | None) -> "CatalogFile":
        return CatalogFile(self.name, published, self._list_key, self._id_key)

    def find(self, model: str) -> CatalogEntry:
        """The result is empty if the model is not listed."""
        return next((entry for entry in self.entries if entry[self._id_key] == model), {})

    def put(self, old: CatalogEntry, new: CatalogEntry) -> None:
        """Puts an entry in the place of `old`, or last if that is empty."""
        if old:
            self.entries[self.entries.index(old)] = new
        else:
            self.entries.append(new)

    def remove(self, models: Collection[str]) -> list[str]:
        """Returns those of the models that were listed."""
        found = [model for model in self.ids if model in models]
        self.entries[:] = [entry for entry in self.entries if entry[self._id_key] not in models]
        return found

    def encode(self) -> bytes:
        """It keeps the published file's indent and its way with accents, so that a diff shows only what changed."""
        content, old = dict(self.content), self.published or b""
        if self.published is None:
            content[self._list_key] = content.pop(self._list_key)
        indent = match[1].decode() if (match := re.search(rb"\n([ \t]+)", old)) else " "
        text = json.dumps(content, indent=indent, ensure_ascii=old.isascii())
        return text.encode(errors="backslashreplace") + b"\n"


@dataclass(frozen=True)
class Site:
    """A destination, as a format sees it."""

    base_url: str | None  # where it is served
    has: Callable[[str], bool]  # whether it holds a file
    read: Callable[[str], CatalogFile]  # gives a catalog as it was before this publish


@dataclass
class Publication:
    site: Site
    recent: Sequence[str]  # the catalogs that the last publish wrote

    releases: list[ListedRelease] = field(default_factory=list)
    also_on_comma: set[str] = field(default_factory=set)  # the eGPU's models that the registry builds for both
    catalogs: dict[str, CatalogFile] = field(default_factory=dict)  # those that this publish works on, by path
    uploads: list[Upload] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)  # the labels of what is taken out
    refusals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def current(self, path: str) -> CatalogFile:
        """A catalog as this publish would leave it."""
        return self.catalogs.get(path) or self.site.read(path)

    def extra_keys(self, release: ListedRelease, facts: CatalogEntry, prefixes: tuple[str, ...] = ()) -> CatalogEntry:
        """The model's `catalog.extra`, less what only the build may decide: `facts`, and the keys with a prefix."""
        extra: CatalogEntry = release.listing["extra"]
        ignored = [key for key in extra if (extra[key] != facts[key] if key in facts else key.startswith(prefixes))]
        if ignored:
            self.notes.append(
                f"{release.manifest.model}: its `catalog.extra` cannot set what the build decides: {ignored[0]}"
            )
        return {key: facts.get(key, value) for key, value in extra.items() if key not in ignored}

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


def label_of(model: str, is_egpu: bool) -> str:
    """What messages and `--remove` call one build of an entry."""
    return f"{model}:egpu" if is_egpu else model


def url_of(path: str, base_url: str | None) -> str:
    """With no base, the URL is relative. A base's query goes after the path."""
    folder, mark, query = (base_url or "").partition("#")[0].partition("?")
    return (f"{folder.rstrip('/')}/" if folder else "") + quote(path) + mark + query


def path_at(address: str, base_url: str | None) -> str | None:
    """The path within the destination that an address stands for, or None if it is a URL of another place."""
    if "://" in address:
        folder, url = (each.partition("?")[0] for each in (url_of("", base_url), address))
        if not folder or not url.startswith(folder):
            return None
        address = unquote(url.removeprefix(folder))
    return address if is_inside(address) else None


def is_inside(path: str) -> bool:
    """Whether a path stays within the destination."""
    return bool(names := PurePosixPath(path).parts) and not path.startswith("/") and ".." not in names


def _blob(content: bytes) -> Blob:
    return Blob(len(content), hashlib.sha256(content).hexdigest())


def _chunk(paths: Sequence[Path], start: int) -> bytes:
    with ExitStack() as stack:
        whole = parts.joined([stack.enter_context(path.open("rb")) for path in paths])
        whole.seek(start)
        return whole.read(_CHUNK_BYTES)
