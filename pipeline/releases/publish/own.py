"""Our own catalog: whole releases, each in a folder that is named by its content, so none is ever overwritten."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelkiln_runtime.format.manifest import MEASUREMENTS, NAME, Blob
from stages.forks.catalog_format import CatalogFormat
from stages.forks.publication import CatalogEntry, CatalogFile, ListedRelease, Publication, Upload, url_of

FORMAT_VERSION = 1
_PATH = "catalog.json"


@dataclass
class _OwnEntry:
    id: str


class OwnCatalog(CatalogFormat):
    export, list_key, entry_type = None, "models", _OwnEntry

    def path_of(self, release: ListedRelease) -> str:
        return _PATH

    def paths_to_remove_from(self, releases: Sequence[ListedRelease]) -> Sequence[str]:
        return (_PATH,)

    def head_problems(self, catalog: CatalogFile) -> list[str]:
        if (version := catalog.content.get("format_version", FORMAT_VERSION)) == FORMAT_VERSION:
            return []
        return [f"{catalog.name} has format {version}, and this modelkiln writes {FORMAT_VERSION}"]

    def update(self, catalog: CatalogFile, releases: Sequence[ListedRelease], publication: Publication) -> None:
        for release in releases:
            manifest = release.manifest
            files = manifest.on_disk() | {
                name: Blob.of(path) for name in (MEASUREMENTS, NAME) if (path := release.folder / name).exists()
            }
            folder = f"{manifest.model}/{files[NAME].sha256[:16]}"
            publication.uploads += [
                Upload(f"{folder}/{name}", blob, release.folder / name) for name, blob in files.items()
            ]
            url = url_of(folder, publication.base_url)
            measured = url_of(MEASUREMENTS, url) if MEASUREMENTS in files else None
            catalog.put(_entry(release, url) | {"measurements_url": measured})
        target = releases[0].manifest.target
        if (other := catalog.content.get("target", target)) != target:
            publication.refusals.append(f"{catalog.name} is of the target {other}: give {target} a folder of its own")
        catalog.content |= {"format_version": FORMAT_VERSION, "target": target}

    def index(
        self, releases: Sequence[ListedRelease], settings: Mapping[str, Any], leave_out: Callable[[str, str], None]
    ) -> dict[str, Any]:
        entries = [_entry(release, url_of(release.manifest.model, settings["base_url"])) for release in releases]
        return {"format_version": FORMAT_VERSION, "target": settings["target"], "models": entries}


def _entry(release: ListedRelease, folder_url: str) -> CatalogEntry:
    manifest, tools = release.manifest, release.manifest.toolchain

    def file(name: str, blob: Blob, on_disk: bool = True) -> dict[str, Any]:
        url = url_of(name, folder_url) if on_disk else None
        return {"name": name, "size": blob.size, "sha256": blob.sha256, "url": url}

    files = [
        file(name, entry, on_disk=not entry.parts)
        | {"parts": [file(*part) for part in entry.parts.items()]}
        | {"index": next((file(*index) for index in entry.index.items()), None)}
        for name, entry in manifest.files.items()
    ]
    return {
        "id": manifest.model,
        "name": release.listing["name"] or manifest.model,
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
        "manifest_url": url_of(NAME, folder_url),
        "files": files,
    }
