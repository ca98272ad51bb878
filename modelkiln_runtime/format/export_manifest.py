"""`<model>.<format>.manifest.json`: a manifest of one export, which lies beside that export's files wherever they go.

It is a release's manifest without the release's own units and files, and names files as the release does.
"""

import os
from dataclasses import replace
from pathlib import Path, PurePosixPath

from . import manifest, parts, records
from .manifest import DRIVE, Blob, FileEntry, Manifest, bundled_name, reference_file
from .release import Release

SUFFIX = f".{manifest.NAME}"


def name_of(model: str, export: str) -> str:
    return f"{model}.{export}{SUFFIX}"


def flat_name(model: str, name: str) -> str:
    """What one of its files is called outside a release. A fork keeps several models in one folder."""
    return f"{model}.{PurePosixPath(name).name}" if name.endswith(".npz") else PurePosixPath(name).name


def of_export(record: Manifest, export: str) -> Manifest:
    entry = record.exports[export]
    names = {*entry.files, *(reference_file(bundled_name(export, unit)) for unit in (*entry.units, DRIVE))}
    files = {name: FileEntry(each.size, each.sha256) for name, each in record.files.items() if name in names}
    return manifest.sealed(replace(record, units={}, files=files, exports={export: entry}))


def write_all(record: Manifest, folder: Path) -> Manifest:
    """Into each export's folder of a release. Returns the release's manifest, which lists them."""
    files = dict(record.files)
    for export in record.exports:
        name = f"{export}/{name_of(record.model, export)}"
        records.write(folder / name, of_export(record, export))
        files[name] = FileEntry(**vars(Blob.of(folder / name)))
    return replace(record, files=files)


class ExportFiles(Release):
    """An export among a fork's other files. Each may be whole or cut, for downloaders join and cut as they like."""

    @property
    def folder(self) -> Path:
        return self.path.parent

    def _read_manifest(self) -> Manifest:
        record = manifest.parse(self._text_of(self.path.name), str(self.path), has_units=False)
        self._model = record.model
        needed = {name for export in record.exports.values() for name in export.files}
        files = {
            name: self._as_stored(name, entry)
            for name, entry in record.files.items()
            if name in needed or self.path_of(name).exists()  # a fork has no use for the reference outputs
        }
        return replace(record, files=files)

    def _as_stored(self, name: str, entry: FileEntry) -> FileEntry:
        """Chunks win over a whole file, as they do in forks' loaders."""
        path = self.path_of(name)
        if path.exists() and not os.path.exists(parts.index_name(str(path), "chunks")):
            return entry
        folder = PurePosixPath(name).parent
        return replace(entry, parts={str(folder / piece.name): Blob.of(piece) for piece in parts.find(path)})

    def path_of(self, name: str) -> Path:
        return self.folder / flat_name(self._model, name)


def is_one(path: Path) -> bool:
    return path.name.endswith(SUFFIX) and not path.name.startswith(".") and not path.is_dir()


def opened(path: Path) -> Release:
    """A release's folder, or an export's manifest."""
    return ExportFiles(path) if is_one(path) else Release(path)
