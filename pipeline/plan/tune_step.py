"""The step that tunes a model, and the steps with which it tries one variant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from msgspec import structs

from pipeline.plan.paths import BuildPaths
from pipeline.plan.step import Step
from pipeline.plan.units import ModelUnits, frame_limit
from pipeline.registry.schema import Limits
from stages.protocol.compile import Compile, Compiled
from stages.protocol.export import DeliverExport, ValidateExport
from stages.protocol.params import relocated
from stages.protocol.tune import ChooseVariant, Chosen, SearchKernels, ShippedExport, TimeVariant, Tune, VariantTime
from stages.protocol.variant import Variant

_BEFORE_A_VARIANT = ("fetch", "metadata", "probe", "reference")
_NO_LIMIT_MS = 1e9  # with None, a target that runs in a car would have its default
Checked = Callable[[ModelUnits], list[Step]]  # gives the steps that build and check these units, and ship nothing


def choose_variant(units: ModelUnits, files: BuildPaths) -> ChooseVariant:
    signatures = {name: network.signature for name, network in units.networks.items()}
    chosen = files.record("variant", "chosen", Chosen)
    return ChooseVariant(units.sources, signatures, units.optimizing.variants_text, files.variant, chosen)


@dataclass(frozen=True)
class Trial:
    """The model's own steps that a variant can change, with their outputs in a folder of the trial's.

    They have the keys that they will have in a build, which therefore restores what was compiled here.
    """

    folder: BuildPaths
    building: list[Step]  # they make what `timing` takes
    timing: Step
    checking: list[Step]


@dataclass
class TuneStep(Step):
    on_request = True

    params: Tune
    units: ModelUnits = field(kw_only=True)
    checked: Checked = field(kw_only=True)

    def trial(self, variant: Variant, folder: BuildPaths) -> Trial:
        own = self.units
        # A variant that is faster is worth keeping even while the model is still over its limits of time.
        limits = Limits(own.model.entry.limits.kernels, frame_ms=frame_limit(own.model, own.target) and _NO_LIMIT_MS)
        entry = structs.replace(own.model.entry, limits=limits)
        optimizing = replace(own.optimizing, variants={"": variant})
        units = ModelUnits(replace(own.model, entry=entry), own.target, own.paths, optimizing, str)
        moved = {units.variant.graph.location, units.variant.kernels.location}
        steps = []
        for step in self.checked(units):
            if not moved.isdisjoint(step.inputs.values()) and not isinstance(step.params, DeliverExport):
                moved.update(step.outputs.values())
                places = {
                    name: folder.folder + path.removeprefix(units.files.folder) if path in moved else path
                    for name, path in (step.inputs | step.outputs).items()
                }
                steps.append(replace(step, params=relocated(step.params, places)))
        timing, needed = self._timing(steps, folder), set[str]()
        for step in reversed([*steps, timing]):
            if step is timing or not needed.isdisjoint(step.outputs.values()):
                needed.update(step.inputs.values())
        building = [step for step in steps if not needed.isdisjoint(step.outputs.values())]
        return Trial(folder, building, timing, [step for step in steps if step not in building])

    def _timing(self, steps: Sequence[Step], folder: BuildPaths) -> Step:
        """Where a model has exports, they are what a car runs."""
        exports = tuple(_shipped(step.params) for step in steps if isinstance(step.params, ValidateExport))
        units = (
            {} if exports else {name: _compiled(steps, self.units.task("compile", name)) for name in self.units.names}
        )
        time = folder.record("variant", "time", VariantTime)
        return Step(
            self.name,
            TimeVariant(exports, units, self.units.wiring, self.units.model.cameras, self.params.capabilities, time),
        )

    def search(self, trial: Trial, subject: str, seconds: float) -> Step:
        no_outputs: dict[str, Any] = {"unit": None, "optimize": None}
        compiles = (replace(step.params, **no_outputs) for step in trial.building if isinstance(step.params, Compile))
        where = self.params.file, self.params.target, subject
        return Step(self.name, SearchKernels(tuple(compiles), self.units.optimizing.is_on, *where, seconds))


def _compiled(steps: Sequence[Step], name: str) -> Compiled:
    return next(cast(Compile, step.params).unit for step in steps if step.name == name)


def _shipped(validate: ValidateExport) -> ShippedExport:
    validations = {name: replace(each, for_the_device=None) for name, each in validate.bundle.validations.items()}
    bundle = replace(validate.bundle, validations=validations, course=None)
    return ShippedExport(validate.format, validate.options, validate.components, validate.foreign, bundle)


def tune_step(units: ModelUnits, earlier: Sequence[Step], checked: Checked) -> TuneStep:
    optimizing, target = units.optimizing, units.target
    refusal = "tuning times kernels on the device itself: run it there, without `cross`" if target.cross else None
    where = str(optimizing.file), target.name, 60 * optimizing.minutes
    params = Tune({} if refusal else units.networks, tuple(units.warps.values()), *where, units.capabilities)
    after = () if refusal else tuple(step.name for step in earlier if step.kind in _BEFORE_A_VARIANT)
    return TuneStep(units.task("tune"), params, after, refusal, units=units, checked=checked)
