"""`verify --tune`: a copy of a cross-built release, with work-group sizes timed on this device.

The files themselves change, since forks load them without this runtime. So does a selftest digest that a file holds.
The original is left as it is.
"""

import dataclasses
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ..errors import KilnError
from ..files import sync_tree
from ..format import containers, export_manifest, manifest, parts, records
from ..format.manifest import Blob, BundledUnit, FileEntry, Manifest
from ..format.release import Release
from ..run import compatibility
from ..run.unit import Unit
from . import work_groups


def write(folder: Path, destination: Path) -> int:
    """Returns the number of kernels that were tuned. The copy has yet to pass `verify`, in a new process."""
    if destination.exists():
        raise KilnError(f"{destination} exists: name a new folder for the tuned copy")
    with Release(folder) as release, tempfile.TemporaryDirectory(dir=destination.parent, prefix=".tune-") as work:
        record, copy, kernels = release.manifest, Path(work, "release"), 0
        _check(release)
        shutil.copytree(folder, copy)
        files = dict(record.files)
        digests: dict[str, str] = {}
        for name, container in {entry.file: entry.container for entry in record.every_unit().values()}.items():
            loaded = containers.load(release.read(name), container, record.toolchain.device)
            count, restamped = work_groups.tune(loaded), _restamp(record, name, loaded)
            digests |= restamped
            if count or restamped:
                with (copy / name).open("wb") as file:
                    containers.dump(loaded, file, container)
                files[name], kernels = _stored(copy, name, files[name]), kernels + count
        if not kernels and not digests:
            raise KilnError(f"{folder} has nothing to tune: only NOLOCALS=1 leaves work-group sizes open")
        for export in record.exports.values():
            for unit, entry in export.units.items():
                export.units[unit] = dataclasses.replace(entry, selftest=digests.get(entry.file, entry.selftest))
        records.write(copy / manifest.NAME, export_manifest.write_all(dataclasses.replace(record, files=files), copy))
        sync_tree(copy)
        copy.rename(destination)
    return kernels


def _restamp(record: Manifest, file: str, loaded: Any) -> dict[str, str]:
    """Puts this device's digest in place of the emulator's. Returns it by file, where it differs."""
    for entry in record.every_unit().values():
        if entry.file == file and isinstance(entry, BundledUnit) and entry.holds_selftest:
            jit = next(value for key, value in loaded.items() if repr(key) == entry.key)
            if (digest := Unit(jit, entry.signature, record.toolchain).selftest()) != entry.selftest:
                loaded.update({key: digest for key, value in loaded.items() if value == entry.selftest})
                return {file: digest}
    return {}


def _check(release: Release) -> None:
    record = release.manifest
    if not record.toolchain.cross:
        raise KilnError(f"{release.folder} was built on its device, which tuned it then: leave out --tune")
    damage = next((problem for name in record.files for problem in release.problems(name)), None)
    if (
        problem := damage
        or compatibility.tinygrad_problem(record.toolchain)
        or compatibility.device_problem(record.toolchain)
    ):
        raise KilnError(f"cannot tune {record.model}: {problem}")


def _stored(folder: Path, name: str, old: FileEntry) -> FileEntry:
    """Cuts the new file as the old one was cut."""
    path = folder / name
    whole = Blob.of(path)
    if not old.parts:
        return FileEntry(whole.size, whole.sha256)
    scheme = next(scheme for scheme in parts.DEFAULT_PART_MIB if parts.index_name(name, scheme) in old.index)
    pieces = parts.split(path, path.parent, path.name, scheme, next(iter(old.parts.values())).size)
    path.unlink()
    cut = {piece.relative_to(folder).as_posix(): Blob.of(piece) for piece in pieces}
    return FileEntry(whole.size, whole.sha256, cut, {index: Blob.of(folder / index) for index in old.index})
