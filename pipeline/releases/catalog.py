"""The index of a target's releases, in our own form and in StarPilot's."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from modelkiln_runtime.format import parts
from modelkiln_runtime.format.manifest import NAME, Blob, Manifest
from pipeline.explain.status import Status, survey
from pipeline.project import Project
from pipeline.registry.schema import Listing
from stages.forks.starpilot.export_starpilot import ABI, V25_FORMAT

FORMAT_VERSION = 1


class Listed(NamedTuple):
    listing: Listing
    manifest: Manifest
    folder: Path


def staleness(project: Project, manifest: Manifest) -> str | None:
    """The first reason why a build would not leave this release as it is."""
    if (cross := manifest.toolchain.cross) != project.target.cross:
        return f"it was built with cross={str(cross).lower()}, which this command was not given"
    found = survey(project, [project.plan.steps[f"release:{manifest.model}"]])
    behind = ((step, *status.causes[:1]) for step, status in found.items() if status.state is not Status.FRESH)
    return next(map(": ".join, behind), None)


def url_prefix(base_url: str | None) -> str:
    return f"{base_url.rstrip('/')}/" if base_url else ""


def display_name(model: Listed, default: str | None = None) -> str:
    name, mark = model.listing.name or default or model.manifest.model, " (synthetic: made-up weights)"
    return name.removesuffix(mark) + mark * model.manifest.synthetic


def own_form(models: Sequence[Listed], target: str, base_url: str | None) -> dict[str, Any]:
    """With no base, the URLs are relative to the folder of releases."""
    return {
        "format_version": FORMAT_VERSION,
        "target": target,
        "models": [own_entry(model, url_prefix(base_url) + quote(model.manifest.model)) for model in models],
    }


def own_entry(model: Listed, folder: str) -> dict[str, Any]:
    """`folder` is the release's URL."""
    listing, manifest, tools = model.listing, model.manifest, model.manifest.toolchain

    def file(name: str, blob: Blob, on_disk: bool = True) -> dict[str, Any]:
        url = f"{folder}/{quote(name)}" if on_disk else None
        return {"name": name, "size": blob.size, "sha256": blob.sha256, "url": url}

    files = [
        file(name, entry, on_disk=not entry.parts)
        | {"parts": [file(*part) for part in entry.parts.items()]}
        | {"index": next((file(*index) for index in entry.index.items()), None)}
        for name, entry in manifest.files.items()
    ]
    return {
        "id": manifest.model,
        "name": listing.name or manifest.model,
        "family": manifest.family,
        "synthetic": manifest.synthetic,
        "behavior_version": manifest.behavior_version,
        "cameras": manifest.cameras,
        "device": tools.device,
        "arch": tools.arch,
        "tinygrad": tools.tinygrad,
        "tinygrad_commit": manifest.tinygrad_commit,
        "ran_on_hardware": not tools.cross,
        "device_needs": tools.device_needs,
        "exports": {name: list(export.files) for name, export in manifest.exports.items()},
        "manifest_url": f"{folder}/{NAME}",
        "files": files,
    }


def starpilot_form(
    models: Sequence[Listed], generation: str | None, leave_out: Callable[[str, str], None]
) -> dict[str, Any]:
    """It states one ABI and one revision for all, so it takes the models of the commonest pair, those of v26 first."""
    loaders = {
        model.manifest.model: _loader(model.manifest) for model in models if "starpilot" in model.manifest.exports
    }
    counts = Counter(loaders.values())
    abi, revision = max(counts, key=lambda pair: (bool(pair[0]), counts[pair]), default=(None, None))
    entries = []
    for model in models:
        if loaders.get(name := model.manifest.model) == (abi, revision):
            entries.append(starpilot_entry(model))
        elif name in loaders:
            leave_out(name, "its export has another `catalog` or compiler revision than the others")
    generation = generation or ("v26" if abi else None)
    return {"generation": generation, "compiler_revision": revision, "artifact_abi": abi, "models": entries}


def is_starpilot_form(path: str) -> bool:
    """Whether it is a file as `catalog` writes it, and not a link or the user's own."""
    try:
        keys = list(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False
    return not os.path.islink(path) and keys == list(starpilot_form([], None, print))


def _loader(manifest: Manifest) -> tuple[str | None, str | None]:
    options = manifest.exports["starpilot"].options
    return ABI if options.get("catalog") else None, options.get("compiler_revision") or manifest.tinygrad_commit


def starpilot_entry(model: Listed, default_name: str | None = None) -> dict[str, Any]:
    listing, manifest = model.listing, model.manifest
    (file,) = manifest.exports["starpilot"].files
    bundle = manifest.files[file]
    return {
        "id": manifest.model,
        "name": display_name(model, default_name),
        "version": manifest.behavior_version,
        "series": listing.series or "",
        "released": listing.released or "",
        "community_favorite": listing.community_favorite,
        "uses_external_gpu": manifest.toolchain.dev.is_external,
        "artifact_format": listing.artifact_format or _loader(manifest)[0] or V25_FORMAT,
        "artifact_sha256": bundle.sha256,
        "artifact_size": bundle.size,
        "artifact_chunk_count": len(bundle.parts) if parts.index_name(file, "chunks") in bundle.index else 0,
    }
