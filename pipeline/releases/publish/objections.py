"""Finds the reasons not to list a release in a catalog. `publish` and `catalog` both use them."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from modelkiln_runtime.format.manifest import Manifest, unchecked_controls
from modelkiln_runtime.format.passes import read_passes
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.verify import file_problems
from pipeline.explain.status import Status, survey
from pipeline.project import Project
from pipeline.registry.load import RegistryModel
from pipeline.releases.verify import camera_problems
from pipeline.state import receipts
from pipeline.variables import Variables
from stages.forks.catalog_format import CatalogFormat
from stages.forks.publication import ListedRelease, Publication
from stages.protocol.params import Uses

REASONS = ("stale", "unverified", "synthetic", "device", "camera", "unchecked", "moved", "slower")
_CAR_CAMERAS = {(1928, 1208), (1344, 760)}


@dataclass(frozen=True)
class Objection:
    reason: str  # one of REASONS, which `publish --allow` takes
    text: str
    remark: str | None = None  # what `catalog` says as it lists the release; with None, it leaves the release out


def raise_objection(publication: Publication, name: str, objection: Objection, allowed: Collection[str]) -> None:
    if objection.reason in allowed:
        publication.notes.append(f"{name}: {objection.text}")
    else:
        publication.refusals.append(f"{name}: {objection.text}, or --allow {objection.reason}")


def examine(project: Project, model: RegistryModel, format: CatalogFormat) -> tuple[ListedRelease, list[Objection]]:
    """Examines what the format lists of a release. A fault that `--allow` cannot excuse is raised."""
    failed, export = _failed_step(project, model.name), format.export
    if not (folder := Path(project.paths.release(model.name))).exists():
        cause = f", since its last build failed, at {failed}" if failed else ""
        raise KilnError(f"it has no release{cause}: run {project.variables.command(f'release:{model.name}')}")
    with Release(folder) as release:
        manifest = release.manifest
        if manifest.model != model.name:
            raise KilnError(f"its folder holds a release of {manifest.model}: build it again")
        if export and export not in manifest.exports:
            raise KilnError(f"its release has no {export} export: add that to its `exports`, and build it")
        listed = manifest.exports[export].files if export else manifest.files
        for name, problems in file_problems(release, listed).items():
            if name in listed or parts.shadowed_by(name, listed):
                raise KilnError(problems[0])
    stale = _why_stale(project, model, manifest, failed)
    chosen = ListedRelease(manifest, folder, structs.asdict(model.entry.catalog))
    return chosen, [*filter(None, [stale]), *_other_objections(project, chosen, format)]


def staleness(project: Project, manifest: Manifest) -> str | None:
    """The first reason why a build would not leave this release as it is."""
    if (cross := manifest.toolchain.cross) != project.target.cross:
        return f"it was built with cross={str(cross).lower()}, which this command was not given"
    found = survey(project, [project.plan.steps[f"release:{manifest.model}"]])
    behind = ((step, *status.causes[:1]) for step, status in found.items() if status.state is not Status.FRESH)
    return next(map(": ".join, behind), None)


def _failed_step(project: Project, model: str) -> str | None:
    steps = (step.name for step in project.plan.steps.values() if step.model == model and not step.on_request)
    found = ((name, receipts.read(project.paths.receipt(name))) for name in steps)
    return next((name for name, receipt in found if receipt and receipt.failure), None)


def _why_stale(project: Project, model: RegistryModel, manifest: Manifest, failed_step: str | None) -> Objection | None:
    """Returns why the release is stale.

    The worst causes come first, and have no remark, since such a release may not even load.
    """
    if failed_step:
        return Objection("stale", f"its last build failed, at {failed_step}: mend that")
    with contextlib.suppress(KilnError):  # if the toolchain cannot be found, `staleness` says so
        if project.toolchains[Uses.TINYGRAD]["tinygrad"] != manifest.toolchain.tinygrad:
            return Objection("stale", "it was built with another tinygrad than the target's: build it again")
    if lacking := camera_problems(model, manifest):
        return Objection("stale", lacking[0])
    if cause := staleness(project, manifest):
        return Objection("stale", f"its release is stale ({cause}): build it again", f"stale, by {cause}")
    return None


def _other_objections(project: Project, release: ListedRelease, format: CatalogFormat) -> Iterator[Objection]:
    manifest, tools, export = release.manifest, release.manifest.toolchain, format.export
    if tools.cross and not read_passes(release.folder, manifest):
        verify = Variables(target=project.variables.target).command("verify")
        text = f"it was cross-built, and no {tools.hardware} has passed it: run {verify} on one"
        yield Objection("unverified", text, "cross-built")
    if manifest.synthetic:
        yield Objection("synthetic", "its weights are made up: leave it out", "synthetic")
    if export and not tools.dev.fits_a_car:
        yield Objection("device", f"it is built for {tools.hardware}, which no car has: choose another target=")
    elif export and manifest.cameras and _CAR_CAMERAS.isdisjoint(manifest.cameras):
        yield Objection("device", "it has a warp for no camera that a car has: change its `cameras`")
    if export and tools.dev.names_mesa and not project.target.dev.names_mesa:
        text = "its kernels are Mesa's, which a fork with DEV=QCOM cannot run: build it on the device"
        yield Objection("device", f"{text}, or give the target's DEV the QCOM:IR3 that your fork sets")
    if format.holds_warps(release) and len(lacking := _CAR_CAMERAS - set(manifest.cameras)) == 1:
        size = "{}x{}".format(*lacking.pop())
        text = f"cars whose camera is {size} would be shown it, and it has no warp for them: add that to its `cameras`"
        yield Objection("camera", text, f"no warp for {size}")
    if controls := unchecked_controls(manifest):
        text = f"validation could not check {', '.join(controls)}, which steer or brake: see its build's notes"
        yield Objection("unchecked", text, "unchecked")
