"""The parameters of the stages that lead from validated units to a release."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from modelkiln_runtime.comma.state import SLOW_CORES
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.manifest import (
    FORMAT_VERSION,
    TWIN,
    Blob,
    Checks,
    Coverage,
    ExportEntry,
    FileEntry,
    Manifest,
    UnitEntry,
)
from modelkiln_runtime.format.toolchain import NO_COMPILER, STAND_IN, Toolchain, fingerprint
from stages.protocol.capabilities import Capability
from stages.protocol.compile import Capture, Compiled
from stages.protocol.drive import Driven, Timed
from stages.protocol.export import ExportVerdict
from stages.protocol.params import File, Out, Params, Record, Unkeyed, Uses
from stages.protocol.twin import TwinVerdict
from stages.protocol.validate import Measurements, Report, with_times

U = TypeVar("U", bound=UnitEntry)


@dataclass(frozen=True)
class SelftestResult:
    artifact: str  # the sha256 of the file that ran
    digest: str


@dataclass(frozen=True)
class RunSelftest(Params):
    stage, uses, memory, typical_s = "selftest", Uses.DEVICE, 2, 3

    unit: Compiled
    result: Out[Record[SelftestResult]]


@dataclass(frozen=True)
class SplitRule:
    scheme: str
    limit: int  # this and `part` are in bytes
    part: int
    only: tuple[str, ...] = ("*",)  # only files that match one of these patterns are cut

    def cuts(self, name: str, size: int) -> bool:
        return size > self.limit and any(fnmatchcase(Path(name).name, pattern) for pattern in self.only)


@dataclass(frozen=True)
class SplitFiles(Params):
    stage, cached = "split", False

    shipped: dict[str, File]  # by name in the release; an export is a folder
    rule: SplitRule
    export_rules: dict[str, SplitRule]
    parts: Out[File]
    listing: Out[Record[dict[str, FileEntry]]]


@dataclass(frozen=True)
class ValidatedUnit:
    report: Record[Report]
    measurements: Record[Measurements]
    selftest: Record[SelftestResult]


@dataclass(frozen=True)
class ValidatedExport:
    options: dict[str, Any]
    delivery: Record[ExportVerdict]
    measurements: Record[dict[str, Measurements]]
    timed: Record[Timed] | None = None


@dataclass(frozen=True)
class AssembleRelease(Params):
    stage, uses, cached = "release", Uses.DESCRIPTION, False

    model: str
    target: str
    cameras: tuple[tuple[int, int], ...]
    behavior_version: str | None
    frame_skip: int | None  # the registry's own, so that a wiring which has lost it is refused
    wiring: Record[Wiring]
    sources: dict[str, File]  # by component
    units: dict[str, ValidatedUnit]
    exports: dict[str, ValidatedExport]
    driven: Record[Driven] | None
    shipped: dict[str, File]
    parts: File
    listing: Record[dict[str, FileEntry]]
    release: Out[File]
    captures: dict[str, Record[Capture]]  # from every compile, the exports' too
    coverage: dict[str, Record[Coverage]]  # by component
    twin: Record[TwinVerdict]
    timed: Record[Timed] | None = None
    passes: Unkeyed[str] = ""  # a folder of `pass_file`s; `verify` adds a new pass to the release itself

    def with_twin(self, entry: U) -> U:
        return entry if entry.signature.is_warp else replace(entry, checks=self._with_twin(entry.checks))

    def _with_twin(self, checks: Checks) -> Checks:
        twin = self.twin.read()
        if twin.not_made:
            return replace(checks, not_made=checks.not_made | {TWIN: twin.not_made})
        return replace(checks, passed=(*checks.passed, TWIN)) if twin.is_needed else checks

    def export_entry(self, name: str) -> ExportEntry:
        entry = self.exports[name].delivery.read().entry
        timed = self.exports[name].timed
        units = {unit: with_frame_check(self.with_twin(each), unit, timed) for unit, each in entry.units.items()}
        checks = entry.checks if units else self._with_twin(entry.checks)  # a file that is no pickle lists no units
        return replace(entry, units=units, checks=checks, options=self.exports[name].options)

    def manifest(self, tools: Toolchain, commit: str | None, sources: dict[str, dict[str, Blob]]) -> Manifest:
        """Returns the release's manifest, without its units, files and exports."""
        if STAND_IN in tools.compiler:
            raise KilnError(
                f"it was built with {tools.compiler}, which is enough for `validate` but which no car "
                f"loads. For a release, give the target `ssh` and leave out `cross`. A cross-build would need "
                + "; ".join(tools.device_needs)
            )
        if NO_COMPILER in tools.compiler:
            raise KilnError(
                "its kernels are only source, which is enough for `validate` but which no device loads. For a release, "
                "give the target `ssh` and leave out `cross`. A cross-build would need "
                + next(need for need in tools.device_needs if "Qualcomm" in need)
            )
        wiring, used = self.wiring.read(), [capture.read().capabilities for capture in self.captures.values()]
        return Manifest(
            format_version=FORMAT_VERSION,
            model=self.model,
            target=self.target,
            family=wiring.family,
            synthetic=any(interface.synthetic for interface in wiring.interfaces.values()),
            behavior_version=self.behavior_version,
            frame_skip=self.frame_skip if self.frame_skip and wiring.driving else wiring.frame_skip,
            model_size=wiring.model_size,
            # Only its metadata tells that an old driver-monitoring model has no use for warps.
            cameras=self.cameras if wiring.has_warp else (),
            toolchain=tools,
            tinygrad_commit=commit,
            sources=sources,
            interfaces=wiring.interfaces,
            units={},
            files={},
            capabilities=tuple(name.value for name in Capability if all(name in each for each in used)),
            coverage={name: each.read() for name, each in self.coverage.items()},
        )


def with_frame_check(entry: U, unit: str, timed: Record[Timed] | None) -> U:
    checks, is_checked = entry.checks, timed.read().checked.get(unit) if timed else None
    if is_checked is None:
        return entry
    if is_checked:
        return replace(entry, checks=replace(checks, passed=(*checks.passed, "frame_ms")))
    return replace(entry, checks=replace(checks, not_made=checks.not_made | {"frame_ms": SLOW_CORES}))


def with_frames(measured: dict[str, Measurements], timed: Record[Timed] | None) -> dict[str, Measurements]:
    """Adds the times that the long drive took, if there is one."""
    if not timed:
        return measured
    found = timed.read()
    return {
        unit: replace(
            each,
            step_ms=each.step_ms or found.step_ms.get(unit),
            host=each.host if each.step_ms else found.host,
            frames=found.frames.get(unit, each.frames),
            launches=with_times(each.launches, found.kernel_ms.get(unit)),
        )
        for unit, each in measured.items()
    }


def pass_file(folder: str, manifest: Manifest) -> Path:
    """Returns the file that keeps a cross-build's pass on its device.

    A pass holds only for these bytes and tinygrad.
    """
    files = {name: entry.sha256 for name, entry in manifest.files.items()}
    return Path(folder, f"{fingerprint(files | {'': manifest.toolchain.tinygrad})}.json")
