"""The parameters of the stages that every export goes through, and what they leave for each other."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.manifest import ExportEntry
from modelkiln_runtime.format.signature import Signature
from stages.protocol.capabilities import Capabilities
from stages.protocol.compile import Compiled
from stages.protocol.drive import COMPILERS, Course, DriveOutputs, FrameTiming
from stages.protocol.params import File, Out, Params, Record, Uses
from stages.protocol.validate import Measurements, Report, Validation

Camera = tuple[int, int]


@functools.cache
def format_modules() -> dict[str, str]:
    """The module of each of our own formats, by the format's name."""
    files = sorted(Path(__file__).parents[1].glob("forks/*/export_*.py"), key=lambda file: file.stem)
    return {file.stem.removeprefix("export_"): f"stages.forks.{file.parent.name}.{file.stem}" for file in files}


@dataclass(frozen=True)
class Subject:
    """The model that is exported."""

    wiring: Wiring
    cameras: tuple[tuple[int, int], ...]
    behavior_version: str | None
    sources: dict[str, str]  # component -> the sha256 of its ONNX file
    device: str
    warp_device: str
    name: str | None = None  # only where the format `holds_name`
    tinygrad_commit: str | None = None  # only where it `holds_commit`
    # The metadata properties of each component's ONNX file.
    properties: dict[str, dict[str, str]] = field(default_factory=dict)
    is_big: bool = False  # whether its name or its size shows it to be openpilot's big model


@dataclass(frozen=True)
class ExportVerdict:
    """What an export's validation leaves for the release."""

    entry: ExportEntry
    files: dict[str, str]  # the sha256 of each file that was validated
    sources: dict[str, str]  # the sha256 of each ONNX file that the export was made from
    behavior_version: str | None  # that which its files were held to


@dataclass(frozen=True)
class Plugin:
    """A format from another package."""

    module: str
    name: str  # the name of its class
    files: dict[str, File]  # each file of that package that it imports, by its path below sys.path
    ours: tuple[str, ...]  # the modules of ours that those files import
    others: dict[str, File]  # the files that they import from other modules, such as the rest of a fork
    libraries: dict[str, str]  # the version of each installed library that they import


@dataclass(frozen=True)
class OfFormat(Params):
    format: str
    options: dict[str, Any]  # the fields of that format's class
    components: tuple[str, ...]
    foreign: Plugin | None

    @property
    def plugins(self) -> tuple[str, ...]:
        return self.foreign.ours if self.foreign else (format_modules()[self.format],)


@dataclass(frozen=True)
class FitExport(OfFormat):
    stage = "export.fit"

    wiring: Record[Wiring]
    sources: dict[str, File]  # by component
    cameras: tuple[tuple[int, int], ...]
    behavior_version: str | None
    device: str
    warp_device: str
    name: str | None
    holds_commit: bool
    is_named_big: bool
    listing_problems: tuple[str, ...]  # only the problems are passed, so a harmless edit of the listing repeats nothing
    subject: Out[Record[Subject]]
    signatures: Out[dict[str, Record[Signature]]]  # one for each unit that is compiled for this export alone

    @property
    def uses(self) -> Uses:
        return Uses.DESCRIPTION if self.holds_commit else Uses.NOTHING


@dataclass(frozen=True)
class BundleExport(OfFormat):
    stage, uses, memory, typical_s = "export.bundle", Uses.DEVICE, 2, 3

    subject: Record[Subject]
    sources: dict[str, File]
    units: dict[str, Compiled]
    bundle: Out[File]
    capabilities: Record[Capabilities]


@dataclass(frozen=True)
class Bundle:
    """An export's files, and what they are checked against."""

    subject: Record[Subject]
    folder: File
    validations: dict[str, Validation]  # by unit
    course: Course | None  # None for a format that checks itself, and for a plain network


@dataclass(frozen=True)
class ValidateExport(OfFormat):
    stage, uses, memory, typical_s = "export.validate", Uses.DEVICE, 3, 3

    sources: dict[str, File]
    bundle: Bundle
    drive: Out[DriveOutputs | None]
    verdict: Out[Record[ExportVerdict]]
    measurements: Out[Record[dict[str, Measurements]]]


@dataclass(frozen=True)
class DriveExportLong(OfFormat):
    """The first model of an architecture is driven, and the cache then answers for all the others."""

    stage, uses, memory, typical_s, example = "export.validate", Uses.DEVICE, 3, 10, "bundle"

    bundle: Bundle
    architecture: Record[str]
    frames: Out[Record[int]]
    timing: FrameTiming | None

    @property
    def plugins(self) -> tuple[str, ...]:
        return (*super().plugins, *COMPILERS, "stages.export.bundle")


@dataclass(frozen=True)
class DeliverExport(Params):
    stage, cached = "export.deliver", False

    model: str
    format: str
    bundle: File
    verdict: Record[ExportVerdict]
    folder: Out[File]
    delivery: Out[Record[ExportVerdict]]  # the verdict, with the files' final names
    reports: tuple[Record[Report], ...] = ()  # on units that its files were made from, and that no manifest lists
