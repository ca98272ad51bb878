"""The steps of one model."""

from collections.abc import Iterator

from modelkiln_runtime.format.families import DRIVING, POLICIES
from modelkiln_runtime.format.manifest import TWIN, FileEntry, metadata_file, reference_file, unit_file
from pipeline.plan.diagnosis import CompileDiagnosis, ParityDiagnosis
from pipeline.plan.drive_steps import DriveSteps
from pipeline.plan.export_steps import ExportSteps
from pipeline.plan.exports_only import exports_only_steps
from pipeline.plan.fetch_steps import fetch_step
from pipeline.plan.paths import Paths
from pipeline.plan.release_step import ReleaseStep
from pipeline.plan.step import Step
from pipeline.plan.tune_step import choose_variant, tune_step
from pipeline.plan.twin_steps import twin_steps
from pipeline.plan.units import FUSED, EarlyChecks, ModelUnits
from stages.protocol.capabilities import Capability, ProbeToolchain, RequireCapabilities
from stages.protocol.compile import CompileNetwork
from stages.protocol.metadata import ReadComponent, WireFamily
from stages.protocol.params import File
from stages.protocol.reference import FusedReference, NetworkReference, Vision
from stages.protocol.release import AssembleRelease, RunSelftest, SelftestResult, SplitFiles, ValidatedUnit
from stages.protocol.twin import TwinVerdict
from stages.protocol.validate import (
    Measurements,
    NetworkValidation,
    Report,
    Validate,
)


class ModelSteps:
    def __init__(self, units: ModelUnits, paths: Paths) -> None:
        self.units, self.paths = units, paths
        self.model, self.files, self.task = units.model, units.files, units.task
        self.exports = [ExportSteps(units, name) for name in self.model.exports]
        self._drive = DriveSteps(units)
        self._needed_by = {need: f"the export {each.name}" for each in self.exports for need in each.needs}
        self._needed_by |= {Capability.KERNEL_COUNTS: "`limits.kernels`"} if self.model.entry.limits.kernels else {}
        self._checks = EarlyChecks(
            of_model=(self.task("metadata", "family"), *(export.fit for export in self.exports)),
            of_toolchain=(self.task("metadata", "capabilities"),) if self._needed_by else (),
        )
        self._diagnoses: dict[str, ParityDiagnosis] = {}  # by component, once its steps are made
        self._twin = self.files.record(TWIN, "verdict", TwinVerdict)

    def __iter__(self) -> Iterator[Step]:
        """Each step comes after all that it needs."""
        yield from (built := list(self._build()))
        yield from twin_steps(self.units, built, self._twin)
        yield from self._ship()
        yield tune_step(self.units, built, self._checked)

    def _checked(self, units: ModelUnits) -> list[Step]:
        """The steps that build and check these units of the model, and ship nothing."""
        other = ModelSteps(units, self.paths)
        return [*(built := list(other._build())), *twin_steps(units, built, other._twin)]

    def _build(self) -> Iterator[Step]:
        yield from self._read_sources()
        if self.units.optimizing.variants:
            yield Step(self.task("metadata", "variant"), choose_variant(self.units, self.files))
        yield from self._references()
        for unit in self.units.names or self.units.networks:
            if unit in self.units.networks:
                prepare = self.units.optimizing.prepare(
                    self.units.sources[unit],
                    self.files.normalized(unit),
                    self.units.networks[unit],
                    self.files.outline(unit),
                    self.units.variant.graph,
                )
                yield Step(self.task("prepare", unit), prepare, self._checks.of_model)
            if unit in self.units.names:
                yield from self._compile_and_validate(unit)
        for unit in self.units.names:
            selftest = RunSelftest(self.units.compiled(unit), self._validated(unit).selftest)
            yield Step(self.task("selftest", unit), selftest, (self.task("validate", unit),))
        yield from self._drive.steps(self._diagnoses)
        yield from self._export_steps()

    def _export_steps(self) -> Iterator[Step]:
        if self.model.entry.exports_only:
            return exports_only_steps(self.units, self.exports, self._checks, self._drive.itinerary)
        return (step for export in self.exports for step in export.steps(self._checks))

    def _compile_and_validate(self, unit: str) -> tuple[Step, Step]:
        validation, records = (
            self.units.validation(unit, self.units.compiled(unit), self._for_the_device(unit)),
            self._validated(unit),
        )
        compiling = self.units.compile(unit, unit, self.model.entry.container, self._checks)
        validating = Step(self.task("validate", unit), Validate(validation, records.report, records.measurements))
        if isinstance(compiling.params, CompileNetwork) and isinstance(validation, NetworkValidation):
            compiling.diagnosis = CompileDiagnosis(self.units.sources[unit], compiling.params, validation)
            validating.diagnosis = self._diagnoses[unit] = ParityDiagnosis(
                self.units.sources[unit], compiling.params, validation
            )
        return compiling, validating

    def _read_sources(self) -> Iterator[Step]:
        """These refuse in seconds what could not be built, before anything is compiled."""
        model, shapes, ranges = self.model, self.model.entry.input_shapes, self.model.entry.input_ranges
        named = {key: model.insists_on(key, getattr(model.entry, key)) for key in ("input_shapes", "input_ranges")}
        default_shapes = tuple(name for name in shapes if name not in named["input_shapes"])
        for name, folder in self.units.sources.items():
            yield fetch_step(self.task("fetch", name), model.sources[name], folder)
            slices = tuple(model.output_slices.get(name, {}).items())
            outputs = self.files.metadata(name), self.units.interfaces[name], self.units.networks[name].signature
            defaults = default_shapes, "output_slices" not in model.own
            reading = ReadComponent(name, folder, slices, shapes, *outputs, self.files.normalized(name), *defaults)
            yield Step(self.task("metadata", name), reading)
        tolerated = tuple(model.insists_on("tolerance", self.units.tolerance.slices))
        family = WireFamily(
            self.units.interfaces,
            model.model_size,
            model.entry.frame_skip,
            named,
            ranges,
            tolerated,
            self.units.wiring,
            self.units.anonymous_wiring,
        )
        yield Step(self.task("metadata", "family"), family)
        yield from (export.fitting() for export in self.exports)
        yield Step(self.task("probe"), ProbeToolchain(self.units.capabilities))
        for name in self._checks.of_toolchain:
            yield Step(
                name,
                RequireCapabilities(self.units.capabilities, {str(need): by for need, by in self._needed_by.items()}),
                self._checks.of_model,
            )

    def _references(self) -> Iterator[Step]:
        """A policy's reference inputs use the features from the vision model's reference."""
        ranges, checked = self.model.entry.input_ranges, (self.task("metadata", "family"),)
        clip, names = self._drive.itinerary.footage, sorted(self.units.sources, key=lambda name: name != "vision")
        yield from self._drive.decoding()
        for name in names:
            has_vision = name in POLICIES and "vision" in self.units.sources
            vision = Vision(self.units.interfaces["vision"], self.files.expected("vision")) if has_vision else None
            source = self.units.sources[name], self.units.interfaces[name], self.units.networks[name].signature
            params = NetworkReference(
                ranges,
                self.files.expected(name),
                *source,
                name in DRIVING,
                vision,
                self.units.covered[name],
                footage=None if has_vision else clip,
            )
            yield Step(self.task("reference", name), params, checked)
        if FUSED in self.units.names or any(FUSED in export.like.values() for export in self.exports):
            given = self.units.sources, self.units.wiring, self.units.covered[names[0]].coverage if clip else None
            fused = FusedReference(ranges, self.files.expected(FUSED), *given, footage=clip)
            yield Step(self.task("reference", FUSED), fused, self._checks.of_model)
        if self._drive.driven or any(export.has_course for export in self.exports):
            yield from self._drive.references(self._checks.of_model)

    def _for_the_device(self, unit: str) -> File | None:
        return self.files.file(reference_file(unit)) if self.units.carries_expected(unit) else None

    def _validated(self, unit: str) -> ValidatedUnit:
        record = self.files.record
        return ValidatedUnit(
            record(unit, "report", Report),
            record(unit, "measurements", Measurements),
            record(unit, "selftest", SelftestResult),
        )

    def _shipped(self) -> dict[str, File]:
        """The files of the release, by their names there."""
        shipped = {unit_file(unit): self.files.artifact(unit) for unit in self.units.names}
        shipped |= {metadata_file(name): self.files.metadata(name) for name in self.units.sources if self.units.names}
        shipped |= {reference_file(unit): file for unit in self.units.names if (file := self._for_the_device(unit))}
        for export in self.exports:
            shipped |= export.shipped()
        return shipped | self._drive.shipped

    def _ship(self) -> Iterator[Step]:
        model, shipped = self.model, self._shipped()
        listing = self.files.record("split", "listing", dict[str, FileEntry])
        split = SplitFiles(shipped, model.split, model.export_splits, self.files.parts, listing)
        yield Step(self.task("split"), split, tuple(self.task("validate", unit) for unit in self.units.names))
        compiled = [
            *self.units.names,
            *(each.compiled_as.get(unit, unit) for each in self.exports for unit in each.like),
        ]
        release = AssembleRelease(
            model=model.name,
            target=self.units.target.name,
            cameras=model.cameras,
            behavior_version=model.entry.behavior_version,
            frame_skip=model.entry.frame_skip,
            wiring=self.units.wiring,
            sources=self.units.sources,
            units={unit: self._validated(unit) for unit in self.units.names},
            exports={export.name: export.validated for export in self.exports},
            driven=self._drive.driven,
            shipped=shipped,
            parts=self.files.parts,
            listing=listing,
            release=File(self.paths.release(model.name)),
            captures={subject: self.units.compiled(subject).capture for subject in compiled},
            coverage={name: each.coverage for name, each in self.units.covered.items()},
            twin=self._twin,
            timed=self._drive.timing.timed if self._drive.timing else None,
            passes=self.paths.passes,
        )
        yield ReleaseStep(self.task("release"), release, self._drive.long, replaced=self.paths.replaced(model.name))
