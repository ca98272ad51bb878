"""Which releases are published, and what speaks against each."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.passes import read_passes
from modelkiln_runtime.format.release import Release
from pipeline.project import Project
from pipeline.registry.load import Model
from pipeline.releases.catalog import Listed, staleness
from pipeline.releases.publish.publication import Publication
from pipeline.text import suggest
from pipeline.variables import Variables
from stages.protocol.params import Uses

REASONS = ("stale", "unverified", "synthetic", "device")
_CAR_CAMERAS = {(1928, 1208), (1344, 760)}


def choose(
    project: Project, names: Sequence[str], export: str | None, allowed: Collection[str], publication: Publication
) -> list[Listed]:
    """With no `export`, whole releases are published, and may be for any device."""
    chosen = []
    for model in _models(project, names, export, publication.removing):
        try:
            listed = _sound(project, model, export)
        except KilnError as error:
            publication.refusals.append(f"{model.name}: {error}")
            continue
        chosen.append(listed)
        for reason, text in _objections(project, listed, export):
            if reason in allowed:
                publication.notes.append(f"{model.name}: {text}")
            else:
                publication.refusals.append(f"{model.name}: {text}, or --allow {reason}")
        if export and listed.manifest.toolchain.dev.lists("QCOM", "IR3"):
            publication.notes.append(
                f"{model.name}: its kernels are Mesa's, so a fork that sets DEV=QCOM cannot run it"
            )
    with contextlib.suppress(KilnError):  # where the toolchain cannot be had, every release is stale
        if export and project.toolchains[Uses.DESCRIPTION].get("tinygrad_is_edited"):
            publication.notes.append("the target's tinygrad has edits, so it is not the commit that a catalog states")
    return chosen


def _models(project: Project, names: Sequence[str], export: str | None, removing: Collection[str]) -> list[Model]:
    known = project.registry.models
    if unknown := [name for name in names if name not in known]:
        raise KilnError(f"there is no model {unknown[0]}: {suggest(unknown[0], known)}")
    if names:
        return [known[name] for name in dict.fromkeys(names)]
    models = [
        model
        for name, model in known.items()
        if (not export or export in model.exports) and name not in removing
        if not model.entry.on_demand or project.variables.all or Path(project.paths.release(name)).exists()
    ]
    if not models and not removing:
        raise KilnError(
            f"there is nothing to publish: {f'give a model `exports: [{export}]`' if export else 'build a model'}"
        )
    return models


def _sound(project: Project, model: Model, export: str | None) -> Listed:
    if not (folder := Path(project.paths.release(model.name))).exists():
        raise KilnError(f"it has no release: run {project.variables.command(f'release:{model.name}')}")
    with Release(folder) as release:
        manifest = release.manifest
        if manifest.model != model.name:
            raise KilnError(f"its folder holds a release of {manifest.model}: build it again")
        if export and export not in manifest.exports:
            raise KilnError(f"its release has no {export} export: add that to its `exports`, and build it")
        for file in manifest.exports[export].files if export else manifest.files:
            if problems := release.problems(file):
                raise KilnError(problems[0])
    return Listed(model.entry.catalog, manifest, folder)


def _objections(project: Project, model: Listed, export: str | None) -> Iterator[tuple[str, str]]:
    """Each after the reason that allows it."""
    manifest, tools = model.manifest, model.manifest.toolchain
    if cause := staleness(project, manifest):
        yield "stale", f"its release is stale ({cause}): build it again"
    if tools.cross and not read_passes(model.folder, manifest):
        verify = Variables(target=project.variables.target).command("verify")
        yield "unverified", f"it was cross-built, and no {tools.hardware} has passed it: run {verify} on one"
    if manifest.synthetic:
        yield "synthetic", "its weights are made up: leave it out"
    if export and tools.device != "QCOM" and not (tools.device == "AMD" and tools.dev.is_external):
        yield "device", f"it is built for {tools.hardware}, which no car has: choose another target="
    elif export and manifest.cameras and _CAR_CAMERAS.isdisjoint(manifest.cameras):
        yield "device", "it has a warp for no camera that a car has: change its `cameras`"
