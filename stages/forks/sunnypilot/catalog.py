"""sunnypilot's catalog. It gives each file's URL, so a file lies in a folder that is named by its content."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from modelkiln_runtime.errors import KilnError
from stages.forks.catalog_format import CatalogFormat
from stages.forks.publication import CatalogEntry, CatalogFile, ListedRelease, Publication, url_of

_PATH, _EGPU_PATH = "docs/driving_models_v26.json", "docs/driving_models_chestnut_v32.json"
_SELECTOR_VERSIONS = {"sptg": 21, "oob": 20}  # the newest that were seen to take each container
_SELECTOR = "minimum_selector_version"


@dataclass
class _BundleModel:
    artifact: CatalogEntry = field(default_factory=dict)


@dataclass
class _SunnypilotBundle:
    short_name: str
    display_name: str = ""
    index: int = 0
    overrides: dict[str, str] = field(default_factory=dict)
    models: list[_BundleModel] = field(default_factory=list)


@dataclass(frozen=True)
class SunnypilotCatalog(CatalogFormat):
    export, list_key, entry_type = "sunnypilot", "bundles", _SunnypilotBundle

    catalog: str | None = field(
        default=None, metadata={"metavar": "PATH", "help": "sunnypilot's catalog, within the destination"}
    )
    selector_version: int | None = field(
        default=None, metadata={"type": int, "metavar": "N", "help": "sunnypilot's REQUIRED_JSON_VERSION"}
    )

    def __post_init__(self) -> None:
        if self.catalog and {"/", ".."} & set(PurePosixPath(self.catalog).parts):
            raise ValueError("--catalog is a path within the destination")

    def path_of(self, release: ListedRelease) -> str:
        return self.catalog or (_EGPU_PATH if release.manifest.toolchain.dev.is_external else _PATH)

    def paths_to_remove_from(self, releases: Sequence[ListedRelease]) -> Sequence[str]:
        return list(map(self.path_of, releases)) or [self.catalog or _PATH]

    def update(self, catalog: CatalogFile, releases: Sequence[ListedRelease], publication: Publication) -> None:
        if not publication.base_url:
            raise KilnError("sunnypilot's catalog holds whole URLs: give the destination's with --base-url")
        containers = {each for release in releases for each in release.manifest.exports["sunnypilot"].files.values()}
        container = "sptg" if containers == {"sptg"} else "oob"
        selector = self._selector(catalog, container, publication)
        for release in releases:
            is_big = release.manifest.toolchain.dev.is_external
            catalog.put(_bundle(release, catalog, publication) | {"is_big": is_big, _SELECTOR: selector})

        others = catalog.untouched
        ours = {name for entry in catalog.entries if entry not in others for name in _file_names(entry)}
        for entry in others:
            if shared := ours & _file_names(entry):  # a car keeps all of its models in one folder
                publication.refusals.append(
                    f"the bundle {entry['short_name']} has a file {min(shared)} too: --remove it"
                )
        _state_tinygrad(releases[0].manifest.tinygrad_commit, container, catalog, publication)

    def _selector(self, catalog: CatalogFile, container: str, publication: Publication) -> str:
        """A car shows only the bundles whose selector version is exactly its own."""
        if self.selector_version is not None:
            return str(self.selector_version)
        if len(used := {str(entry.get(_SELECTOR)) for entry in catalog.entries}) > 1:
            raise KilnError(f"{catalog.name} has bundles for several selectors: choose one with --selector-version")
        if not used:
            publication.notes.append(
                f"the bundles are for selector {_SELECTOR_VERSIONS[container]}: if your fork's REQUIRED_JSON_VERSION "
                "is another, give it with --selector-version"
            )
        return min(used, default=str(_SELECTOR_VERSIONS[container]))


def _state_tinygrad(commit: str | None, container: str, catalog: CatalogFile, publication: Publication) -> None:
    """The catalog states one commit of tinygrad. Only an `sptg` file loads under another."""
    before, others = catalog.content.get("tinygrad_ref"), catalog.untouched
    if before and commit and before != commit and others and container != "sptg":
        publication.refusals.append(
            f"{catalog.name} lists pickles of tinygrad {before}, and these are of {commit}: "
            "publish all of its models, --remove the others, or start another --catalog"
        )
    if before and not commit:
        publication.notes.append(f"nothing shows that the target's tinygrad is the catalog's, {before}")
    catalog.content["tinygrad_ref"] = (before if others else None) or commit or before or ""


def _bundle(release: ListedRelease, catalog: CatalogFile, publication: Publication) -> CatalogEntry:
    manifest, listing, name = release.manifest, release.listing, release.manifest.model
    old = catalog.find(name)
    if not (generation := listing["generation"] or old.get("generation")):
        publication.refusals.append(
            f"{name}: sunnypilot reads a model's outputs by its generation, which is never guessed: "
            "give the model `catalog: {generation: N}`"
        )
    files = [{"type": "chunked", "artifact": _artifact(release, publication)}]
    overrides = (
        old.get("overrides", {}) | ({"folder": listing["series"]} if listing["series"] else {}) | listing["overrides"]
    )
    # A car chooses a bundle by its `ref`, from both catalogs at once.
    defaults = {
        "short_name": name,
        "ref": hashlib.sha256(f"{catalog.name} {name}".encode()).hexdigest()[:40],
        "environment": "development",
        "index": 1 + max((entry.get("index", 0) for entry in catalog.entries), default=-1),
    }
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {
        **defaults,
        **old,
        "display_name": release.display_name(old.get("display_name")),
        "is_20hz": manifest.frame_skip > 1 or manifest.stateful,
        "runner": "tinygrad",
        "generation": str(generation),
        "build_time": old.get("build_time", now) if old.get("models") == files else now,
        "overrides": overrides,
        "models": files,
    }


def _artifact(release: ListedRelease, publication: Publication) -> CatalogEntry:
    (file,) = release.manifest.exports["sunnypilot"].files
    name, sha256 = PurePosixPath(file).name, release.manifest.files[file].sha256
    remote = f"models/{release.manifest.model}/{sha256[:16]}/{name}"
    artifact: CatalogEntry = {
        "file_name": name,
        "download_uri": {"url": url_of(remote, publication.base_url), "sha256": sha256},
    }
    if chunks := publication.add_file(release, file, remote, in_chunks=False):
        artifact["chunks"] = [
            {"file_name": PurePosixPath(each.name).name, "sha256": each.blob.sha256} for each in chunks
        ]
    return artifact


def _file_names(bundle: CatalogEntry) -> set[str]:
    return {each.get("artifact", {}).get("file_name") for each in bundle.get("models", [])}


CATALOG = SunnypilotCatalog
