"""manifest.json: what a release holds, what it was built from and with, and what was checked."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import KilnError, ReleaseError
from ..files import file_sha256
from . import records
from .families import MAX_FRAME_SKIP, FamilyTraits, wire
from .interface import MAX_ELEMENTS, Interface, TensorSpec, check_slices
from .quantities import is_control
from .signature import Signature, fused_signature, network_signature, warp_signature
from .times import NO_CAMERA, camera_name
from .toolchain import Toolchain

NAME = "manifest.json"
MEASUREMENTS = "measurements.json"
ON_DEVICE = "on_device"  # its key for the passes of a cross-build
DRIVE = "drive"  # stands in place of a unit's name in that of the drive's file
FORMAT_VERSION = 1
MAX_BYTES = 4 << 20
PARITY_OF = "parity of "  # with a slice's name, the check in `not_made` for values that parity says little about
TWIN = "twin"  # the check with live weights, for the parts of a network that its samples leave off
SPARES_CONTROLS = "spares_controls"  # it is 1 in a `tolerance` whose `atol` and `rtol` loosened no control
_MAX_RANK = 32


@dataclass(frozen=True)
class Blob:
    size: int
    sha256: str

    @staticmethod
    def of(path: Path) -> "Blob":
        return Blob(path.stat().st_size, file_sha256(path))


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
    tolerance: dict[str, float] = field(default_factory=dict)  # the model's own, such as `rtol` and `lead.atol`
    basics: tuple[str, ...] = ()  # the checks of the builder's toolchain that `verify` repeats


@dataclass(frozen=True)
class Coverage:
    """How much of a network the samples of its validation switch on."""

    channels: int  # those of its activations and gates
    channels_on: int
    layers: int
    layers_reached: int  # those that were shown to move an output by more than its tolerance
    # Those that were shown not to, and branches that no sample takes. In a large network, not every layer is tried.
    unreached: tuple[str, ...] = ()
    frames: tuple[int, ...] = ()  # the frames of the footage that are among the samples

    @property
    def is_whole(self) -> bool:
        return (self.channels_on, self.layers_reached) == (self.channels, self.layers) and not self.unreached


@dataclass(frozen=True)
class UnitEntry:
    file: str
    container: str
    signature: Signature
    selftest: str
    checks: Checks
    kernels: int | None  # this and the next are None where they could not be counted
    gflop: float | None


@dataclass(frozen=True)
class BundledUnit(UnitEntry):
    key: str | None  # the repr of its key in the file's dict, or None where the file is the bare JIT
    holds_selftest: bool = False  # whether that dict has its digest, for the fork to compare with its own
    retargetable: bool = False  # whether its programs for the processor have yet to be compiled once it is loaded


@dataclass(frozen=True)
class ExportEntry:
    files: dict[str, str | None]  # each with its container, or None where it is no pickle
    units: dict[str, BundledUnit]
    checks: Checks  # those of the whole; each unit has its own
    options: dict[str, Any] = field(default_factory=dict)  # as the registry set them


@dataclass(frozen=True)
class Frame:
    """The calls that one frame takes, by our runtime or through an export."""

    export: str  # empty for the release's own units
    camera: str  # as `camera_name` gives it, or NO_CAMERA
    units: tuple[str, ...]  # in order, and as `every_unit` names them

    @property
    def name(self) -> str:
        return self.units[0] if self.camera == NO_CAMERA else f"{self.export or 'runtime'} at {self.camera}"


@dataclass(frozen=True)
class Manifest(FamilyTraits):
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
    wiring_sha256: str = ""
    capabilities: tuple[str, ...] | None = None  # those that all of its compiles had; None in an older manifest
    coverage: dict[str, Coverage] = field(default_factory=dict)  # by component; empty in an older manifest

    def every_unit(self) -> dict[str, UnitEntry]:
        """Its own units, and the JITs in its exports."""
        exports = self.exports.items()
        return self.units | {
            bundled_name(name, unit): each for name, held in exports for unit, each in held.units.items()
        }

    def frames(self) -> Iterator[Frame]:
        """Without a camera there is no warp, and each call of a unit counts as a frame."""
        groups: dict[str, Mapping[str, UnitEntry]] = {name: each.units for name, each in self.exports.items()}
        for export, entries in {"": self.units, **groups}.items():
            signatures = {name: entry.signature for name, entry in entries.items()}
            calls = [(camera_name(each), units_called(signatures, self.interfaces, each)) for each in self.cameras]
            for camera, units in calls or [(NO_CAMERA, [name]) for name in entries if not signatures[name].is_warp]:
                if units and not signatures[units[-1]].is_warp:
                    yield Frame(export, camera, tuple(bundled_name(export, name) if export else name for name in units))

    def on_disk(self) -> dict[str, Blob]:
        return {
            piece: blob
            for name, entry in self.files.items()
            for piece, blob in (entry.pieces(name) | entry.index).items()
        }


def unchecked_controls(manifest: Manifest) -> list[str]:
    """Names the values that steer or brake and could not be checked. Only a driving model has any."""
    entries: list[UnitEntry | ExportEntry] = [*manifest.every_unit().values(), *manifest.exports.values()]
    checks = [check for entry in entries for check in entry.checks.not_made]
    names = [check.removeprefix(PARITY_OF) for check in checks if check.startswith(PARITY_OF)]
    # An earlier release let one tolerance for the whole model loosen the controls too.
    tolerances = (entry.checks.tolerance for entry in entries)
    if any(each.keys() & {"atol", "rtol"} and SPARES_CONTROLS not in each for each in tolerances):
        names += [name for each in manifest.interfaces.values() for name in each.spans() or [each.main_output]]
    controls = sorted({name.rpartition("/")[2] for name in names if is_control(name)})
    # A road may switch on any part of the network, and any part may feed a control.
    return controls + ["the parts that its samples leave off"] * (TWIN in checks) if manifest.driving else []


def need_own_units(manifest: Manifest) -> None:
    if not manifest.units:
        raise ReleaseError(
            f"{manifest.model} holds only exports ({', '.join(manifest.exports)}), which are for a fork to load, "
            "and no unit for our runtime: build it without `exports_only`"
        )


def units_called(signatures: Mapping[str, Signature], components: Iterable[str], camera: tuple[int, int]) -> list[str]:
    """The units that a frame from this camera goes through, in order."""
    fused = [name for name, each in signatures.items() if each.kind == "step" and each.camera in (None, camera)]
    networks = [name for name, each in signatures.items() if "network" in each.kind]
    networks.sort(key=lambda name: [*components, name].index(name))
    return [*(name for name in signatures if name == warp_unit(camera)), *(fused or networks)]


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


def _wiring_sha256(data: Mapping[str, Any]) -> str:
    """Hashes the fields that say how a model is driven and read. Damage there would pass every other check."""
    keys = ("behavior_version", "frame_skip", "model_size", "interfaces")
    return hashlib.sha256(json.dumps([data[key] for key in keys]).encode()).hexdigest()


def sealed(manifest: Manifest) -> Manifest:
    return replace(manifest, wiring_sha256=_wiring_sha256(asdict(manifest)))


def parse(text: bytes, where: str, has_units: bool = True) -> Manifest:
    """The manifest of one export has no units of its own."""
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
        _check_tensors(manifest)
        if has_units and (manifest.units or not manifest.exports):
            _check_signatures(manifest)
        if manifest.wiring_sha256 != _wiring_sha256(data):
            raise ValueError("its interfaces, frame_skip, model_size or behavior_version were changed after the build")
    except (ValueError, RecursionError) as error:
        raise ReleaseError(f"{where} is damaged ({error}): copy or build the release again") from None
    return manifest


def _check_references(manifest: Manifest) -> None:
    for name in (*manifest.files, *manifest.on_disk()):
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
            raise ValueError(f"the file {name!r} lies outside the release")
    if any(not name or "=" in name or "\0" in name + value for name, value in manifest.toolchain.env.items()):
        raise ValueError("its toolchain's `env` is no environment")
    for unit, entry in manifest.units.items():
        if entry.file not in manifest.files:
            raise ValueError(f"it does not list {entry.file}, the file of {unit}")
    for name, export in manifest.exports.items():
        if lacking := {*export.files, *(entry.file for entry in export.units.values())} - manifest.files.keys():
            raise ValueError(f"it does not list {min(lacking)}, a file of the export {name}")


def _check_tensors(manifest: Manifest) -> None:
    """Memory is taken on their word."""
    if not 1 <= manifest.frame_skip <= MAX_FRAME_SKIP:
        raise ValueError(f"its frame_skip is not from 1 to {MAX_FRAME_SKIP}")
    tables: list[Mapping[str, TensorSpec]] = []
    for interface in manifest.interfaces.values():
        if not interface.inputs or not interface.outputs:
            raise ValueError("a component has no inputs or no outputs")
        tables += [interface.inputs, interface.outputs]
    for entry in manifest.every_unit().values():
        tables += [entry.signature.arguments, entry.signature.outputs]
    for name, spec in (item for table in tables for item in table.items()):
        if len(spec.shape) > _MAX_RANK or min(spec.shape, default=0) < 0 or spec.size > MAX_ELEMENTS:
            raise ValueError(f"{name} cannot have the shape {spec.shape!s:.60}")


def _check_signatures(manifest: Manifest) -> None:
    """Each follows from the interfaces."""
    for unit in (*manifest.interfaces, *map(warp_unit, manifest.cameras)):
        if unit not in manifest.units:
            raise ValueError(f"it declares {unit}, but lists no such unit")
    try:
        for interface in manifest.interfaces.values():
            check_slices(interface)
        wiring = wire(manifest.interfaces, manifest.model_size, manifest.frame_skip)
        kind = "driving_warp" if wiring.driving else "monitoring_warp"
        expected = {warp_unit(size): warp_signature(kind, size, manifest.model_size) for size in manifest.cameras}
    except KilnError as error:
        raise ValueError(str(error).rsplit(": ", 1)[0]) from None  # its advice is for whoever builds
    if wiring.family != manifest.family:
        raise ValueError(f"its components make a {wiring.family} model, not a {manifest.family!s:.40} one")
    for name, interface in manifest.interfaces.items():
        bounds = {key: each.bound for key, each in manifest.units[name].signature.arguments.items() if each.bound}
        expected[name] = network_signature(name, interface, bounds)
    if "step" in manifest.units and wiring.driving:
        expected["step"] = fused_signature(wiring)
    for name, entry in manifest.units.items():
        if entry.signature != expected.get(name):
            raise ValueError(f"the signature of {name} does not fit the model")
