"""The steps of one model."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import msgspec

from modelkiln_runtime.format.families import DRIVING, POLICIES
from modelkiln_runtime.format.manifest import metadata_file, reference_file, unit_file, warp_unit
from pipeline.plan.export_steps import ExportSteps
from pipeline.plan.optimizing import Optimizing
from pipeline.plan.paths import Paths
from pipeline.plan.step import FETCH_STAGE, Step, Uses
from pipeline.registry import sources
from pipeline.registry.load import Model
from pipeline.target.target import Target
from stages.backend.tested import is_tested


def _given(entry: msgspec.Struct) -> dict[str, Any]:
    return {key: value for key, value in msgspec.structs.asdict(entry).items() if value is not None}


class ModelSteps:
    def __init__(self, model: Model, target: Target, paths: Paths, optimizing: Optimizing) -> None:
        self.model, self.target, self.paths, self.optimizing = model, target, paths, optimizing
        self.files = paths.build(model.name)
        self.components = list(model.sources)
        self.warps = {warp_unit(camera): camera for camera in model.cameras}
        self.units = [*self.components, *self.warps, *(["step"] if model.entry.fused else [])]
        self.wiring = self.files.record("family", "wiring")
        self.exports = [ExportSteps(self, name) for name in model.exports]
        self.preflight = (self.task("metadata", "family"), *(export.fit for export in self.exports))
        self.judging = {"tolerance": _given(model.entry.tolerance), "limits": _given(model.entry.limits)}
        untested = len(self.units) > 1 and (target.tinygrad or target.python or not is_tested())
        self._proof = self.records("together", "together") if untested else {}
        self._input_shapes = {name: list(shape) for name, shape in model.entry.input_shapes.items()}

    def task(self, kind: str, *subject: str) -> str:
        return ":".join((kind, self.model.name, *subject))

    def __iter__(self) -> Iterator[Step]:
        for component in self.components:
            yield self._fetch(component)
            yield self._metadata(component)
        yield self._family()
        yield from (export.fitting() for export in self.exports)
        for component in self.components:
            yield from self._network(component)
        for unit, camera in self.warps.items():
            yield from self._warp(unit, camera)
        if "step" in self.units:
            yield from self._step()
        yield from map(self._selftest, self.units)
        if self._proof:
            yield self._together()
        shipped = {f"file:{unit_file(unit)}": self.files.artifact(unit) for unit in self.units}
        shipped |= {f"file:{metadata_file(name)}": self.files.metadata(name) for name in self.components}
        shipped |= {
            f"file:{reference_file(unit)}": path for unit in self.units for path in self.reference(unit).values()
        }
        for export in self.exports:
            yield from export
            shipped |= {f"file:{name}": path for name, path in export.shipped().items()}
        yield self._split(shipped)
        yield self._release(shipped)
        yield self._tune()

    def step_of(self, kind: str, unit: str) -> Step:
        """How a unit is compiled or validated, whether or not the model releases it."""
        if unit in self.warps:
            steps = self._warp(unit, self.warps[unit])
        else:
            steps = self._step() if unit == "step" else self._network(unit)
        return next(step for step in steps if step.kind == kind)

    def _fetch(self, component: str) -> Step:
        name, outputs = self.task("fetch", component), {"onnx": self.files.onnx(component)}
        match self.model.sources[component]:
            case sources.Synthetic() as source:
                return Step(name, "synthetic.build", {}, outputs, asdict(source), Uses.LIBRARIES)
            case sources.Local(path, label, sha256):
                return Step(
                    name, FETCH_STAGE, {"file": str(path)}, outputs, {"label": label, "sha256": sha256}, cached=False
                )
            case sources.Remote() as source:  # the stage keeps its downloads in the cache itself
                return Step(name, FETCH_STAGE, {}, outputs, {**asdict(source), "urls": list(source.urls)}, cached=False)
            case sources.Missing(problem):
                return Step(name, FETCH_STAGE, {}, outputs, refusal=problem)

    def _metadata(self, component: str) -> Step:
        slices = [[name, list(bounds)] for name, bounds in self.model.output_slices.get(component, {}).items()]
        return Step(
            self.task("metadata", component),
            "metadata.component",
            {"onnx": self.files.onnx(component)},
            {"metadata": self.files.metadata(component), **self.records(component, "interface", "signature")},
            {"component": component, "output_slices": slices, "input_shapes": self._input_shapes},
            Uses.TINYGRAD,
        )

    def _family(self) -> Step:
        params = {
            "model_size": list(self.model.model_size),
            "frame_skip": self.model.entry.frame_skip,
            "input_shapes": self._input_shapes,
        }
        inputs = self.each(self.components, "interface")
        return Step(self.task("metadata", "family"), "metadata.family", inputs, {"wiring": self.wiring}, params)

    def _network(self, component: str) -> Iterator[Step]:
        onnx = {"onnx": self.files.onnx(component)}
        graph, after = self.graph_folder(component), self.preflight
        if self.optimizing.is_on:
            yield self.optimizing.prepare(self.task("prepare", component), onnx["onnx"], graph, after)
        yield self.compile(component, "network", {"onnx": graph, **self.records(component, "signature")}, after=after)
        inputs = onnx | self.records(component, "interface")
        if component in POLICIES and "vision" in self.components:
            inputs["vision_onnx"] = self.files.onnx("vision")
            inputs["vision_interface"] = self.files.record("vision", "interface")
        yield self.validate(component, "network", inputs, {**self.judging, "driving": component in DRIVING})

    def _warp(self, unit: str, camera: tuple[int, int]) -> Iterator[Step]:
        yield self.compile(unit, "warp", {}, self._warp_params(camera))
        sizes = {"camera": list(camera), "model_size": list(self.model.model_size)}
        yield self.validate(unit, "warp", {}, sizes)

    def _warp_params(self, camera: tuple[int, int]) -> dict[str, Any]:
        kind = "monitoring_warp" if "dmonitoring" in self.components else "driving_warp"
        return {"kind": kind, "camera": list(camera), "model_size": list(self.model.model_size)}

    def _tune(self) -> Step:
        inputs = self.graph_folders() | self.each(self.components, "signature")
        return self.optimizing.tune(self.task("tune"), inputs, list(map(self._warp_params, self.warps.values())))

    def _step(self) -> Iterator[Step]:
        inputs = {"wiring": self.wiring, **self.source_folders()}
        yield self.compile(
            "step",
            "fused",
            inputs | self.graph_folders() | self.each(self.components, "signature"),
            after=self.preflight,
        )
        yield self.validate("step", "fused", inputs, self.judging)

    def compile(
        self,
        unit: str,
        stage: str,
        inputs: dict[str, str],
        params: dict[str, Any] | None = None,
        after: tuple[str, ...] = (),
    ) -> Step:
        params = {"container": self.model.entry.container, **(params or {})}
        name, outputs = self.task("compile", unit), self.compiled(unit)
        step = Step(name, f"compile.{stage}", inputs, outputs, params, Uses.DEVICE, after, memory=3)
        return self.optimizing.compiling(step, self.files.record(unit, "kernels"))

    def validate(self, unit: str, stage: str, inputs: dict[str, str], params: dict[str, Any]) -> Step:
        name, outputs = (
            self.task("validate", unit),
            self.records(unit, "report", "measurements") | self.reference(unit),
        )
        return Step(name, f"validate.{stage}", self.compiled(unit) | inputs, outputs, params, Uses.DEVICE, memory=4)

    def reference(self, unit: str) -> dict[str, str]:
        """What the device of a cross-build checks a unit against. For a warp it has NumPy."""
        wanted = self.target.cross and unit not in self.warps
        return {"reference": f"{self.files.folder}/{reference_file(unit)}"} if wanted else {}

    def _selftest(self, unit: str) -> Step:
        name, outputs, after = (
            self.task("selftest", unit),
            self.records(unit, "selftest"),
            (self.task("validate", unit),),
        )
        return Step(name, "selftest", self.compiled(unit), outputs, {}, Uses.DEVICE, after, memory=2)

    def _together(self) -> Step:
        inputs = {f"{role}:{unit}": path for unit in self.units for role, path in self.compiled(unit).items()}
        name, alone = self.task("validate", "together"), tuple(self.task("selftest", unit) for unit in self.units)
        return Step(name, "validate.together", inputs, self._proof, {}, Uses.DEVICE, alone, memory=2)

    def _split(self, shipped: dict[str, str]) -> Step:
        validated = tuple(self.task("validate", unit) for unit in self.units)
        params = {"split": self.model.split, "exports": self.model.export_splits}
        return Step(self.task("split"), "split", shipped, self._pieces(), params, after=validated, cached=False)

    def _release(self, shipped: dict[str, str]) -> Step:
        inputs = {"wiring": self.wiring, **self.source_folders(), **shipped, **self._pieces(), **self._proof}
        for kind in ("report", "measurements", "selftest"):
            inputs |= self.each(self.units, kind)
        inputs |= self.each([export.subject for export in self.exports], "measurements")
        inputs |= {f"delivery:{export.name}": export.delivery for export in self.exports}
        params = {
            "model": self.model.name,
            "target": self.target.name,
            "cameras": [list(camera) for camera in self.model.cameras],
            "behavior_version": self.model.entry.behavior_version,
            "exports": {name: asdict(options) for name, options in self.model.exports.items()},
        }
        outputs = {"release": self.paths.release(self.model.name)}
        return Step(self.task("release"), "release", inputs, outputs, params, Uses.DESCRIPTION, cached=False)

    def _pieces(self) -> dict[str, str]:
        return {"parts": self.files.parts, **self.records("split", "listing")}

    def compiled(self, unit: str) -> dict[str, str]:
        return {"artifact": self.files.artifact(unit), **self.records(unit, "capture")}

    def records(self, subject: str, *kinds: str) -> dict[str, str]:
        return {kind: self.files.record(subject, kind) for kind in kinds}

    def each(self, subjects: list[str], kind: str) -> dict[str, str]:
        return {f"{kind}:{subject}": self.files.record(subject, kind) for subject in subjects}

    def graph_folder(self, component: str) -> str:
        """What is compiled. Validation takes the source."""
        return self.files.prepared(component) if self.optimizing.is_on else self.files.onnx(component)

    def graph_folders(self) -> dict[str, str]:
        return {f"onnx:{component}": self.graph_folder(component) for component in self.components}

    def source_folders(self) -> dict[str, str]:
        return {f"onnx:{component}": self.files.onnx(component) for component in self.components}
