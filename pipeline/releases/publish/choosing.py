"""Which releases are published."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import structs

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import Dev
from pipeline.project import Project
from pipeline.registry.load import RegistryModel
from pipeline.registry.targets import env_of
from pipeline.releases.publish.objections import examine, raise_objection
from pipeline.text import suggest
from stages.forks.catalog_format import CatalogFormat
from stages.forks.publication import Publication, label_of
from stages.protocol.params import Uses


def choose(
    projects: Sequence[Project],
    names: Sequence[str],
    removing: Collection[str],
    format: CatalogFormat,
    allowed: Collection[str],
    publication: Publication,
) -> None:
    """Adds to `publication` the releases of all the targets, and the notes and refusals that they bring."""
    known, export = projects[0].registry.all_models, format.export
    for name in names:
        if name not in known:
            raise KilnError(f"there is no model {name}: {suggest(name, known)}")
        if not any(name in project.registry.models for project in projects):
            raise KilnError(f"{name} is not for this target: add target={','.join(known[name].targets)}")
    wanted = [(project, model) for project in projects for model in _models(project, names, format, removing)]
    if not wanted and not removing:
        raise KilnError(
            f"there is nothing to publish: {f'give a model `exports: [{export}]`' if export else 'build a model'}"
        )
    for device in dict.fromkeys(project.device for project, _ in wanted if project.device):
        publication.notes += device.confirm()  # if its toolchain has changed, its releases are stale
    for project, model in wanted:
        name = f"{model.name} for {project.target.name}" if len(projects) > 1 else model.name
        try:
            release, objections = examine(project, model, format)
        except KilnError as error:
            publication.refusals.append(f"{name}: {error}")
            continue
        publication.releases.append(release)
        if _is_for_both(project, model):
            publication.also_on_comma.add(model.name)
        for objection in objections:
            raise_objection(publication, name, objection, allowed)
    for project in projects:
        with contextlib.suppress(KilnError):  # if the toolchain cannot be found, every release is already stale
            if export and project.toolchains[Uses.DESCRIPTION].get("tinygrad_is_edited"):
                publication.notes.append(
                    "the target's tinygrad has edits, so it is not the commit that a catalog states"
                )


def _is_for_both(project: Project, model: RegistryModel) -> bool:
    registry = project.registry
    devs = [Dev.parse(env_of(registry.targets[name])["DEV"]) for name in model.targets or registry.target_names()]
    return {dev.is_external for dev in devs if dev.fits_a_car} == {False, True}


def _models(
    project: Project, names: Sequence[str], format: CatalogFormat, removing: Collection[str]
) -> list[RegistryModel]:
    known = project.registry.models
    if names:
        return [known[name] for name in dict.fromkeys(names) if name in known]
    return [
        model
        for name, model in known.items()
        if format.export in (None, *model.exports)
        if (entry := format.id_of(name, structs.asdict(model.entry.catalog))) not in removing
        if label_of(entry, project.target.dev.is_external) not in removing
        if not model.entry.on_demand or project.variables.all or Path(project.paths.release(name)).exists()
    ]
