"""Our own catalog: whole releases, each in a folder that is named by its content, so none is ever overwritten."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import MEASUREMENTS, NAME, Blob
from stages.forks.catalog_format import Artifact, Build, CatalogFormat, ListedFile
from stages.forks.publication import CatalogEntry, CatalogFile, ListedRelease, Publication, Site, Upload, url_of

FORMAT_VERSION = 1
_PATH = "catalog.json"
_OTHERS = "other_catalogs"
_HASH_DIGITS = 16


@dataclass
class _OwnFile:
    size: int
    sha256: str
    url: str | None
    parts: list["_OwnFile"] = field(default_factory=list)
    index: "_OwnFile | None" = None


@dataclass
class _OwnEntry:
    id: str
    tinygrad: str
    manifest_url: str
    files: list[_OwnFile]


class OwnCatalog(CatalogFormat):
    export, list_key, entry_type = None, "models", _OwnEntry

    def paths(self, site: Site) -> Sequence[str]:
        others = site.read(_PATH).content.get(_OTHERS, [])
        if not isinstance(others, list) or not all(
            re.fullmatch(r"catalog_[\w.+-]+\.json", str(name)) for name in others
        ):
            raise KilnError(f"`{_OTHERS}` of {_PATH} must be a list of names such as catalog_egpu.json: mend it")
        return (_PATH, *others)

    def paths_of(self, release: ListedRelease, publication: Publication) -> Sequence[str]:
        """A catalog is of one target, and catalog.json belongs to the first that was published."""
        target = release.manifest.target
        first = publication.site.read(_PATH).content.get("target", publication.releases[0].manifest.target)
        return (_PATH if target == first else f"catalog_{target}.json",)

    def holds_warps(self, release: ListedRelease) -> bool:
        return super().holds_warps(release) and release.manifest.toolchain.dev.fits_a_car

    def artifacts(self, catalog: CatalogFile) -> list[Artifact]:
        return list(map(_artifact, catalog.entries))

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
            folder = f"{manifest.model}/{files[NAME].sha256[:_HASH_DIGITS]}"
            publication.uploads += [
                Upload(f"{folder}/{name}", blob, release.folder / name) for name, blob in files.items()
            ]
            url = url_of(folder, publication.site.base_url)
            measured = url_of(MEASUREMENTS, url) if MEASUREMENTS in files else None
            facts = _entry(release, url) | {"measurements_url": measured}
            old = catalog.find(manifest.model)
            catalog.put(old, old | facts | publication.extra_keys(release, facts))
            catalog.written[manifest.model, files[NAME].sha256[:_HASH_DIGITS]] = release
        catalog.content |= {"format_version": FORMAT_VERSION, "target": releases[0].manifest.target}

    def finish(self, publication: Publication) -> None:
        """A web server lists no folder, so catalog.json names the other targets' catalogs."""
        if (paths := {*self.paths(publication.site), *publication.catalogs}) != {*self.paths(publication.site)}:
            first = publication.catalogs.get(_PATH) or (old := publication.site.read(_PATH)).with_bytes(old.published)
            first.content[_OTHERS] = sorted(paths - {_PATH})
            publication.catalogs[_PATH] = first

    def index(
        self, releases: Sequence[ListedRelease], settings: Mapping[str, Any], leave_out: Callable[[str, str], None]
    ) -> dict[str, Any]:
        entries = [_entry(release, url_of(release.manifest.model, settings["base_url"])) for release in releases]
        return {"format_version": FORMAT_VERSION, "target": settings["target"], "models": entries}


def _artifact(entry: CatalogEntry) -> Artifact:
    def address(url: str | None) -> str:
        return url if url and "://" in url else unquote(url or "")

    def listed(file: CatalogEntry) -> ListedFile:
        pieces = {address(piece["url"]): piece["sha256"] for piece in file.get("parts") or [file]}
        return ListedFile(file["sha256"], file["size"], pieces)

    manifest = address(entry["manifest_url"])
    name = posixpath.basename(posixpath.dirname(manifest.partition("?")[0]))
    files = [*entry["files"], *filter(None, (file.get("index") for file in entry["files"]))]
    build = Build(entry["id"], None, (entry["tinygrad"],), None, f"{entry['id']}/{name}")
    return Artifact(entry["id"], False, [ListedFile(name, None, {manifest: None}), *map(listed, files)], build=build)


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
