"""Runs the inspection of each released unit, as a step outside the plan: equal units are inspected once."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import remove
from modelkiln_runtime.format import records
from modelkiln_runtime.format.manifest import BundledUnit, Manifest, warp_unit
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import host
from pipeline.display.lines import Lines
from pipeline.execute.build import Build, BuildOptions, exclusive
from pipeline.execute.executors import Executors
from pipeline.execute.outcome import State
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.releases.reader import ReleaseReader
from stages.protocol.compile import WarpSpec
from stages.protocol.inspection import Findings, Inspect
from stages.protocol.params import File, Record, Uses

Inspected = dict[str, dict[str, Findings]]  # by model, then by unit


def inspect(project: Project, releases: Mapping[str, ReleaseReader]) -> Inspected:
    display = Lines(project.paths, sys.stderr)
    executors = Executors(project, 1, display.warn)
    executors.pushes = None  # a report reads the remote cache, but never writes to it
    build = Build(project, display, BuildOptions(jobs=1, keep_going=True), executors)
    found: Inspected = {model: {} for model in releases}
    with contextlib.closing(executors), exclusive(project, display):
        for model, release in releases.items():
            for unit in release.manifest.units or release.manifest.every_unit():
                step = _step(project, model, release, unit)
                if not (obstacle := _obstacle(project, release, unit, step)):
                    if (outcome := build.update(step)).state is not State.RESTORED:
                        display.finished(step, outcome)
                    obstacle = "its device could not run it" if outcome.state is State.SKIPPED else outcome.cause
                path = Path(step.outputs["findings"])
                found[model][unit] = Findings((), obstacle, ()) if obstacle else records.read(Findings, path)
                remove(str(path))
    return found


def _step(project: Project, model: str, release: ReleaseReader, unit: str) -> Step:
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
        timed_on=host.cpu_name(),
        findings=Record(f"{project.paths.scratch}/findings.json", Findings),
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
