"""sunnypilot's catalog. It gives each file's URL, so a file lies in a folder that is named by its content."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import quote

from msgspec import Struct

from modelkiln_runtime.errors import KilnError
from pipeline.releases.catalog import Listed, display_name, url_prefix
from pipeline.releases.publish.publication import Catalog, Entry, Publication

_CATALOG, _EGPU_CATALOG = "docs/driving_models_v26.json", "docs/driving_models_chestnut_v32.json"
_SELECTOR_VERSIONS = {"sptg": 21, "oob": 20}  # the newest that were seen to take each container
_SELECTOR = "minimum_selector_version"


class _Model(Struct):
    artifact: Entry = {}


class _Bundle(Struct):
    short_name: str
    display_name: str = ""
    index: int = 0
    overrides: dict[str, str] = {}
    models: list[_Model] = []


def lay_out(models: Sequence[Listed], publication: Publication) -> None:
    if models and not publication.base_url:
        raise KilnError("sunnypilot's catalog holds whole URLs: say with --base-url where the destination is served")
    is_big = any(model.manifest.toolchain.dev.is_external for model in models)
    catalog = publication.catalog(_EGPU_CATALOG if is_big else _CATALOG, "bundles", _Bundle)
    if not models:
        return
    containers = {each for model in models for each in model.manifest.exports["sunnypilot"].files.values()}
    selector = _selector_version(catalog, "sptg" if containers == {"sptg"} else "oob", publication)
    for model in models:
        catalog.put(_bundle(model, catalog, publication) | {"is_big": is_big, _SELECTOR: selector})

    ours = {name for entry in catalog.entries if entry not in catalog.kept for name in _file_names(entry)}
    for entry in catalog.kept:
        if shared := ours & _file_names(entry):  # a car keeps all of its models in one folder
            publication.refusals.append(f"the bundle {entry['short_name']} has a file {min(shared)} too: --remove it")
    before, commit = catalog.head.get("tinygrad_ref"), models[0].manifest.tinygrad_commit
    if before and commit and before != commit and catalog.kept and containers != {"sptg"}:
        publication.refusals.append(
            f"{catalog.name} lists pickles of tinygrad {before}, and these are of {commit}: "
            "publish all of its models, --remove the others, or start another --catalog"
        )
    if before and not commit:
        publication.notes.append(f"nothing shows that the target's tinygrad is the catalog's, {before}")
    catalog.head["tinygrad_ref"] = (before if catalog.kept else None) or commit or before or ""


def _selector_version(catalog: Catalog, container: str, publication: Publication) -> str:
    """A car shows only the bundles that have exactly its own."""
    if publication.selector_version is not None:
        return str(publication.selector_version)
    if len(used := {str(entry.get(_SELECTOR)) for entry in catalog.entries}) > 1:
        raise KilnError(f"{catalog.name} has bundles for several selectors: choose one with --selector-version")
    if not used:
        publication.notes.append(
            f"the bundles are for selector {_SELECTOR_VERSIONS[container]}: if your fork's REQUIRED_JSON_VERSION "
            "is another, give it with --selector-version"
        )
    return min(used, default=str(_SELECTOR_VERSIONS[container]))


def _bundle(model: Listed, catalog: Catalog, publication: Publication) -> Entry:
    manifest, listing, name = model.manifest, model.listing, model.manifest.model
    old = catalog.find(name)
    if not (generation := listing.generation or old.get("generation")):
        publication.refusals.append(
            f"{name}: sunnypilot reads a model's outputs by its generation, which is never guessed: "
            "give the model `catalog: {generation: N}`"
        )
    files = [{"type": "chunked", "artifact": _artifact(model, publication)}]
    overrides = old.get("overrides", {}) | ({"folder": listing.series} if listing.series else {}) | listing.overrides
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
        "display_name": display_name(model, old.get("display_name")),
        "is_20hz": manifest.frame_skip > 1 or manifest.stateful,
        "runner": "tinygrad",
        "generation": str(generation),
        "build_time": old.get("build_time", now) if old.get("models") == files else now,
        "overrides": overrides,
        "models": files,
    }


def _artifact(model: Listed, publication: Publication) -> Entry:
    (file,) = model.manifest.exports["sunnypilot"].files
    name, sha256 = PurePosixPath(file).name, model.manifest.files[file].sha256
    remote = f"models/{model.manifest.model}/{sha256[:16]}/{name}"
    artifact: Entry = {
        "file_name": name,
        "download_uri": {"url": url_prefix(publication.base_url) + quote(remote), "sha256": sha256},
    }
    if chunks := publication.add(model, file, remote, in_chunks=False):
        artifact["chunks"] = [
            {"file_name": PurePosixPath(each.name).name, "sha256": each.blob.sha256} for each in chunks
        ]
    return artifact


def _file_names(bundle: Entry) -> set[str]:
    return {each.get("artifact", {}).get("file_name") for each in bundle.get("models", [])}
