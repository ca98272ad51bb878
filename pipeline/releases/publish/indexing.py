"""`catalog`: lists releases where they lie. It leaves out what it cannot list, where `publish` would stop."""

import json
import os
from pathlib import Path
from typing import Any

from msgspec import structs

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import remove, write_durably
from pipeline.project import Project
from pipeline.registry.load import RegistryModel
from pipeline.releases.publish.formats import CATALOG_FORMATS
from pipeline.releases.publish.objections import examine
from pipeline.releases.publish.own import OwnCatalog
from stages.forks.publication import ListedRelease


def write_indexes(project: Project, base_url: str | None) -> bool:
    """Writes an index for each format that has one and is in use. Returns whether any release is listed."""
    models = project.registry.models.values()
    releases = [release for model in models if (release := _listed(project, model))]
    settings = structs.asdict(project.registry.settings.catalog) | {"target": project.target.name}
    settings["base_url"] = base_url or settings["base_url"]
    for name, kind in CATALOG_FORMATS.items():
        export = kind.export
        is_used = not export or any(export in model.exports for model in models)
        own = [release for release in releases if is_used and (not export or export in release.manifest.exports)]
        if (index := kind().index(own, settings, _leave_out)) is None:
            continue
        path = project.paths.catalog(name if export else None)
        if is_used:
            write_durably(path, json.dumps(index, indent=1).encode() + b"\n")
            print(f"wrote    {os.path.relpath(path)}, which lists {len(index[kind.list_key])}")
        elif _is_ours(path, index):
            remove(path)
    return bool(releases)


def _listed(project: Project, model: RegistryModel) -> ListedRelease | None:
    try:
        release, objections = examine(project, model, OwnCatalog())
    except KilnError as error:
        _leave_out(model.name, str(error))
        return None
    if grave := [each.text for each in objections if not each.remark]:
        _leave_out(model.name, grave[0])
        return None
    print(f"listed   {model.name}{''.join(f' ({each.remark})' for each in reversed(objections))}", flush=True)
    return release


def _leave_out(model: str, reason: str) -> None:
    print(f"left out {model}: {reason}", flush=True)


def _is_ours(path: str, index: dict[str, Any]) -> bool:
    """Whether the file has the keys that we write, and so is neither a link nor the user's own."""
    try:
        keys = list(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False
    return not os.path.islink(path) and keys == list(index)
