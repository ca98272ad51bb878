"""sunnypilot's catalog. It gives each file's URL, so a file lies in a folder that is named by its content."""

import hashlib
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from modelkiln_runtime.format.containers import SPTG, SPTG_MAGIC
from stages.forks.catalog_format import Artifact, CatalogFormat, ListedFile
from stages.forks.publication import (
    CatalogEntry,
    CatalogFile,
    ListedRelease,
    Publication,
    Site,
    is_inside,
    label_of,
    url_of,
)

_PATHS = ("docs/driving_models_v26.json", "docs/driving_models_chestnut_v32.json")  # the second is the eGPU's
_SELECTOR = "minimum_selector_version"
FIRST_SPTG_SELECTOR = 21  # earlier selectors load only `oob`, and later ones only `sptg`
_TEXT_KEYS = ("display_name", "environment", "ref")
_NUMBER_KEYS = ("index", "generation", _SELECTOR)


@dataclass
class _DownloadUri:
    url: str
    sha256: str


@dataclass
class _Chunk:
    sha256: str


@dataclass
class _BundleFile:
    file_name: str
    download_uri: _DownloadUri
    chunks: list[_Chunk] = field(default_factory=list)


@dataclass
class _BundleModel:
    artifact: _BundleFile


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
        default=None,
        metadata={"metavar": "PATH", "help": "sunnypilot's catalog within the destination; after a comma, the eGPU's"},
    )
    selector_version: int | None = field(
        default=None, metadata={"type": int, "metavar": "N", "help": "sunnypilot's REQUIRED_JSON_VERSION"}
    )

    def __post_init__(self) -> None:
        if len(self._paths) > 2 or not all(map(is_inside, self._paths)):
            raise ValueError("--catalog is a path within the destination, or two with a comma between")

    @property
    def _paths(self) -> Sequence[str]:
        return [str(PurePosixPath(path)) for path in self.catalog.split(",")] if self.catalog else _PATHS

    def paths(self, site: Site) -> Sequence[str]:
        return self._paths

    def paths_of(self, release: ListedRelease, publication: Publication) -> Sequence[str]:
        return (self._paths[-1 if release.is_egpu else 0],)

    def shown_together(self, path: str) -> Sequence[str]:
        return _PATHS if {*self._paths} <= {*_PATHS} else self._paths

    def id_of(self, model: str, listing: Mapping[str, Any]) -> str:
        return str(listing["extra"].get("short_name", model))

    def holds_warps(self, release: ListedRelease) -> bool:
        return not release.manifest.stateful  # the fork has warps of its own for those

    def artifacts(self, catalog: CatalogFile) -> list[Artifact]:
        return [
            Artifact(
                _distinct_name(bundle, catalog),
                bool(bundle.get("is_big")),
                [_listed_file(model["artifact"]) for model in bundle["models"]],
                audience=str(bundle.get(_SELECTOR)),
                is_portable=_container_for(bundle.get(_SELECTOR)) == SPTG,
                commit=catalog.content.get("tinygrad_ref") or None,
            )
            for bundle in catalog.entries
            if bundle.get("models")
        ]

    def problems(self, catalog: CatalogFile) -> list[str]:
        """A car parses every bundle before it chooses its own, and gives up on the catalog if one fails."""
        problems = []
        for bundle in catalog.entries:
            wrong = [key for key in _TEXT_KEYS if not isinstance(bundle.get(key), str)]
            wrong += [key for key in _NUMBER_KEYS if not str(bundle.get(key)).isdecimal()]
            problems += [
                f"{bundle['short_name']}: a car cannot read {bundle.get(key)!r} as its `{key}`" for key in wrong
            ]
        return problems

    def content_problem(self, artifact: Artifact, head: bytes) -> str | None:
        return _container_problem(SPTG if head.startswith(SPTG_MAGIC) else "oob", artifact.audience)

    def remove(self, catalog: CatalogFile, labels: Collection[str]) -> list[str]:
        removed = []
        for bundle, name in [(bundle, _distinct_name(bundle, catalog)) for bundle in catalog.entries]:
            names = (bundle["short_name"], name, label_of(name, bool(bundle.get("is_big"))))
            if found := [label for label in labels if label in names]:
                catalog.entries.remove(bundle)
                removed += found
        return removed

    def update(self, catalog: CatalogFile, releases: Sequence[ListedRelease], publication: Publication) -> None:
        if not publication.site.base_url:
            raise KilnError("sunnypilot's catalog holds whole URLs: give the destination's with --base-url")
        selectors = {str(bundle.get(_SELECTOR)) for bundle in catalog.entries}
        ours = []
        for release in releases:
            old = self._find(release, catalog, publication)
            bundle = self._bundle(release, old, catalog, publication)
            bundle[_SELECTOR] = self._selector(release, bundle, selectors, publication)
            if (
                self.selector_version is None
                and (was := str(old.get(_SELECTOR, bundle[_SELECTOR]))) != bundle[_SELECTOR]
            ):
                publication.refusals.append(
                    f"{release.manifest.model}: it is published for selector {was}, whose cars would lose it, since "
                    f"its `catalog.extra` says {bundle[_SELECTOR]}: correct that, or give --selector-version"
                )
            catalog.put(old, bundle)
            ours.append(bundle)
        for bundle, release in zip(ours, releases, strict=True):
            sha256 = bundle["models"][0]["artifact"]["download_uri"]["sha256"]
            catalog.written[label_of(_distinct_name(bundle, catalog), release.is_egpu), sha256] = release

        publication.refusals += _shared_indexes(catalog, publication.site.read(catalog.name))
        others = [bundle for bundle in catalog.entries if bundle not in ours]
        names = {name for bundle in ours for name in _file_names(bundle)}
        for bundle in others:
            if shared := names & _file_names(bundle):  # a car keeps all of its models in one folder
                publication.refusals.append(
                    f"the bundle {bundle['short_name']} has a file {min(shared)} too: --remove it"
                )
        before, commit = catalog.content.get("tinygrad_ref"), releases[0].manifest.tinygrad_commit
        if before and not commit:
            publication.notes.append(f"nothing shows that the target's tinygrad is the catalog's, {before}")
        catalog.content["tinygrad_ref"] = (before if others else None) or commit or before or ""

    def _find(self, release: ListedRelease, catalog: CatalogFile, publication: Publication) -> CatalogEntry:
        """The fork writes its short names in capitals, and bundles that share one differ in their `ref`."""
        name, ref = self.id_of(release.manifest.model, release.listing), release.listing["extra"].get("ref")
        claimed = [each.listing["extra"].get("ref") or "" for each in publication.releases]
        alike = [
            bundle
            for bundle in catalog.entries
            if bundle["short_name"].lower() == name.lower()
            if (bundle.get("ref") == ref if ref else bundle.get("ref") not in claimed)
            or _file_name(release) in _file_names(bundle)
        ]
        return max(alike, key=lambda bundle: (bundle.get("ref") == ref, bundle["short_name"] == name), default={})

    def _bundle(
        self, release: ListedRelease, old: CatalogEntry, catalog: CatalogFile, publication: Publication
    ) -> CatalogEntry:
        manifest, listing, name = release.manifest, release.listing, release.manifest.model
        if len(self._paths) == 1 and old.get("is_big", release.is_egpu) != release.is_egpu:
            publication.refusals.append(
                f"{name}: {catalog.name} lists it for other hardware: give the eGPU a catalog of its own, "
                "as in --catalog PATH,EGPU_PATH"
            )
        files = [{"type": "chunked", "artifact": _artifact(release, publication)}]
        facts = {"runner": "tinygrad", "models": files, "is_big": release.is_egpu}
        extra = publication.extra_keys(release, facts)
        is_new, old = not old, old or self._new_bundle(release, catalog, publication)
        if not (generation := listing["generation"] or extra.get("generation") or old.get("generation")):
            publication.refusals.append(
                f"{name}: sunnypilot reads a model's outputs by its generation, which is never guessed: "
                "give the model `catalog: {generation: N}`"
            )
        folder = {"folder": listing["series"]} if listing["series"] else {}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        bundle = {
            **old,
            "display_name": release.display_name(old.get("display_name")),
            "is_20hz": manifest.frame_skip > 1 or manifest.stateful,
            "runner": "tinygrad",
            "generation": str(generation or 0),
            "build_time": old.get("build_time", now) if old.get("models") == files else now,
            "overrides": old.get("overrides", {}) | folder | listing["overrides"],
            **facts,
            **extra,
        }
        # A car takes a key that is missing for one that is empty, so a published bundle does not gain those.
        return {key: value for key, value in bundle.items() if value or is_new or key in old or key in extra}

    def _new_bundle(self, release: ListedRelease, catalog: CatalogFile, publication: Publication) -> CatalogEntry:
        """Cars know their chosen model by its `ref`, and steer by its `overrides`, so those outlast a catalog."""
        name, usual_path = release.manifest.model, _PATHS[release.is_egpu]
        paths = (catalog.name, *publication.recent, usual_path)
        found = (self._find(release, publication.site.read(path), publication) for path in paths)
        earlier = next((each for each in found if each and bool(each.get("is_big")) == release.is_egpu), {})
        identity = {
            "short_name": name,
            "ref": hashlib.sha256(f"{usual_path} {name}".encode()).hexdigest()[:40],
            "environment": "development",
        }
        taken = [
            each.get("index") for each in (*catalog.entries, *(each.listing["extra"] for each in publication.releases))
        ]
        index = 1 + max((each for each in taken if isinstance(each, int)), default=-1)
        kept = {key: value for key, value in earlier.items() if key != _SELECTOR}
        return identity | kept | {"index": index}

    def _selector(
        self, release: ListedRelease, bundle: CatalogEntry, used: Collection[str], publication: Publication
    ) -> str:
        """A car shows only the bundles whose selector version is exactly its own."""
        (container,) = release.manifest.exports["sunnypilot"].files.values()
        if (selector := bundle.get(_SELECTOR) if self.selector_version is None else self.selector_version) is None:
            if len(used) > 1:
                raise KilnError("the catalog has bundles for several selectors: choose one with --selector-version")
            selector = min(used, default=FIRST_SPTG_SELECTOR - (container != SPTG))
            if not used:
                publication.notes.append(
                    f"the bundles are for selector {selector}: if your fork's REQUIRED_JSON_VERSION is another, "
                    "give it with --selector-version"
                )
        if problem := _container_problem(container, selector):
            publication.refusals.append(
                f"{release.manifest.model}: {problem}: change the export's `container`, or --selector-version"
            )
        return str(selector)


def _shared_indexes(catalog: CatalogFile, before: CatalogFile) -> Iterator[str]:
    """A car may ask for a download by its index. What the published catalog has twice already is not ours to refuse."""

    def place(bundle: CatalogEntry) -> tuple[str, str]:
        return str(bundle.get(_SELECTOR)), str(bundle.get("index"))

    published = {(bundle["short_name"], str(bundle.get("index"))) for bundle in before.entries}
    for shared, count in Counter(map(place, catalog.entries)).items():
        bundles = [bundle for bundle in catalog.entries if place(bundle) == shared] if count > 1 else []
        if any((bundle["short_name"], shared[1]) not in published for bundle in bundles):
            names = " and ".join(bundle["short_name"] for bundle in bundles)
            yield f"{names} would share the index {shared[1]}, and a car could mix them up: change `extra.index`"


def _container_for(selector: object) -> str:
    return SPTG if str(selector).isdecimal() and int(str(selector)) >= FIRST_SPTG_SELECTOR else "oob"


def _container_problem(container: str | None, selector: object) -> str | None:
    wanted = _container_for(selector)
    return None if container == wanted else f"its file is {container}, and selector {selector} loads only {wanted}"


def _distinct_name(bundle: CatalogEntry, catalog: CatalogFile) -> str:
    name: str = bundle["short_name"]
    is_shared = len({str(each.get("ref")) for each in catalog.entries if each["short_name"] == name}) > 1
    return f"{name}@{bundle.get('ref')!s:.8}" if is_shared else name


def _file_name(release: ListedRelease) -> str:
    """A car keeps both builds of a model in one folder, so the eGPU's needs a name of its own."""
    (file,) = release.manifest.exports["sunnypilot"].files
    return PurePosixPath(file).name.removesuffix("_tinygrad.pkl") + "_egpu" * release.is_egpu + "_tinygrad.pkl"


def _artifact(release: ListedRelease, publication: Publication) -> CatalogEntry:
    (file,) = release.manifest.exports["sunnypilot"].files
    name, sha256 = _file_name(release), release.manifest.files[file].sha256
    remote = f"models/{release.manifest.model}/{sha256[:16]}/{name}"
    url = url_of(remote, publication.site.base_url)
    artifact: CatalogEntry = {"file_name": name, "download_uri": {"url": url, "sha256": sha256}}
    if chunks := publication.add_file(release, file, remote, in_chunks=False):
        if "?" in url:
            raise KilnError(
                "a car adds each chunk's suffix to the very end of a URL, so the base URL can have no query"
            )
        artifact["chunks"] = [
            {"file_name": PurePosixPath(each.name).name, "sha256": each.blob.sha256} for each in chunks
        ]
    return artifact


def _listed_file(artifact: CatalogEntry) -> ListedFile:
    url, hashes = artifact["download_uri"]["url"], [chunk["sha256"].lower() for chunk in artifact.get("chunks", [])]
    pieces = dict(zip(parts.part_names(url, "chunks", len(hashes)), hashes, strict=True))
    return ListedFile(artifact["download_uri"]["sha256"].lower(), None, pieces or {url: None})


def _file_names(bundle: CatalogEntry) -> set[str]:
    return {each["artifact"]["file_name"] for each in bundle.get("models", [])}


CATALOG = SunnypilotCatalog
