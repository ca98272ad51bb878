"""All that a publish would do. A downloader's layout fills it in, and nothing is sent unless nothing is refused."""

import hashlib
import json
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from modelkiln_runtime.format.manifest import Blob
from pipeline.releases.catalog import Listed
from pipeline.releases.publish.destination import Destination, Upload

Entry = dict[str, Any]
_CHUNK_BYTES = parts.DEFAULT_PART_MIB["chunks"] << 20


class Catalog:
    """A JSON file at the destination, with a list of entries. What is not changed here is written back as it was."""

    def __init__(self, name: str, text: bytes | None, list_key: str, shape: type[msgspec.Struct]) -> None:
        """`shape` has the keys of an entry that a layout reads, with its id first."""
        id_key = shape.__struct_fields__[0]
        self.name, self.text, self._list_key, self._id_key = name, text, list_key, id_key
        self.head: dict[str, Any] = {list_key: []} if text is None else json.loads(text)
        msgspec.convert(self.head, msgspec.defstruct("Catalog", [(list_key, list[shape])]))  # type: ignore[valid-type]
        self.entries: list[Entry] = self.head[list_key]
        self._before = self.encode()
        self._ours: set[str] = set()

    def find(self, model: str) -> Entry:
        """Empty if it is not listed."""
        return next((entry for entry in self.entries if entry[self._id_key] == model), {})

    def put(self, entry: Entry) -> None:
        self._ours.add(model := entry[self._id_key])
        if old := self.find(model):
            self.entries[self.entries.index(old)] = entry
        else:
            self.entries.append(entry)

    def remove(self, models: Collection[str]) -> list[str]:
        found = [entry[self._id_key] for entry in self.entries if entry[self._id_key] in models]
        self.entries[:] = [entry for entry in self.entries if entry[self._id_key] not in models]
        return found

    @property
    def kept(self) -> list[Entry]:
        """The entries that this publish did not write."""
        return [entry for entry in self.entries if entry[self._id_key] not in self._ours]

    @property
    def has_changed(self) -> bool:
        return self.encode() != self._before

    def encode(self) -> bytes:
        head = {key: value for key, value in self.head.items() if key != self._list_key}
        return json.dumps(head | {self._list_key: self.entries}, indent=1).encode() + b"\n"


@dataclass
class Publication:
    destination: Destination
    base_url: str | None  # where the destination is served
    catalog_name: str | None  # in place of the layout's own
    selector_version: int | None
    removing: list[str]

    catalogs: dict[str, Catalog] = field(default_factory=dict)
    uploads: list[Upload] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def catalog(self, name: str, list_key: str, shape: type[msgspec.Struct]) -> Catalog:
        """As the destination has it, less the entries that are to be removed."""
        if (name := self.catalog_name or name) not in self.catalogs:
            try:
                self.catalogs[name] = Catalog(name, self.destination.read(name), list_key, shape)
            except (ValueError, msgspec.ValidationError, RecursionError) as error:
                raise KilnError(
                    f"{self.destination.shown}/{name} is not a catalog of this format ({error}): "
                    "mend it, or move it away"
                ) from None
            self.removed += self.catalogs[name].remove(self.removing)
        return self.catalogs[name]

    def add(self, model: Listed, file: str, name: str, in_chunks: bool) -> list[Upload]:
        """Sends one of a release's files as `name`. Returns its chunks, or nothing if it goes whole.

        A file that the release holds in parts goes in chunks, which both forks' catalogs can vouch for.
        """
        entry = model.manifest.files[file]
        if not entry.parts and not in_chunks:
            self.uploads.append(Upload(name, Blob(entry.size, entry.sha256), model.folder / file))
            return []
        paths = [model.folder / piece for piece in entry.pieces(file)]
        pieces: list[tuple[Blob, Any]] = list(zip(entry.pieces(file).values(), paths, strict=True))
        if parts.index_name(file, "chunks") not in entry.index:
            readers = [partial(_chunk, paths, start) for start in range(0, entry.size, _CHUNK_BYTES)]
            pieces = [(_blob(read()), read) for read in readers]
        names = parts.part_names(name, "chunks", len(pieces))
        chunks = [Upload(chunk, *piece) for chunk, piece in zip(names, pieces, strict=True)]
        self.uploads += [*chunks, of_bytes(parts.index_name(name, "chunks"), str(len(chunks)).encode())]
        return chunks


def of_bytes(name: str, content: bytes) -> Upload:
    return Upload(name, _blob(content), lambda: content)


def _blob(content: bytes) -> Blob:
    return Blob(len(content), hashlib.sha256(content).hexdigest())


def _chunk(paths: Sequence[Path], start: int) -> bytes:
    with ExitStack() as stack:
        whole = parts.joined([stack.enter_context(path.open("rb")) for path in paths])
        whole.seek(start)
        return whole.read(_CHUNK_BYTES)
