"""The steps of one model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from modelkiln_runtime.format.families import DRIVING, POLICIES, Wiring
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.manifest import FileEntry, metadata_file, reference_file, unit_file, warp_unit
from modelkiln_runtime.format.signature import Signature
from pipeline.plan.architecture import likely_architecture
from pipeline.plan.diagnosis import CompileDiagnosis, ParityDiagnosis
from pipeline.plan.export_steps import ExportSteps
from pipeline.plan.fetch_steps import fetch_step
from pipeline.plan.footage_steps import footage_steps
from pipeline.plan.optimizing import Optimizing
from pipeline.plan.paths import Paths
from pipeline.plan.replaced import remember_replaced
from pipeline.plan.step import Step
from pipeline.registry.load import Model
from pipeline.target.target import Target
from stages.protocol.capabilities import Capabilities, Capability, ProbeToolchain, RequireCapabilities
from stages.protocol.compile import Capture, Compiled, CompileFused, CompileNetwork, CompileWarp, Network, Warp
from stages.protocol.metadata import Normalized, ReadComponent, ReadEarly, WireFamily
from stages.protocol.params import File, Record
from stages.protocol.reference import FusedReference, NetworkReference, Vision
from stages.protocol.release import AssembleRelease, RunSelftest, SelftestResult, Split, ValidatedUnit
from stages.protocol.validate import (
    FusedValidation,
    Limits,
    Measurements,
    NetworkValidation,
    OwnTolerance,
    Report,
    Validate,
    ValidateTogether,
    Validation,
    WarpValidation,
)

FUSED = "step"  # the unit that holds a driving model's history and all of its networks


class ModelSteps:
    def __init__(
        self, model: Model, target: Target, paths: Paths, optimizing: Optimizing, timed_on: Callable[[], str]
    ) -> None:
        self.model, self.target, self.paths, self.optimizing = model, target, paths, optimizing
        self.files = files = paths.build(model.name)
        self.sources = {name: files.onnx(name) for name in model.sources}
        self.interfaces = {name: files.record(name, "interface", Interface) for name in model.sources}
        self.networks = {name: self._network(name) for name in model.sources}
        kind = "monitoring_warp" if "dmonitoring" in model.sources else "driving_warp"
        self.warps = {warp_unit(camera): Warp(kind, camera, model.model_size) for camera in model.cameras}
        self.units = [*self.networks, *self.warps, *([FUSED] if model.entry.fused else [])]
        self.wiring = files.record("family", "wiring", Wiring)
        self.capabilities = files.record("probe", "capabilities", Capabilities)
        self._captures: dict[str, Record[Capture]] = {}  # by subject, for each compile step that has been made
        self.exports = [ExportSteps(self, name) for name in model.exports]
        self.diagnoses: dict[str, ParityDiagnosis] = {}  # by component, once its steps are made
        self._needed_by = {need: f"the export {each.name}" for each in self.exports for need in each.needs}
        self._needed_by |= {Capability.KERNEL_COUNTS: "`limits.kernels`"} if model.entry.limits.kernels else {}
        self._is_possible = (self.task("metadata", "capabilities"),) if self._needed_by else ()
        self._preflight = (self.task("metadata", "family"), *(export.fit for export in self.exports))
        limits, tolerance = model.entry.limits, model.entry.tolerance
        self._limits = Limits(limits.kernels, limits.step_ms, timed_on() if limits.step_ms else None)
        self._tolerance = OwnTolerance(tolerance.atol, tolerance.rtol)

    def task(self, kind: str, *subject: str) -> str:
        return ":".join((kind, self.model.name, *subject))

    def __iter__(self) -> Iterator[Step]:
        """Each step comes after all that it needs."""
        yield from self._read_sources()
        yield from self._references()
        for unit in self.units:
            if unit in self.networks:
                prepare = self.optimizing.prepare(self.sources[unit], self._normalized(unit), self.networks[unit])
                yield Step(self.task("prepare", unit), prepare, self._preflight)
            yield from self._compile_and_validate(unit)
        for unit in self.units:
            selftest = RunSelftest(self.compiled(unit), self._validated(unit).selftest)
            yield Step(self.task("selftest", unit), selftest, (self.task("validate", unit),))
        if together := self._together():
            alone = tuple(self.task("selftest", unit) for unit in self.units)
            units = {unit: self.compiled(unit) for unit in self.units}
            yield Step(self.task("validate", "together"), ValidateTogether(units, together), alone)
        driven = self.files.record("footage", "footage", dict[str, str]) if self.model.footage else None
        if driven:
            yield from footage_steps(self, self._tolerance, driven)
        for export in self.exports:
            yield from export
        yield from self._ship(together, driven)
        yield self.optimizing.tune(self.task("tune"), self.networks, tuple(self.warps.values()), self.capabilities)

    def _compile_and_validate(self, unit: str) -> tuple[Step, Step]:
        validation, records = (
            self.validation(unit, self.compiled(unit), self._for_the_device(unit)),
            self._validated(unit),
        )
        compiling = self.compile(unit, unit, self.model.entry.container)
        validating = Step(self.task("validate", unit), Validate(validation, records.report, records.measurements))
        if isinstance(compiling.params, CompileNetwork) and isinstance(validation, NetworkValidation):
            compiling.diagnosis = CompileDiagnosis(self.sources[unit], compiling.params, validation)
            validating.diagnosis = self.diagnoses[unit] = ParityDiagnosis(
                self.sources[unit], compiling.params, validation
            )
        return compiling, validating

    def _read_sources(self) -> Iterator[Step]:
        """These refuse in seconds what could not be built, before anything is compiled."""
        model, shapes, ranges = self.model, self.model.entry.input_shapes, self.model.entry.input_ranges
        for name, folder in self.sources.items():
            yield fetch_step(self.task("fetch", name), model.sources[name], folder)
            slices = tuple(model.output_slices.get(name, {}).items())
            outputs = self.files.metadata(name), self.interfaces[name], self.networks[name].signature
            reading = ReadComponent(name, folder, slices, shapes, *outputs, self._normalized(name))
            yield Step(self.task("metadata", name), reading)
        family = WireFamily(self.interfaces, model.model_size, model.entry.frame_skip, shapes, ranges, self.wiring)
        yield Step(self.task("metadata", "family"), family)
        yield from (export.fitting() for export in self.exports)
        yield Step(self.task("probe"), ProbeToolchain(self.capabilities))
        for name in self._is_possible:
            yield Step(
                name,
                RequireCapabilities(self.capabilities, {str(need): by for need, by in self._needed_by.items()}),
                self._preflight,
            )

    def _references(self) -> Iterator[Step]:
        """A policy's takes the features in its vision model's."""
        ranges, checked = self.model.entry.input_ranges, (self.task("metadata", "family"),)
        for name in sorted(self.sources, key=lambda name: name != "vision"):
            has_vision = name in POLICIES and "vision" in self.sources
            vision = Vision(self.interfaces["vision"], self.files.expected("vision")) if has_vision else None
            source = self.sources[name], self.interfaces[name], self.networks[name].signature
            params = NetworkReference(ranges, self.files.expected(name), *source, name in DRIVING, vision)
            yield Step(self.task("reference", name), params, checked)
        if FUSED in self.units or any(FUSED in export.like.values() for export in self.exports):
            fused = FusedReference(ranges, self.files.expected(FUSED), self.sources, self.wiring)
            yield Step(self.task("reference", FUSED), fused, self._preflight)

    def _normalized(self, component: str) -> Normalized:
        return Normalized(self.files.normalized(component), self.files.record(component, "read_early", ReadEarly))

    def _network(self, component: str) -> Network:
        """What is compiled. Validation takes the source."""
        folder = self.files.prepared(component) if self.optimizing.is_on else self.sources[component]
        return Network(folder, self.files.graph_parts(component), self.files.record(component, "signature", Signature))

    def compiled(self, subject: str) -> Compiled:
        return Compiled(self.files.artifact(subject), self.files.record(subject, "capture", Capture))

    def compile(self, subject: str, like: str, container: str, signature: Record[Signature] | None = None) -> Step:
        """Compiles the unit `like` under the name `subject`. An export does so with a signature of its own."""
        name, kernels = self.task("compile", subject), self.files.record(subject, "kernels", tuple[str, ...])
        common = self.compiled(subject), container, self.optimizing.for_compile(kernels), self.capabilities
        self._captures[subject] = self.compiled(subject).capture
        if like in self.warps:
            return Step(name, CompileWarp(*common, self.warps[like], signature), self._is_possible)
        params: CompileFused | CompileNetwork
        if like == FUSED:
            params, networks = CompileFused(*common, self.wiring, self.networks, signature), [*self.networks.values()]
        else:
            networks = [replace(self.networks[like], signature=signature or self.networks[like].signature)]
            params = CompileNetwork(*common, networks[0])
        affinity = partial(likely_architecture, params.stage, networks, signature)
        return Step(name, params, (*self._preflight, *self._is_possible), affinity=affinity)

    def validation(self, like: str, unit: Compiled, for_the_device: File | None) -> Validation:
        """How the unit `like` is validated, whether or not the model releases it."""
        if warp := self.warps.get(like):
            return WarpValidation(unit, Limits(), for_the_device, warp.camera, warp.model_size)
        common = unit, self._limits, for_the_device
        expected = self.files.expected(like)
        if like == FUSED:
            return FusedValidation(*common, self.wiring, expected, self._tolerance)
        return NetworkValidation(*common, self.interfaces[like], expected, self._tolerance, like in DRIVING)

    def carries_expected(self, unit: str) -> bool:
        """Whether the release holds outputs for the device of a cross-build to check. For a warp it has NumPy."""
        return self.target.cross and unit not in self.warps

    def _for_the_device(self, unit: str) -> File | None:
        return self.files.file(reference_file(unit)) if self.carries_expected(unit) else None

    def _validated(self, unit: str) -> ValidatedUnit:
        record = self.files.record
        return ValidatedUnit(
            record(unit, "report", Report),
            record(unit, "measurements", Measurements),
            record(unit, "selftest", SelftestResult),
        )

    def _together(self) -> Record[dict[str, str]] | None:
        """The probe shows this for a small network. With a fork's own tinygrad, it is also shown for the real ones."""
        is_wanted = len(self.units) > 1 and (self.target.tinygrad or self.target.python)
        return self.files.record("together", "together", dict[str, str]) if is_wanted else None

    def _shipped(self) -> dict[str, File]:
        """By name in the release."""
        shipped = {unit_file(unit): self.files.artifact(unit) for unit in self.units}
        shipped |= {metadata_file(name): self.files.metadata(name) for name in self.sources}
        shipped |= {reference_file(unit): file for unit in self.units if (file := self._for_the_device(unit))}
        for export in self.exports:
            shipped |= export.shipped()
        return shipped

    def _ship(self, together: Record[dict[str, str]] | None, driven: Record[dict[str, str]] | None) -> Iterator[Step]:
        model, shipped = self.model, self._shipped()
        listing = self.files.record("split", "listing", dict[str, FileEntry])
        split = Split(shipped, model.split, model.export_splits, self.files.parts, listing)
        yield Step(self.task("split"), split, tuple(self.task("validate", unit) for unit in self.units))
        release = AssembleRelease(
            model=model.name,
            target=self.target.name,
            cameras=model.cameras,
            behavior_version=model.entry.behavior_version,
            wiring=self.wiring,
            sources=self.sources,
            units={unit: self._validated(unit) for unit in self.units},
            exports={export.name: export.validated for export in self.exports},
            together=together,
            driven=driven,
            shipped=shipped,
            parts=self.files.parts,
            listing=listing,
            release=File(self.paths.release(model.name)),
            captures=self._captures,
            passes=self.paths.passes,
        )
        remember = partial(remember_replaced, release.release.location, self.paths.replaced(model.name))
        yield Step(self.task("release"), release, ships=True, before_placing=remember)
