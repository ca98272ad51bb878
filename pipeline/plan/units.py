"""A model's units: their files, and how each is compiled and validated. All steps of a model build on this."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from modelkiln_runtime.format.families import DRIVING, Wiring
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.manifest import DRIVE, Coverage, warp_unit
from modelkiln_runtime.format.signature import Signature
from pipeline.plan.compile_step import CompileStep
from pipeline.plan.optimizing import Optimizing
from pipeline.plan.paths import Paths
from pipeline.plan.step import Step
from pipeline.registry.load import RegistryModel
from pipeline.registry.schema import Tolerance
from pipeline.target.target import Target
from stages.protocol.capabilities import Capabilities
from stages.protocol.compile import Capture, Compiled, CompileFused, CompileNetwork, CompileWarp, NetworkFiles, WarpSpec
from stages.protocol.drive import Course, FrameTiming, Timed
from stages.protocol.params import File, Record
from stages.protocol.reference import Covered
from stages.protocol.rewriting import Rewrite
from stages.protocol.validate import (
    FusedValidation,
    Margins,
    NetworkValidation,
    OwnTolerance,
    UnitLimits,
    Validation,
    WarpValidation,
)
from stages.protocol.variant import UNTUNED

FUSED = "step"  # the unit that holds a driving model's history and all of its networks
_CAR_FRAME_MS = 50  # openpilot's cameras run at 20 Hz, and its own test allows a frame no more


def frame_limit(model: RegistryModel, target: Target) -> float | None:
    """What runs in a car has a limit by default."""
    runs_in_a_car = target.dev.fits_a_car and "network" not in model.sources
    return model.entry.limits.frame_ms or (_CAR_FRAME_MS if runs_in_a_car else None)


@dataclass(frozen=True)
class EarlyChecks:
    """The names of the quick steps that refuse what could not be built. Compiles wait for them."""

    of_model: tuple[str, ...]
    of_toolchain: tuple[str, ...]


class ModelUnits:
    def __init__(
        self, model: RegistryModel, target: Target, paths: Paths, optimizing: Optimizing, timed_on: Callable[[], str]
    ) -> None:
        self.model, self.target, self.paths, self.optimizing = model, target, paths, optimizing
        self.files = files = paths.build(model.name)
        self.variant = files.variant if optimizing.variants else UNTUNED  # then no step has to choose one
        self.sources = {name: files.onnx(name) for name in model.sources}
        self.interfaces = {name: files.record(name, "interface", Interface) for name in model.sources}
        self.networks = {name: self._network(name) for name in model.sources}
        kind = "monitoring_warp" if "dmonitoring" in model.sources else "driving_warp"
        self.warps = {warp_unit(camera): WarpSpec(kind, camera, model.model_size) for camera in model.cameras}
        own = [*self.networks, *self.warps, *([FUSED] if model.entry.fused else [])]
        self.names = [] if model.entry.exports_only else own  # the units that its release has for our runtime
        self.wiring = files.record("family", "wiring", Wiring)
        self.anonymous_wiring = files.record("family", "anonymous_wiring", Wiring)
        self.covered = {
            name: Covered(files.record(name, "coverage", Coverage), files.record(name, "is_covered", bool))
            for name in model.sources
        }
        self.capabilities = files.record("probe", "capabilities", Capabilities)
        limits, tolerance = model.entry.limits, model.entry.tolerance
        frame_ms = frame_limit(model, target)
        host = timed_on() if limits.step_ms or frame_ms else None
        self._limits = UnitLimits(limits.kernels, limits.step_ms, host, frame_ms, is_a_frame=not self.warps)
        whole = {key: value for key, value in tolerance.items() if isinstance(value, float)}
        slices = {key: Margins(each.atol, each.rtol) for key, each in tolerance.items() if isinstance(each, Tolerance)}
        driving, widened = (
            any(name in DRIVING for name in model.sources),
            Rewrite.WIDEN in optimizing.rewriting.rewrites,
        )
        self.tolerance = OwnTolerance(Margins(**whole), slices, driving, widened)
        self.course = Course(self.wiring, files.file("expected/route.npz"), files.expected(DRIVE), self.tolerance)

    def task(self, kind: str, *subject: str) -> str:
        return ":".join((kind, self.model.name, *subject))

    def _network(self, component: str) -> NetworkFiles:
        """The graph that is compiled. Validation compares with the source, which `prepare` has not touched."""
        folder = self.files.prepared(component) if self.optimizing.may_change_weights else self.sources[component]
        return NetworkFiles(
            folder, self.files.graph_parts(component), self.files.record(component, "signature", Signature)
        )

    def compiled(self, subject: str) -> Compiled:
        return Compiled(self.files.artifact(subject), self.files.record(subject, "capture", Capture))

    def compile(
        self, subject: str, like: str, container: str, checks: EarlyChecks, signature: Record[Signature] | None = None
    ) -> Step:
        """Compiles the unit `like` under the name `subject`. An export does so with a signature of its own."""
        name, kernels = self.task("compile", subject), self.files.record(subject, "kernels", tuple[str, ...])
        common = self.compiled(subject), container, self.optimizing.for_compile(kernels), self.capabilities
        variant = self.variant.kernels
        if like in self.warps:
            return Step(name, CompileWarp(*common, self.warps[like], signature, variant=variant), checks.of_toolchain)
        after = (*checks.of_model, *checks.of_toolchain)
        if like == FUSED:
            return CompileStep(
                name, CompileFused(*common, self.wiring, self.networks, signature, variant=variant), after
            )
        network = replace(self.networks[like], signature=signature or self.networks[like].signature)
        return CompileStep(name, CompileNetwork(*common, network, variant=variant), after)

    def validation(self, like: str, unit: Compiled, for_the_device: File | None) -> Validation:
        """How the unit `like` is validated, whether or not the model releases it."""
        if warp := self.warps.get(like):
            return WarpValidation(unit, UnitLimits(), for_the_device, warp.camera, warp.model_size)
        common = unit, self._limits, for_the_device
        expected = self.files.expected(like)
        if like == FUSED:
            return FusedValidation(*common, self.wiring, expected, self.tolerance, self.model.entry.exports_only)
        return NetworkValidation(*common, self.interfaces[like], expected, self.tolerance, like in DRIVING)

    def frame_timing(self, subject: str) -> FrameTiming | None:
        """What the long drive of its own units, or of an export, is to time."""
        limits, timed = self._limits, self.files.record(subject, "timed", Timed)
        host = limits.timed_on if limits.frame_ms else None
        return FrameTiming(self.model.cameras, limits.frame_ms, host, timed) if self.warps else None

    def carries_expected(self, unit: str) -> bool:
        """Whether the release holds outputs for the device of a cross-build to check. It checks a warp with NumPy."""
        return self.target.cross and unit not in self.warps
