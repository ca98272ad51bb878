"""With `exports_only`, the steps of a model's exports also do what those of its own units would have done."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from pipeline.plan.compile_step import CompileStep
from pipeline.plan.diagnosis import CompileDiagnosis, DriveDiagnosis, ParityDiagnosis
from pipeline.plan.export_steps import ExportSteps
from pipeline.plan.paths import BuildPaths
from pipeline.plan.step import RunStage, Step
from pipeline.plan.units import EarlyChecks, ModelUnits
from stages.export.format import CustomExport
from stages.protocol.compile import Capture, Compiled, CompileNetwork
from stages.protocol.drive import Itinerary
from stages.protocol.export import DeliverExport, ValidateExport
from stages.protocol.failures import StageFailed, StageFailure
from stages.protocol.validate import Measurements, NetworkValidation, Report, UnitLimits, Validate


def exports_only_steps(
    units: ModelUnits, exports: Sequence[ExportSteps], checks: EarlyChecks, itinerary: Itinerary
) -> Iterator[Step]:
    # A network's reference refuses what onnxruntime cannot compute, and a diagnosis compares with it.
    references = tuple(units.task("reference", name) for name in units.sources)
    for step in _steps(units, exports, checks):
        if isinstance(step, CompileStep):
            step.diagnosis = _NetworksAlone(units, checks, validates=False)
        elif isinstance(step.params, ValidateExport | Validate):
            is_driven = isinstance(step.params, ValidateExport) and step.params.drive
            step.diagnosis = _NetworksAlone(units, checks, validates=True, itinerary=itinerary if is_driven else None)
            step.after = (*step.after, *references)
        yield step


def _steps(units: ModelUnits, exports: Sequence[ExportSteps], checks: EarlyChecks) -> Iterator[Step]:
    for unit in dict.fromkeys(unit for each in exports for unit in each.like if unit not in each.compiled_as):
        yield units.compile(unit, unit, units.model.entry.container, checks)
    for export in exports:
        # Our own checks do not reach into files that are no pickles, so they get the units that those are made from.
        is_custom = isinstance(units.model.exports[export.name].variant(tuple(units.sources)), CustomExport)
        alone = [_validated_alone(units, export, unit) for unit in export.like if is_custom]
        for step in export.steps(checks):
            if isinstance(step.params, DeliverExport) and alone:
                yield from (Step(name, params) for name, params in alone)
                step = replace(step, params=replace(step.params, reports=tuple(each.report for _, each in alone)))
            yield step


def _validated_alone(units: ModelUnits, export: ExportSteps, unit: str) -> tuple[str, Validate[Any]]:
    subject, record = f"{export.name}_{unit}", units.files.record
    validation = units.validation(export.like[unit], units.compiled(export.compiled_as.get(unit, unit)), None)
    # No drive times such an export's frames, so the budget holds for each of its calls.
    validation = replace(validation, limits=replace(validation.limits, is_a_frame=bool(validation.limits.frame_ms)))
    results = record(subject, "report", Report), record(subject, "measurements", Measurements)
    return units.task("validate", subject), Validate(validation, *results)


@dataclass(frozen=True)
class _NetworksAlone:
    """Finds the node behind an export's failure, by compiling each network alone and searching the first that fails."""

    units: ModelUnits
    checks: EarlyChecks
    validates: bool
    itinerary: Itinerary | None = None  # the drive that the step made, if any

    def applies_to(self, failure: StageFailure) -> bool:
        return failure.has_wrong_values if self.validates else failure.crash is not None

    def find(self, failure: StageFailure, folder: str, run: RunStage) -> str:
        searches = {}
        for name in sorted(self.units.sources, key=lambda name: name != "vision"):  # its errors reach the policies
            files = BuildPaths(f"{folder}/{name}")
            component = self.units.sources[name], *(planned := self._alone(name, files))
            searches[name] = ParityDiagnosis(*component)
            records = files.record(name, "report", Report), files.record(name, "measurements", Measurements)
            try:
                run(planned[0])
                if self.validates:
                    run(Validate(planned[1], *records))
            except StageFailed as error:
                for diagnosis in (searches[name], CompileDiagnosis(*component)):
                    if diagnosis.applies_to(error.failure):
                        return f"It is {name} that fails. {diagnosis.find(error.failure, folder, run)}"
                return f"Compiled alone, {name} fails too: {error}"
        if self.itinerary:
            return DriveDiagnosis(self.itinerary, searches).find(failure, folder, run)
        return "Each network passes when it is compiled alone, so the fault comes of what the export joins to it"

    def _alone(self, name: str, files: BuildPaths) -> tuple[CompileNetwork, NetworkValidation]:
        unit = Compiled(files.artifact(name), files.record(name, "capture", Capture))
        compiling = cast(CompileNetwork, self.units.compile(name, name, "plain", self.checks).params)
        tuning = self.units.optimizing.for_compile(files.record(name, "kernels", tuple[str, ...]))
        validation = cast(NetworkValidation, self.units.validation(name, unit, None))
        return replace(compiling, unit=unit, optimize=tuning), replace(validation, limits=UnitLimits())
