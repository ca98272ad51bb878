"""What the report says, gathered from the releases and the receipts."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import Checks, Coverage, Frame, UnitEntry, bundled_name
from modelkiln_runtime.format.quantities import SliceError
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.format.times import Times
from modelkiln_runtime.format.toolchain import Toolchain
from pipeline.explain.status import Status, StepStatus, survey, worst
from pipeline.plan.units import frame_limit
from pipeline.project import Project
from pipeline.releases.reader import ReleaseReader
from pipeline.state.receipts import NEVER_BUILT
from pipeline.text import milliseconds, size
from stages.protocol.drive import DriveLong
from stages.protocol.export import DriveExportLong, ValidateExport
from stages.protocol.release import with_frames
from stages.protocol.validate import Launch, Measurements, Report, Validate, by_kernel


@dataclass(frozen=True)
class UnitRow:
    name: str
    size: int
    parts: int
    kernels: int | None
    step_ms: float | None
    limits: dict[str, float]  # the registry's limits on kernels and step_ms
    gflop: float | None
    errors: dict[str, SliceError]
    checks: Checks
    by_kernel: tuple[Launch, ...]

    @property
    def timed_kernels(self) -> list[Launch]:
        return [kernel for kernel in self.by_kernel if kernel.ms is not None]

    @property
    def worst_share(self) -> float | None:
        return max((error.share for error in self.errors.values()), default=None)

    @property
    def nearest(self) -> str | None:
        """The value that used the most of its tolerance, in a driver's words and units."""
        return max(self.errors.values(), key=lambda error: error.share).worst if self.errors else None

    def cells(self) -> tuple[str, str, str, str]:
        """Returns the size, kernels, call time and error, as both the page and the Markdown table show them."""
        kernels, step_ms = self.limits.get("kernels"), self.limits.get("step_ms")
        return (
            size(self.size) + (f" in {self.parts} parts" if self.parts else ""),
            ("not counted" if self.kernels is None else str(self.kernels)) + (f" of {kernels}" if kernels else ""),
            ("not timed" if self.step_ms is None else milliseconds(self.step_ms))
            + (f" of {step_ms:g} ms" if step_ms else ""),
            "-"
            if self.worst_share is None
            else f"{self.worst_share:.1%}"
            if self.worst_share >= 1e-3
            else "under 0.1%",
        )


@dataclass(frozen=True)
class FrameRow:
    name: str
    times: Times | None
    limit_ms: float | None

    def cells(self) -> tuple[str, ...]:
        limit = f"{self.limit_ms:g} ms" if self.limit_ms else "none"
        if not (times := self.times):
            return self.name, "", "not timed", "", limit
        used = f"{times.p95_ms / self.limit_ms:.0%} of " if self.limit_ms else ""
        return self.name, *map(milliseconds, (times.mean_ms, times.p95_ms, times.worst_ms)), used + limit


@dataclass(frozen=True)
class ModelRow:
    name: str
    state: Status
    problems: list[str]  # why it is not fresh
    family: str | None = None  # this and the later fields come from its release; `units` needs none
    synthetic: bool = False
    toolchain: Toolchain | None = None
    timed_on: str | None = None
    units: tuple[UnitRow, ...] = ()
    coverage: Mapping[str, Coverage] = field(default_factory=dict)  # by component
    frames: tuple[FrameRow, ...] = ()

    def coverage_lines(self) -> list[str]:
        return [
            f"The samples switch on {each.channels_on} of the {each.channels} channels of {name}, and are shown to "
            f"reach {each.layers_reached} of its {each.layers} layers."
            + (f" Nothing reaches {'; '.join(each.unreached)}." if each.unreached else "")
            for name, each in self.coverage.items()
        ]


FRAME_HEADINGS = ("Model", "Frame", "Mean", "95th percentile", "Worst", "Budget")
HEADINGS = ("Model", "State", "Unit", "Size", "Kernels", "Step time", "Tolerance used")


def gather(project: Project) -> tuple[list[ModelRow], dict[str, ReleaseReader]]:
    """Returns a row for each model, and the releases. An on-demand model is examined only if it has been built."""
    paths, everything = project.paths, project.variables.all
    wanted = [
        name
        for name in project.registry.models
        if everything
        or name not in project.plan.on_demand
        or os.path.exists(paths.build(name).folder)
        or os.path.exists(paths.release(name))
    ]
    statuses: dict[str, dict[str, StepStatus]] = {name: {} for name in project.registry.models}
    for task, status in survey(project, [project.plan.steps[f"release:{name}"] for name in wanted]).items():
        statuses[project.plan.steps[task].model][task] = status
    models, releases = [], {}
    for name, own in statuses.items():
        state = worst([Status.ON_DEMAND, *(each.state for each in own.values())])
        problems = list(dict.fromkeys(_problems(own)))
        try:
            if os.path.exists(paths.release(name)):
                releases[name] = ReleaseReader.read(Path(paths.release(name)))
        except KilnError as error:
            problems.append(str(error).replace(f"{project.registry.root}/", ""))
        if name in releases:
            models.append(_released(project, name, state, problems, releases[name]))
        elif validated := list(_validated(project, own)):
            models.append(_unreleased(project, name, state, problems, validated))
        else:
            models.append(ModelRow(name, state, problems))
    return models, releases


def _problems(statuses: Mapping[str, StepStatus]) -> Iterator[str]:
    for task, status in statuses.items():
        yield from (f"{task}: {cause}" if status.state is Status.FAILED else cause for cause in status.causes)


def _limits(project: Project, model: str, signature: Signature) -> dict[str, float]:
    declared = asdict(project.registry.models[model].entry.limits)
    return {} if signature.is_warp else {key: limit for key, limit in declared.items() if limit and key != "frame_ms"}


class _ValidatedUnit(NamedTuple):
    export: str  # empty for a model's own unit
    name: str
    entry: Report | UnitEntry
    measured: Measurements


def _validated(project: Project, statuses: Mapping[str, StepStatus]) -> Iterator[_ValidatedUnit]:
    """The units whose validation is up to date. That is all that a pull request's build leaves."""
    fresh = {task: project.plan.steps[task].params for task, each in statuses.items() if each.state is Status.FRESH}
    timed = {
        params.format if isinstance(params, DriveExportLong) else "": params.timing.timed
        for params in fresh.values()
        if isinstance(params, DriveLong | DriveExportLong) and params.timing
    }
    for task, params in fresh.items():
        entries: Mapping[str, Report | UnitEntry]
        match params:
            case Validate(report=report, measurements=measurements):
                export, unit = "", task.rpartition(":")[2]
                entries, measured = {unit: report.read()}, {unit: measurements.read()}
            case ValidateExport(format=export, verdict=verdict, measurements=by_unit):
                entries, measured = verdict.read().entry.units, by_unit.read()
            case _:
                continue
        for unit, each in with_frames(measured, timed.get(export)).items():
            yield _ValidatedUnit(export, bundled_name(export, unit) if export else unit, entries[unit], each)


def _unreleased(
    project: Project, name: str, state: Status, problems: list[str], validated: list[_ValidatedUnit]
) -> ModelRow:
    units, frames = [], []
    limit_ms = frame_limit(project.registry.models[name], project.target)
    for export, unit, entry, measured in validated:
        timing = entry.kernels, measured.step_ms, _limits(project, name, entry.signature), entry.gflop
        kernels = tuple(by_kernel(measured.launches))
        units.append(UnitRow(unit, measured.size, 0, *timing, measured.errors, entry.checks, kernels))
        frames += [FrameRow(Frame(export, key, (unit,)).name, each, limit_ms) for key, each in measured.frames.items()]
    problems = [problem for problem in problems if problem != NEVER_BUILT.name]
    problems.append("it is validated as shown, and has no release")
    return ModelRow(name, state, problems, units=tuple(units), frames=tuple(frames))


def _released(project: Project, name: str, state: Status, problems: list[str], release: ReleaseReader) -> ModelRow:
    manifest, units = release.manifest, []
    for unit, entry in manifest.every_unit().items():
        file = manifest.files[entry.file]
        measured = release.measured.get(unit)
        errors, kernels = (measured.errors, tuple(by_kernel(measured.launches))) if measured else ({}, ())
        timing = entry.kernels, release.step_ms(unit), _limits(project, name, entry.signature), entry.gflop
        units.append(UnitRow(unit, file.size, len(file.parts), *timing, errors, entry.checks, kernels))
    host = next((each.host for each in release.measured.values() if each.step_ms is not None), None)
    released = manifest.family, manifest.synthetic, manifest.toolchain, host, tuple(units), manifest.coverage
    limit_ms = frame_limit(project.registry.models[name], project.target)
    frames = tuple(FrameRow(frame.name, release.times(frame), limit_ms) for frame in manifest.frames())
    return ModelRow(name, state, problems, *released, frames)
