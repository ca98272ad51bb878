"""Finds what there is to replay in a release: its own units, or else those of an export."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import export_manifest
from modelkiln_runtime.format.families import Wiring, wire
from modelkiln_runtime.format.manifest import Manifest


@dataclass(frozen=True)
class Subject:
    path: Path  # the release's folder, or the export's manifest
    manifest: Manifest
    export: str | None  # this is None where the release has units of its own

    @classmethod
    def at(cls, path: Path) -> "Subject":
        with export_manifest.opened(path) as opened:
            manifest = opened.manifest
        if not manifest.cameras:
            advice = "give it `cameras` and build" if manifest.has_warp else "call `run` from Python"
            raise KilnError(f"{manifest.model} has no warp, so it cannot take pictures: {advice}")
        if manifest.units:
            return cls(path, manifest, None)
        for name, export in manifest.exports.items():
            if not all(unit.signature.is_warp for unit in export.units.values()):
                return cls(path, manifest, name)
        raise KilnError(
            f"{manifest.model} has only {', '.join(manifest.exports)}, with no network that tinygrad loads: "
            "give it a release that was built without `exports_only`"
        )

    @cached_property
    def wiring(self) -> Wiring:
        return wire(self.manifest.interfaces, self.manifest.model_size, self.manifest.frame_skip)

    @cached_property
    def cameras(self) -> tuple[tuple[int, int], ...]:
        """An export that warps inside its fused model may have that for only some of the release's cameras."""
        units = self.manifest.exports[self.export].units.values() if self.export else ()
        return tuple(unit.signature.camera for unit in units if unit.signature.camera) or self.manifest.cameras

    @property
    def picture_shape(self) -> tuple[int, ...]:
        """That of what the warp makes of one camera's frame."""
        width, height = self.manifest.model_size
        return (6, height // 2, width // 2) if self.wiring.driving else (height, width)
