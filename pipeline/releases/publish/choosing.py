"""Which releases are published."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from pipeline.project import Project
from pipeline.registry.load import RegistryModel
from pipeline.releases.publish.objections import examine
from pipeline.text import suggest
from stages.forks.publication import ListedRelease, Publication
from stages.protocol.params import Uses


def choose(
    project: Project,
    names: Sequence[str],
    removing: Collection[str],
    export: str | None,
    allowed: Collection[str],
    publication: Publication,
) -> list[ListedRelease]:
    """Returns the releases to publish, and adds notes and refusals to `publication`.

    With no `export`, whole releases are published, which may be for any device.
    """
    chosen = []
    for model in _models(project, names, export, removing):
        try:
            release, objections = examine(project, model, export)
        except KilnError as error:
            publication.refusals.append(f"{model.name}: {error}")
            continue
        chosen.append(release)
        for objection in objections:
            if objection.reason in allowed:
                publication.notes.append(f"{model.name}: {objection.text}")
            else:
                publication.refusals.append(f"{model.name}: {objection.text}, or --allow {objection.reason}")
        if export and release.manifest.toolchain.dev.names_mesa:
            publication.notes.append(
                f"{model.name}: its kernels are Mesa's, so a fork that sets DEV=QCOM cannot run it"
            )
    with contextlib.suppress(KilnError):  # if the toolchain cannot be found, every release is already stale
        if export and project.toolchains[Uses.DESCRIPTION].get("tinygrad_is_edited"):
            publication.notes.append("the target's tinygrad has edits, so it is not the commit that a catalog states")
    return chosen


def _models(
    project: Project, names: Sequence[str], export: str | None, removing: Collection[str]
) -> list[RegistryModel]:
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
