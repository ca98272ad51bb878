"""The steps of one export. Its JITs are compiled and validated by the same stages as the model's own units."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import cast

from msgspec import structs

from modelkiln_runtime.format.manifest import DRIVE, bundled_name, reference_file, warp_unit
from modelkiln_runtime.format.signature import Signature
from pipeline.plan.step import Step
from pipeline.plan.units import EarlyChecks, ModelUnits
from pipeline.registry import formats, sources, targets
from stages.export.format import OWN, CustomExport, Own, PickleExport
from stages.protocol.capabilities import Capability
from stages.protocol.compile import Compile
from stages.protocol.drive import DriveOutputs
from stages.protocol.export import (
    Bundle,
    BundleExport,
    DeliverExport,
    DriveExportLong,
    ExportVerdict,
    FitExport,
    Subject,
    ValidateExport,
)
from stages.protocol.params import File
from stages.protocol.release import ValidatedExport
from stages.protocol.validate import Measurements, UnitLimits


class ExportSteps:
    def __init__(self, units: ModelUnits, name: str) -> None:
        self._units, self.name, self._own = units, name, f"export_{name}"
        chosen, components, record = units.model.exports[name], tuple(units.sources), units.files.record
        self._export = chosen.variant(components)
        self.is_driven = isinstance(self._export, PickleExport) and "network" not in components
        drives_itself = isinstance(self._export, CustomExport) and self._export.drives and "network" not in components
        self.has_course = self.is_driven or drives_itself
        self.needs = self._export.needs()
        self.fit = units.task("metadata", self._own)
        self._timing = units.frame_timing(self._own) if self.is_driven else None
        self.validated = ValidatedExport(
            asdict(chosen),
            record(self._own, "delivery", ExportVerdict),
            record(self._own, "measurements", dict[str, Measurements]),
            self._timing.timed if self._timing else None,
        )
        self._format = name, self.validated.options, components, formats.plugin_of(name)
        self._subject = record(self._own, "subject", Subject)
        own = self._export.own_units(components, units.model.cameras)
        # Each unit in its files, and the unit of the model that it is compiled and validated like.
        self.like = {unit: unit for unit in self._export.units(components, list(units.warps))}
        self.like |= {unit: self._counterpart(each) for unit, each in own.items()}
        self.compiled_as = {unit: self._own if unit == OWN else f"{self._own}_{unit}" for unit in own}
        self._signatures = {unit: record(self.compiled_as[unit], "signature", Signature) for unit in own}

    def _counterpart(self, own: Own) -> str:
        if own.like == "warp" and own.camera:
            return warp_unit(own.camera)
        return next(iter(self._units.sources)) if own.like == "network" else own.like

    def fitting(self) -> Step:
        units, model, target = self._units, self._units.model, self._units.target
        params = FitExport(
            *self._format,
            wiring=units.wiring,
            sources=units.sources,
            cameras=model.cameras,
            behavior_version=model.entry.behavior_version,
            device=target.device,
            warp_device=target.warp_device,
            name=model.name if self._export.holds_name else None,
            holds_commit=self._export.holds_commit(),
            is_named_big=targets.is_for_egpu(target.entry) and any(map(sources.is_named_big, model.sources.values())),
            listing_problems=tuple(self._export.listing_problems(model.name, structs.asdict(model.entry.catalog))),
            subject=self._subject,
            signatures=self._signatures,
        )
        return Step(self.fit, params)

    def steps(self, checks: EarlyChecks) -> Iterator[Step]:
        """All of its steps but `fitting`, which must come before any compile."""
        units, bundle, results = self._units, self._units.files.bundle(self.name), self.validated
        first: dict[str, str] = {}  # the step of a second camera waits, and then finds most of its kernels in the cache
        for unit, subject in self.compiled_as.items():
            # `oob` needs no second copy of the weights, whatever the export's container will be.
            step = units.compile(subject, self.like[unit], "oob", checks, self._signatures[unit])
            if Capability.SPTG in self.needs:
                step = replace(step, params=replace(cast(Compile, step.params), keeps_calls=True))
            leader = first.setdefault(self.like[unit], step.name)
            yield step if leader == step.name else replace(step, after=(*step.after, leader))
        compiled = {unit: units.compiled(self.compiled_as.get(unit, unit)) for unit in self.like}
        # A device is spared the sources unless the format reads them. The subject holds their hashes.
        sources = {} if isinstance(self._export, PickleExport) else units.sources
        common = *self._format, self._subject, sources
        yield Step(units.task("bundle", self.name), BundleExport(*common, compiled, bundle, units.capabilities))

        expected = {unit: units.files.file(name) for unit, name in self._expected().items()}
        validations = {
            unit: units.validation(like, compiled[unit], expected.get(unit)) for unit, like in self.like.items()
        }
        verdict = units.files.record(self._own, "verdict", ExportVerdict)
        checked = Bundle(self._subject, bundle, validations, units.course if self.has_course else None)
        architecture = units.files.record(self._own, "architecture", str)
        drive = DriveOutputs(expected[DRIVE], architecture) if self.is_driven else None
        validate = ValidateExport(*self._format, sources, checked, drive, verdict, results.measurements)
        yield Step(units.task("validate", self._own), validate)
        long = (units.task("validate", f"long_{self.name}"),) if self.is_driven else ()
        for name in long:
            only_read = {
                unit: replace(each, for_the_device=None, limits=UnitLimits()) for unit, each in validations.items()
            }
            frames = units.files.record(self._own, "frames", int)
            yield Step(
                name,
                DriveExportLong(
                    *self._format, replace(checked, validations=only_read), architecture, frames, self._timing
                ),
            )

        folder = units.files.export(self.name)
        deliver = DeliverExport(units.model.name, self.name, bundle, verdict, folder, results.delivery)
        yield Step(units.task("export", self.name), deliver, long)

    def shipped(self) -> dict[str, File]:
        """The files that it adds to the release, by their names there."""
        files = self._units.files
        return {self.name: files.export(self.name)} | {name: files.file(name) for name in self._expected().values()}

    def _expected(self) -> dict[str, str]:
        """The files against which a device checks the drive, and each unit of a cross-build."""
        carrying = [unit for unit, like in self.like.items() if self._units.carries_expected(like)]
        carrying += [DRIVE] * self.is_driven
        return {unit: reference_file(bundled_name(self.name, unit)) for unit in carrying}
