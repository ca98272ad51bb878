"""Runs the inspection of each released unit, as a step outside the plan: equal units are inspected once."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import remove
from modelkiln_runtime.format import records
from modelkiln_runtime.format.manifest import BundledUnit, Manifest, warp_unit
from modelkiln_runtime.format.toolchain import Toolchain
from pipeline.display.lines import Lines
from pipeline.execute.build import Build, BuildOptions, exclusive
from pipeline.execute.executors import Executors
from pipeline.execute.outcome import State
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.releases.reader import ReleaseReader
from stages.protocol.compile import Prepare, WarpSpec
from stages.protocol.inspection import Findings, Inspect, Layer, NameLayers, View
from stages.protocol.params import File, Record, Uses
from stages.protocol.validate import Launch, by_kernel

T = TypeVar("T")


@dataclass(frozen=True)
class Insight:
    views: tuple[View, ...] = ()
    layers: tuple[Launch, ...] = ()  # the launches, summed by the source file's layer
    obstacle: str | None = None  # why the unit was not inspected


Inspected = dict[str, dict[str, Insight]]  # by model, then by unit


def inspect(project: Project, releases: Mapping[str, ReleaseReader]) -> Inspected:
    display = Lines(project.paths, sys.stderr)
    executors = Executors(project, 1, display.warn)
    executors.pushes = None  # a report reads the remote cache, but never writes to it
    build = Build(project, display, BuildOptions(jobs=1, keep_going=True), executors)

    def run(step: Step, result: Record[T]) -> T | str:
        """Gives the cause where the step fails."""
        if (outcome := build.update(step)).state is not State.RESTORED:
            display.finished(step, outcome)
        if cause := "its device could not run it" if outcome.state is State.SKIPPED else outcome.cause:
            return cause
        value = result.read()
        remove(result.location)
        return value

    found: Inspected = {model: {} for model in releases}
    findings = Record(f"{project.paths.scratch}/findings.json", Findings)
    with contextlib.closing(executors), exclusive(project, display):
        for model, release in releases.items():
            naming = list(_naming_steps(project, model))
            for step, _ in naming:
                build.compactor.unpack(step)
            names = (run(step, result) for step, result in naming)
            layers = {key: layer for table in names if isinstance(table, dict) for key, layer in table.items()}
            build.compactor.pack(model)
            for unit, entry in release.manifest.every_unit().items():
                if isinstance(entry, BundledUnit) and entry.signature.is_warp and release.manifest.units:
                    continue
                step = _step(model, release, unit, findings)
                obstacle = _obstacle(project, release, unit, step)
                seen = run(step, findings) if obstacle is None else obstacle
                launches = release.measured[unit].launches if unit in release.measured else ()
                found[model][unit] = (
                    Insight(obstacle=seen)
                    if isinstance(seen, str)
                    else Insight(seen.views, by_layer(launches, seen.buffers, layers))
                )
    return found


def _naming_steps(project: Project, model: str) -> Iterator[tuple[Step, Record[dict[str, Layer]]]]:
    """The graphs are those under build/. If they are newer than the release, its weights match none of theirs."""
    result = Record(f"{project.paths.scratch}/layers.json", dict[str, Layer])
    for step in project.plan.steps.values():
        if step.model == model and isinstance(own := step.params, Prepare):
            weights = own.prepared or own.source
            if weights.path.exists() and own.parts.path.exists():
                name = f"inspect:{model}:layers_of_{step.name.rpartition(':')[2]}"
                yield Step(name, NameLayers(weights, own.parts, result)), result


def by_layer(
    launches: Sequence[Launch], buffers: Sequence[Sequence[int]], layers: Mapping[str, Layer]
) -> tuple[Launch, ...]:
    """A kernel belongs to the layer whose largest weight it reads. One that reads none goes by the last that did."""
    if len(launches) != len(buffers):
        return ()
    named, last = [], None
    for launch, fingerprints in zip(launches, buffers, strict=True):
        own = [layers[key] for key in map(str, fingerprints) if key in layers]
        last = max(own, key=lambda layer: layer.size).name if own else last
        named.append(replace(launch, name=f"{'' if own else 'after '}{last}" if last else "before the first layer"))
    return tuple(by_kernel(named)) if last else ()


def _step(model: str, release: ReleaseReader, unit: str, findings: Record[Findings]) -> Step:
    manifest, entry = release.manifest, release.manifest.every_unit()[unit]
    pieces = manifest.files[entry.file].pieces(entry.file)
    params = Inspect(
        pieces=tuple(File(release.folder / name) for name in pieces),
        container=entry.container,
        signature=entry.signature,
        key=entry.key if isinstance(entry, BundledUnit) else None,
        retargetable=isinstance(entry, BundledUnit) and entry.retargetable,
        camera=next((camera for camera in manifest.cameras if _is_our_warp(manifest, unit, camera)), None),
        model_size=manifest.model_size,
        findings=findings,
    )
    return Step(f"inspect:{model}:{unit}", params)


def _is_our_warp(manifest: Manifest, unit: str, camera: tuple[int, int]) -> bool:
    """An export's warp can be shown a picture only if it is called as ours is."""
    ours = WarpSpec("driving_warp" if manifest.driving else "monitoring_warp", camera, manifest.model_size).signature
    return unit.rpartition(".")[2] == warp_unit(camera) and manifest.every_unit()[unit].signature == ours


def _obstacle(project: Project, release: ReleaseReader, unit: str, step: Step) -> str | None:
    """Returns why the unit cannot be run, if so.

    A pickle is loaded only if it is the one that was validated, and only under the toolchain that made it.
    """
    file = release.manifest.every_unit()[unit].file
    recorded = [blob.sha256 for blob in release.manifest.files[file].pieces(file).values()]
    if list(project.digests.of(step.inputs).values()) != recorded:
        return f"{file} is not the file that was released"
    try:
        if records.decode(Toolchain, project.toolchains[Uses.DEVICE]) != release.manifest.toolchain:
            return "it was built with another toolchain than the target has now"
    except KilnError as error:
        return str(error)
    return None
