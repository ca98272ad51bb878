"""The record that a cross-build has passed on its device, which the loader and `publish` both ask for.

A pass is written into measurements.json with the hash of each file that it is about, so it vouches for no other build.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import ReleaseError
from ..files import write_durably
from . import manifest, records
from .times import Times


@dataclass(frozen=True)
class Pass:
    sha256: str
    selftest: str  # the device's own digest: its rounding is not the emulator's
    step_ms: float
    frames: dict[str, Times] = field(default_factory=dict)  # by camera, for the frames that end with this unit


def _measurements(folder: Path) -> dict[str, Any]:
    try:
        return records.read(dict[str, Any], folder / manifest.MEASUREMENTS)
    except (OSError, ValueError, RecursionError):
        return {"format_version": manifest.FORMAT_VERSION}


def read_passes(folder: Path, built: manifest.Manifest) -> dict[str, Pass]:
    """The pass of each unit of the release in `folder`. It is empty unless every unit has passed as it is now."""
    try:
        found = records.decode(dict[str, Pass], _measurements(folder).get(manifest.ON_DEVICE, {}))
    except ValueError:
        return {}
    hashes = {name: built.files[entry.file].sha256 for name, entry in built.every_unit().items()}
    return found if {name: each.sha256 for name, each in found.items()} == hashes else {}


def write_passes(folder: Path, passed: Mapping[str, Pass]) -> None:
    path = folder / manifest.MEASUREMENTS
    measured = _measurements(folder) | {manifest.ON_DEVICE: dict(passed)}
    try:
        write_durably(path, records.encode(measured))
    except OSError as error:
        raise ReleaseError(f"cannot record the result in {path} ({error.strerror}): make its folder writable") from None
