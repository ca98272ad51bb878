"""Whether validation ever refuses an honest build, and how near it comes."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import trained
from benchmarks.bench import Bench, Entry, NothingToMeasure
from benchmarks.building import building
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import DRIVE
from pipeline.execute.build import Build
from pipeline.matrix.processes import ModuleFailed
from pipeline.plan.paths import BuildPaths, Paths
from pipeline.plan.step import Step
from pipeline.project import Project
from stages.protocol.drive import Driven, DriveReference
from stages.protocol.machine import cores
from stages.protocol.reference import MakeReference
from stages.protocol.synthetic import FAMILIES
from stages.protocol.validate import Measurements
from stages.reference import expected

_SEEDS = 20
_QUICK_FAMILIES = ("supercombo", "network")
_TRAINED = ("old_monitoring", "monitoring", *trained.BACKBONES)
_MINILM = {
    "url": "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx",
    "sha256": "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e",
}
Seeded = dict[str, Callable[[int], Entry]]  # by name, what gives the model's entry for a seed


def synthetic(bench: Bench) -> None:
    """Each seed gives other weights, other samples and another drive."""
    families = _QUICK_FAMILIES if bench.quick else FAMILIES
    sweep(bench, {family: _made_up(family, "small", fused=not bench.quick) for family in families})


def full_size(bench: Bench) -> None:
    sweep(bench, {"split": _made_up("split", "small" if bench.quick else "full", fused=False)})


def real(bench: Bench) -> None:
    names = [name for name in _TRAINED if any(bench.wants(f"{name} {target}") for target in _targets(bench))]
    sweep(bench, {name: _of_file(*trained.model(bench, name)) for name in names})


def minilm(bench: Bench) -> None:
    project = bench.project("download", models={"minilm": {"onnx": {"network": _MINILM}}})
    try:
        bench.kiln(project, "fetch")
    except ModuleFailed as failure:
        raise NothingToMeasure(f"MiniLM cannot be fetched: {failure.output.strip().splitlines()[-1]}") from None
    source = Paths(project, bench.target).build("minilm").onnx("network").path / "model.onnx"
    shapes = {name: [1, 32] for name in ("input_ids", "attention_mask", "token_type_ids")}
    sweep(bench, {"minilm": _of_file("network", source, input_shapes=shapes)})


def _made_up(family: str, size: str, fused: bool) -> Callable[[int], Entry]:
    fused &= family not in ("dmonitoring", "network")
    return lambda seed: {"onnx": {"synthetic": family, "size": size, "seed": seed}, "fused": fused}


def _of_file(component: str, source: Path, **more: Any) -> Callable[[int], Entry]:
    return lambda seed: {"onnx": {component: str(source)}, **more}


def _targets(bench: Bench) -> dict[str, Entry]:
    if bench.target == "cpu":
        return {"optimized": {"extends": "cpu", "optimize": True}, "stock": {"extends": "cpu", "optimize": False}}
    away = bench.target == "qcom" and not os.path.exists("/dev/kgsl-3d0")
    return {f"{bench.target}-cross" if away else f"{bench.target}-native": {"extends": bench.target, "cross": away}}


def _seeds(bench: Bench) -> range:
    return range(bench.seeds or (1 if bench.quick else _SEEDS))


@dataclass
class _Tally:
    """What became of one model on one target. Each share is the most of a tolerance that a unit or a drive used."""

    samples: list[float] = field(default_factory=list)
    frames: list[float] = field(default_factory=list)
    alarms: list[str] = field(default_factory=list)

    def add(self, other: "_Tally") -> None:
        self.samples += other.samples
        self.frames += other.frames
        self.alarms += other.alarms

    @property
    def cells(self) -> list[object]:
        used = (f"{max(shares):.0%}" if shares else "none ran" for shares in (self.samples, self.frames))
        return [len(self.samples), len(self.alarms), *used]


def sweep(bench: Bench, models: Seeded) -> None:
    """A seed repeats only the steps that it changes, and the targets share its references.

    A camera gives each model its drive too.
    """
    tallies, cameras = defaultdict[tuple[str, str], _Tally](_Tally), [] if bench.quick else [trained.CAMERA]
    for seed, target in itertools.product(_seeds(bench), _targets(bench)):
        if entries := {name: entry(seed) for name, entry in models.items() if bench.wants(f"{name} {target}")}:
            folder = bench.project("sweep", cameras=cameras, targets=_targets(bench), models=entries)
            with building(bench, folder, target) as (project, build), ThreadPoolExecutor(cores()) as threads:
                found = threads.map(partial(_validate, project, build, seed), entries)
                for name, tally in zip(entries, found, strict=True):
                    bench.say(" | ".join(map(str, [name, target, f"seed {seed}", *tally.cells, *tally.alarms])))
                    tallies[name, target].add(tally)
    bench.table(
        ["Model", "Target", "Seeds", "Units passed", "Failed", "Most of a tolerance used", "In the drive"],
        [[*key, len(_seeds(bench)), *tally.cells] for key, tally in tallies.items()],
    )
    if alarms := [alarm for tally in tallies.values() for alarm in tally.alarms]:
        raise KilnError("\n".join(["honest builds failed:", *alarms]))


def _validate(project: Project, build: Build, seed: int, model: str) -> _Tally:
    plan, files = project.plan, project.paths.build(model)
    for step in (_reseeded(each, seed) for each in plan.with_needs(plan.select([f"validate:{model}"]).steps)):
        if not build.take_if_fresh(step) and (cause := build.update(step).cause):
            return _Tally(alarms=[f"{step.name}, with seed {seed} for {project.target.name}: {cause}"])
    return _Tally(list(_in_samples(files)), list(_in_frames(files)))


def _reseeded(step: Step, seed: int) -> Step:
    params = step.params
    if isinstance(params, DriveReference):
        return replace(step, params=replace(params, itinerary=replace(params.itinerary, seed=seed)))
    return replace(step, params=replace(params, seed=seed)) if isinstance(params, MakeReference) else step


def _in_samples(files: BuildPaths) -> Iterator[float]:
    for unit in (*{name for family in FAMILIES.values() for name in family}, "step"):
        if (record := files.record(unit, "measurements", Measurements)).path.exists():
            yield max(error.share for error in record.read().errors.values())


def _in_frames(files: BuildPaths) -> Iterator[float]:
    if not (record := files.record(DRIVE, "driven", Driven)).path.exists():
        return
    right = {each.label: each.outputs for each in expected.read(files.expected(DRIVE).path).samples}
    for key, answer in (each for answers in record.read().answers.values() for each in answers.items()):
        for name, output in answer.outputs.items():
            errors = output.values(slice(None)) - right[key.rpartition(" ")[0]][name].ravel()[:: output.stride]
            yield float(np.max(np.abs(errors) / np.maximum(answer.allowed[name].values(slice(None)), 1e-200)))
