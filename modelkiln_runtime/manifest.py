"""manifest.json: what a release holds, what it was built from and with, and what was checked."""

import json
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from . import records
from .errors import ReleaseError
from .interface import Interface
from .signature import Signature
from .toolchain import Toolchain

NAME = "manifest.json"
MEASUREMENTS = "measurements.json"
FORMAT_VERSION = 1
MAX_BYTES = 4 << 20


@dataclass(frozen=True)
class Blob:
    size: int
    sha256: str


@dataclass(frozen=True)
class FileEntry(Blob):
    """An oversized file is on disk only as its parts, beside the index file of their scheme."""

    parts: dict[str, Blob] = field(default_factory=dict)
    index: dict[str, Blob] = field(default_factory=dict)

    def pieces(self, name: str) -> dict[str, Blob]:
        """The files on disk that hold its bytes, in order."""
        return self.parts or {name: Blob(self.size, self.sha256)}


@dataclass(frozen=True)
class Checks:
    passed: tuple[str, ...]
    not_made: dict[str, str]  # check -> why
    validated_on: str


@dataclass(frozen=True)
class UnitEntry:
    file: str
    container: str
    signature: Signature
    selftest: str
    checks: Checks
    kernels: int | None
    gflop: float


@dataclass(frozen=True)
class BundledUnit(UnitEntry):
    key: str | None  # the repr of its key in the file's dict, or None where the file is the bare JIT
    holds_selftest: bool = False  # whether that dict has its digest, for the fork to compare with its own


@dataclass(frozen=True)
class ExportEntry:
    files: dict[str, str | None]  # each with its container, or None where it is no pickle
    units: dict[str, BundledUnit]
    checks: Checks  # those of the whole; each unit has its own
    options: dict[str, Any] = field(default_factory=dict)  # as the registry set them


@dataclass(frozen=True)
class Manifest:
    format_version: int
    model: str
    target: str
    family: str
    synthetic: bool
    behavior_version: str | None
    frame_skip: int
    model_size: tuple[int, int]
    cameras: tuple[tuple[int, int], ...]
    toolchain: Toolchain
    tinygrad_commit: str | None
    sources: dict[str, dict[str, Blob]]  # component -> its ONNX file and any external data
    interfaces: dict[str, Interface]
    units: dict[str, UnitEntry]
    files: dict[str, FileEntry]
    exports: dict[str, ExportEntry] = field(default_factory=dict)  # by format

    def every_unit(self) -> dict[str, UnitEntry]:
        """Its own units, and the JITs in its exports."""
        exports = self.exports.items()
        return self.units | {
            bundled_name(name, unit): each for name, held in exports for unit, each in held.units.items()
        }

    def on_disk(self) -> dict[str, Blob]:
        return {
            piece: blob
            for name, entry in self.files.items()
            for piece, blob in (entry.pieces(name) | entry.index).items()
        }


def bundled_name(export: str, unit: str) -> str:
    return f"{export}.{unit}"


def unit_file(unit: str) -> str:
    return f"{unit}_tinygrad.pkl"


def metadata_file(component: str) -> str:
    return f"{component}_metadata.pkl"


def reference_file(unit: str) -> str:
    return f"reference/{unit}.npz"


def warp_unit(camera: tuple[int, int]) -> str:
    return f"warp_{camera[0]}x{camera[1]}"


def parse(text: bytes, where: str) -> Manifest:
    try:
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        data = json.loads(text)
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ReleaseError(
                f"{where} has format {version}, and this runtime reads up to {FORMAT_VERSION}: update it"
            )
        manifest = records.decode(Manifest, data)
        _check_references(manifest)
    except (ValueError, RecursionError) as error:
        raise ReleaseError(f"{where} is damaged ({error}): copy or build the release again") from None
    return manifest


def _check_references(manifest: Manifest) -> None:
    for name in (*manifest.files, *manifest.on_disk()):
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
            raise ValueError(f"the file {name!r} lies outside the release")
    for unit in (*manifest.interfaces, *map(warp_unit, manifest.cameras)):
        if unit not in manifest.units:
            raise ValueError(f"it declares {unit}, but lists no such unit")
    for unit, entry in manifest.units.items():
        if entry.file not in manifest.files:
            raise ValueError(f"it does not list {entry.file}, the file of {unit}")
    for name, export in manifest.exports.items():
        if lacking := {*export.files, *(entry.file for entry in export.units.values())} - manifest.files.keys():
            raise ValueError(f"it does not list {min(lacking)}, a file of the export {name}")
