"""The steps of one export. Its JITs are compiled and validated by the same stages as the model's own units."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from modelkiln_runtime.format.manifest import bundled_name, reference_file
from pipeline.plan.step import Step, Uses
from stages.export.format import OWN, module_of

if TYPE_CHECKING:
    from pipeline.plan.model_steps import ModelSteps


class ExportSteps:
    def __init__(self, model: "ModelSteps", name: str) -> None:
        self._model, self.name, self.subject = model, name, f"export_{name}"
        self._export = model.model.exports[name]
        self.fit, self.folder = model.task("metadata", self.subject), model.files.export(name)
        self.delivery = model.files.record(self.subject, "delivery")
        self._bundle = {"bundle": model.files.bundle(name)}
        # Each unit in its files, and the unit of the model that it is compiled and validated like.
        self._like = {unit: unit for unit in self._export.units(model.components, list(model.warps))}
        if kind := self._export.compiles():
            self._like[OWN] = "step" if kind == "step" else model.components[0]

    def __iter__(self) -> Iterator[Step]:
        """All but `fitting`, which comes before any compile."""
        model = self._model
        compiled = {unit: model.compiled(self.subject if unit == OWN else unit) for unit in self._like}
        if OWN in self._like:
            yield self._compile(model.step_of("compile", self._like[OWN]))
        shared = {**self._records("subject"), **model.source_folders()}
        shared |= {f"{role}:{unit}": path for unit, paths in compiled.items() for role, path in paths.items()}
        yield self._step(model.task("bundle", self.name), "bundle", shared, self._bundle, {}, Uses.DEVICE, memory=2)
        yield self._validate(shared, {unit: model.step_of("validate", like) for unit, like in self._like.items()})
        yield Step(
            model.task("export", self.name),
            "export.deliver",
            self._bundle | self._records("verdict"),
            {"export": self.folder, "delivery": self.delivery},
            {"model": model.model.name, "format": self.name},
            cached=False,
        )

    def fitting(self) -> Step:
        model, target = self._model.model, self._model.target
        subject = {
            "cameras": [list(camera) for camera in model.cameras],
            "behavior_version": model.entry.behavior_version,
            "device": target.device,
            "warp_device": target.warp_device,
            "name": model.name if self._export.holds_name else None,
        }
        inputs = {"wiring": self._model.wiring, **self._model.source_folders()}
        uses = Uses.DESCRIPTION if self._export.holds_commit() else Uses.NOTHING
        return self._step(self.fit, "fit", inputs, self._records("subject", "signature"), {"subject": subject}, uses)

    def shipped(self) -> dict[str, str]:
        """What it adds to the release, by name there."""
        return {self.name: self.folder} | dict(self._references().values())

    def _references(self) -> dict[str, tuple[str, str]]:
        """By unit, the name and path of what the device of a cross-build checks it against."""
        model = self._model
        files = {
            unit: reference_file(bundled_name(self.name, unit))
            for unit, like in self._like.items()
            if model.reference(like)
        }
        return {unit: (file, f"{model.files.folder}/{file}") for unit, file in files.items()}

    def _compile(self, like: Step) -> Step:
        return replace(
            like,
            name=self._model.task("compile", self.subject),
            inputs=like.inputs | self._records("signature"),
            outputs=self._records(*like.outputs) | self._model.compiled(self.subject),
            params=like.params | {"container": "oob"},  # which needs no second copy, whatever the export's will be
        )

    def _validate(self, shared: dict[str, str], like: dict[str, Step]) -> Step:
        inputs = shared | self._bundle
        for unit, step in like.items():
            others = step.inputs.keys() - self._model.compiled(unit).keys()
            inputs |= {f"{unit}|{role}": path for role, path in step.inputs.items() if role in others}
        params = {"units": {unit: {"stage": step.stage, "params": step.params} for unit, step in like.items()}}
        name, outputs = self._model.task("validate", self.subject), self._records("verdict", "measurements")
        outputs |= {f"{unit}|reference": path for unit, (_, path) in self._references().items()}
        return self._step(name, "validate", inputs, outputs, self._model.judging | params, Uses.DEVICE, memory=3)

    def _step(
        self,
        name: str,
        stage: str,
        inputs: dict[str, str],
        outputs: dict[str, str],
        params: dict[str, Any],
        uses: Uses,
        memory: float = 0,
    ) -> Step:
        params = {"format": self.name, "options": asdict(self._export), **params}
        return Step(name, f"export.{stage}", inputs, outputs, params, uses, memory=memory, plugin=module_of(self.name))

    def _records(self, *kinds: str) -> dict[str, str]:
        return self._model.records(self.subject, *kinds)
