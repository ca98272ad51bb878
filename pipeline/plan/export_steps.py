"""The steps of one export. Its JITs are compiled and validated by the same stages as the model's own units."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from modelkiln_runtime.format.manifest import bundled_name, reference_file
from modelkiln_runtime.format.signature import Signature
from pipeline.plan.step import Step
from stages.export.format import OWN
from stages.protocol.export import BundleExport, DeliverExport, FitExport, Subject, ValidateExport, Verdict
from stages.protocol.params import File
from stages.protocol.release import ValidatedExport
from stages.protocol.validate import Measurements

if TYPE_CHECKING:
    from pipeline.plan.model_steps import ModelSteps


class ExportSteps:
    def __init__(self, model: "ModelSteps", name: str) -> None:
        self._model, self.name, self._own = model, name, f"export_{name}"
        self._export, record = model.model.exports[name], model.files.record
        self.fit = model.task("metadata", self._own)
        self.validated = ValidatedExport(
            asdict(self._export),
            record(self._own, "delivery", Verdict),
            record(self._own, "measurements", dict[str, Measurements]),
        )
        self._subject = record(self._own, "subject", Subject)
        # Each unit in its files, and the unit of the model that it is compiled and validated like.
        self.like = {unit: unit for unit in self._export.units(list(model.sources), list(model.warps))}
        if kind := self._export.compiles():
            self.like[OWN] = next(iter(model.sources)) if kind == "network" else kind
        self._signature = record(self._own, "signature", Signature) if kind else None

    def fitting(self) -> Step:
        steps, model, target = self._model, self._model.model, self._model.target
        params = FitExport(
            self.name,
            self.validated.options,
            wiring=steps.wiring,
            sources=steps.sources,
            cameras=model.cameras,
            behavior_version=model.entry.behavior_version,
            device=target.device,
            warp_device=target.warp_device,
            name=model.name if self._export.holds_name else None,
            holds_commit=self._export.holds_commit(),
            subject=self._subject,
            signature=self._signature,
        )
        return Step(self.fit, params)

    def __iter__(self) -> Iterator[Step]:
        """All but `fitting`, which comes before any compile."""
        model, bundle, results = self._model, self._model.files.bundle(self.name), self.validated
        if OWN in self.like:  # `oob` needs no second copy of the weights, whatever the export's container will be
            yield model.compile(self._own, self.like[OWN], "oob", self._signature)
        units = {unit: model.compiled(self._own if unit == OWN else unit) for unit in self.like}
        common = self.name, results.options, self._subject, model.sources
        yield Step(model.task("bundle", self.name), BundleExport(*common, units, bundle))

        expected = {unit: model.files.file(name) for unit, name in self._expected().items()}
        validations = {
            unit: model.validation(like, units[unit], expected.get(unit)) for unit, like in self.like.items()
        }
        verdict = model.files.record(self._own, "verdict", Verdict)
        validate = ValidateExport(*common, bundle, validations, verdict, results.measurements)
        yield Step(model.task("validate", self._own), validate)

        folder = model.files.export(self.name)
        deliver = DeliverExport(model.model.name, self.name, bundle, verdict, folder, results.delivery)
        yield Step(model.task("export", self.name), deliver)

    def shipped(self) -> dict[str, File]:
        """What it adds to the release, by name there."""
        files = self._model.files
        return {self.name: files.export(self.name)} | {name: files.file(name) for name in self._expected().values()}

    def _expected(self) -> dict[str, str]:
        """By unit, the file that the device of a cross-build checks it against."""
        carrying = (unit for unit, like in self.like.items() if self._model.carries_expected(like))
        return {unit: reference_file(bundled_name(self.name, unit)) for unit in carrying}
