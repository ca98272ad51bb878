"""Reads a release's manifest and measurements. No pickle is loaded, so a release of any tinygrad can be read."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import manifest, records
from modelkiln_runtime.format.manifest import Frame, Manifest, bundled_name
from modelkiln_runtime.format.passes import Pass, read_passes
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.format.times import Times
from stages.protocol.validate import Launch, Measurements


@dataclass(frozen=True)
class ReleaseReader:
    folder: Path
    manifest: Manifest
    measured: dict[str, Measurements]  # by unit; empty where the release was copied without them
    passes: dict[str, Pass]  # by unit, for a cross-build that has passed on its device

    @classmethod
    def read(cls, folder: Path) -> Self:
        with Release(folder) as release:
            record, path = release.manifest, folder / manifest.MEASUREMENTS
        try:
            measured = records.decode(dict[str, Measurements], _by_unit(json.loads(path.read_bytes())))
            for unit in measured.values():
                for excerpt in unit.outputs.values():
                    excerpt.values(slice(0))
        except FileNotFoundError:
            measured = {}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise KilnError(f"{path} is damaged ({error}): copy or build the release again") from None
        return cls(folder, record, measured, read_passes(folder, record) if record.toolchain.cross else {})

    def step_ms(self, unit: str) -> float | None:
        return self.measured[unit].step_ms if unit in self.measured else None

    def times(self, frame: Frame) -> Times | None:
        found = self.passes.get(frame.units[-1]) or self.measured.get(frame.units[-1])
        return found.frames.get(frame.camera) if found else None

    def launches(self, frame: Frame) -> list[Launch]:
        """The list is empty unless all of the frame's units have recorded theirs."""
        by_unit = [self.measured[name].launches if name in self.measured else () for name in frame.units]
        return [launch for launches in by_unit for launch in launches] if all(by_unit) else []


def weights_of(release: Manifest) -> str:
    hashes = sorted(blob.sha256 for files in release.sources.values() for blob in files.values())
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def _by_unit(measurements: dict[str, Any]) -> dict[str, Any]:
    exports = measurements.get("exports", {}).items()
    bundled = {bundled_name(export, unit): each for export, units in exports for unit, each in units.items()}
    return {**measurements["units"], **bundled}
