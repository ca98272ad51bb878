"""StarPilot's catalogs. An export with `catalog: v26` goes into that generation's, and any other into v25's."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, Literal

from modelkiln_runtime.format import parts
from stages.forks.catalog_format import Artifact, CatalogFormat, ListedFile
from stages.forks.publication import CatalogEntry, CatalogFile, ListedRelease, Publication, Site, label_of
from stages.forks.starpilot import rules
from stages.forks.starpilot.export_starpilot import StarPilot
from stages.forks.starpilot.rules import EGPU_BUILDS, V25, V26

_V26_PATH = "manifests/model_names_v26.json"
# A v25 car asks a Hugging Face bucket for the first, and any other host for the second.
_V25_BUCKET_PATH, _V25_PATH = "manifests/model_names_v25.json", "Models/model_names_v25.json"
_BUCKET_URL = re.compile(r"huggingface\.co/buckets/|/buckets/[^/]+/[^/]+/resolve")
# These keys describe the file that is replaced, and a downloader may prefer them to the keys that we write.
KEYS_OF_FILE = ("artifact_", "download_", "runtime_artifacts", "conversion_provenance", "validation")
_URL_KEYS = ("artifact_url", "download_url")  # v25 prefers these to a file's name
_RUNNER_REVISION = 2  # a v26 car takes the newest of an entry's `runtime_artifacts` that needs no later runner


@dataclass
class _StarPilotFile:
    artifact_sha256: str | None = None
    artifact_size: int | None = None
    artifact_chunk_count: int | None = None
    min_runner_revision: int = 0


@dataclass
class _StarPilotEntry:
    id: str
    name: str = ""
    artifact_sha256: str | None = None
    artifact_size: int | None = None
    artifact_chunk_count: int | None = None
    accelerator_artifacts: dict[str, _StarPilotFile] = field(default_factory=dict)
    runtime_artifacts: list[_StarPilotFile] = field(default_factory=list)


class StarPilotCatalog(CatalogFormat):
    export, list_key, entry_type = "starpilot", "models", _StarPilotEntry

    def paths(self, site: Site) -> Sequence[str]:
        return _V26_PATH, _V25_BUCKET_PATH if _BUCKET_URL.search(site.base_url or "") else _V25_PATH

    def paths_to_remove_from(self, site: Site) -> Sequence[str]:
        """A v25 catalog in the other layout may be copied to where cars ask for that, so it is kept up to date."""
        asked = self.paths(site)
        return [*asked, *(path for path in (_V25_BUCKET_PATH, _V25_PATH) if path not in asked and site.has(path))]

    def paths_of(self, release: ListedRelease, publication: Publication) -> Sequence[str]:
        paths = self.paths_to_remove_from(publication.site)
        return [path for path in paths if _generation(path) == _export(release).generation]

    def commit_of(self, release: ListedRelease) -> str | None:
        return _revision(release)

    def artifacts(self, catalog: CatalogFile) -> list[Artifact]:
        return [artifact for artifact, _ in _described(catalog)]

    def problems(self, catalog: CatalogFile) -> list[str]:
        size = len(catalog.encode() if catalog.has_changed else catalog.published or b"")
        return rules.catalog_problems(_generation(catalog.name), catalog.content, size)

    def update(self, catalog: CatalogFile, releases: Sequence[ListedRelease], publication: Publication) -> None:
        for release in releases:
            _add(release, catalog, publication)
        if _generation(catalog.name) == V26:
            revision = _revision(releases[0])
            if (before := catalog.content.get("compiler_revision", revision)) != revision:
                publication.notes.append(
                    f"cars that still run the compiler revision {before} will refuse the new catalog"
                )
            head = {"generation": V26.name, "compiler_revision": revision, "artifact_abi": V26.artifact_format}
            catalog.content |= head

    def remove(self, catalog: CatalogFile, labels: Collection[str]) -> list[str]:
        removed = catalog.remove(labels)
        for entry in list(catalog.entries):
            if (label := label_of(entry["id"], True)) in labels and (
                entry.pop(EGPU_BUILDS, None) or (entry.get("uses_external_gpu") and catalog.remove([entry["id"]]))
            ):
                removed.append(label)
        return removed

    def interim(
        self, old: CatalogFile, new: CatalogFile, replaced: Collection[str], copies: Mapping[str, str]
    ) -> CatalogFile:
        # A v25 car deletes a model that is not listed, but an entry can give it another name to download.
        if _generation(old.name) == V25:
            for artifact, keys in list(_described(old)):
                if copy := copies.get(artifact.addresses[0]):
                    keys["artifact_filename"] = PurePosixPath(parts.whole_of(copy) or copy).name
                    for key in _URL_KEYS:
                        keys.pop(key, None)
            return old
        # v26 can only leave entries out. It has the new revision, so a car with the old one keeps its own catalog.
        self.remove(new, [each.label for each in self.artifacts(new) if any(a in replaced for a in each.addresses)])
        return new

    def index(
        self, releases: Sequence[ListedRelease], settings: Mapping[str, Any], leave_out: Callable[[str, str], None]
    ) -> dict[str, Any]:
        """It states one ABI and one revision for all, so it lists the models of the commonest pair, preferring v26."""
        accepted = []
        for release in releases:
            # Made-up weights are there to try things out, and no car is to run them.
            running = [] if release.manifest.synthetic else _model_problems(release)
            if problems := _entry_problems(release, _entry(release)) + running:
                leave_out(release.manifest.model, "; ".join(problems))
            else:
                accepted.append(release)
        counts = Counter(map(_abi_and_revision, accepted))
        abi, revision = max(counts, key=lambda pair: (bool(pair[0]), counts[pair]), default=(None, None))
        entries = []
        for release in accepted:
            if _abi_and_revision(release) == (abi, revision):
                entries.append(_entry(release))
            else:
                leave_out(
                    release.manifest.model, "its export has another `catalog` or compiler revision than the others"
                )
        generation = settings["generation"] or (V26.name if abi else None)
        return {"generation": generation, "compiler_revision": revision, "artifact_abi": abi, "models": entries}


def _generation(path: str) -> rules.Generation:
    return V26 if path == _V26_PATH else V25


def _file_path(catalog: CatalogFile, model: str, accelerator: str | None = None, file_name: str | None = None) -> str:
    top = "Models" if catalog.name == _V25_PATH else "models"
    usual = f"{model}_driving_{f'{accelerator}_' if accelerator else ''}tinygrad.pkl"
    return f"{top}/{_generation(catalog.name).name}/{model}/{file_name or usual}"


def _described(catalog: CatalogFile) -> Iterator[tuple[Artifact, CatalogEntry]]:
    """Each artifact that a car would download, and the part of its entry that describes it."""
    generation = _generation(catalog.name)
    for entry in catalog.entries:
        own = entry
        if generation == V26:
            variants = {each.get("min_runner_revision", 0): each for each in entry.get("runtime_artifacts", [])}
            own = variants.get(max((each for each in variants if each <= _RUNNER_REVISION), default=None), entry)
        builds = entry.get(EGPU_BUILDS, {})
        for accelerator, keys in ((None, own), (generation.accelerator, builds.get(generation.accelerator))):
            if keys and (artifact := _artifact(catalog, entry, accelerator, keys)):
                yield artifact, keys


def _artifact(
    catalog: CatalogFile, entry: CatalogEntry, accelerator: str | None, keys: CatalogEntry
) -> Artifact | None:
    model, is_v25 = entry["id"], _generation(catalog.name) == V25
    address = usual = _file_path(catalog, model, accelerator)
    noticed_by: Literal["hash", "size", "nothing"] = "hash"
    if is_v25:
        if (keys.get("artifact_format") or V25.artifact_format) != V25.artifact_format:
            return None
        named = _file_path(catalog, model, accelerator, keys.get("artifact_filename"))
        address = str(next(filter(None, map(keys.get, _URL_KEYS)), named))
        is_built_in = model == rules.BUILT_INTO_V25 and not accelerator
        noticed_by = "nothing" if is_built_in else "size"
    elif not keys.get("artifact_sha256"):
        return None
    count = min(keys.get("artifact_chunk_count") or 0, rules.MAX_CHUNKS)
    pieces = dict.fromkeys(parts.part_names(address, "chunks", count) or [address])
    index = parts.index_name(address, "chunks") if count > 0 and is_v25 else None
    file = ListedFile((keys.get("artifact_sha256") or "").lower(), keys.get("artifact_size"), pieces, index)
    commit = None if is_v25 else (keys if accelerator else catalog.content).get("compiler_revision")
    is_egpu = bool(accelerator or entry.get("uses_external_gpu"))
    artifact = Artifact(model, is_egpu, [file], commit=commit, is_bound_to_commit=not is_v25, noticed_by=noticed_by)
    if not address.endswith(f"/{usual}"):
        return artifact
    return replace(artifact, served_from=[usual + each.removeprefix(address) for each in artifact.addresses])


def _export(release: ListedRelease) -> StarPilot:
    return StarPilot(**release.manifest.exports["starpilot"].options)


def _revision(release: ListedRelease) -> str | None:
    return _export(release).compiler_revision or release.manifest.tinygrad_commit


def _abi_and_revision(release: ListedRelease) -> tuple[str | None, str | None]:
    return V26.artifact_format if _export(release).generation == V26 else None, _revision(release)


def _entry(release: ListedRelease, default_name: str | None = None) -> CatalogEntry:
    listing, manifest = release.listing, release.manifest
    (file,) = manifest.exports["starpilot"].files
    bundle = manifest.files[file]
    return {
        "id": manifest.model,
        "name": release.display_name(default_name),
        "version": manifest.behavior_version,
        "series": listing["series"] or "",
        "released": listing["released"] or "",
        "community_favorite": bool(listing["community_favorite"]),
        "uses_external_gpu": release.is_egpu,
        "artifact_format": listing["artifact_format"] or _export(release).generation.artifact_format,
        "artifact_sha256": bundle.sha256,
        "artifact_size": bundle.size,
        "artifact_chunk_count": len(bundle.parts) if parts.index_name(file, "chunks") in bundle.index else 0,
    }


def _add(release: ListedRelease, catalog: CatalogFile, publication: Publication) -> None:
    manifest, name, generation = release.manifest, release.manifest.model, _export(release).generation
    (file,) = manifest.exports["starpilot"].files
    old = catalog.find(name)
    new = _entry(release, old.get("name"))
    problems = _entry_problems(release, new) + _model_problems(release) + _change_problems(old, new)
    if release.is_egpu and not old and name in publication.also_on_comma:
        problems.append(
            "it would be listed for the eGPU alone, which an id can never undo: publish both of its targets"
        )
    publication.refusals += [f"{name}: {problem}" for problem in problems]
    if generation == V25 and name == rules.BUILT_INTO_V25:
        publication.notes.append(f"{name}: cars have it built in, and never download it")
    if generation == V26 and not manifest.tinygrad_commit:
        publication.notes.append(f"{name}: nothing shows that its tinygrad is the `compiler_revision` that it states")

    # An eGPU build of an id that is published for the comma device joins that entry.
    accelerator = generation.accelerator if old and release.is_egpu and not old.get("uses_external_gpu") else None
    replaced = old.get(EGPU_BUILDS, {}).get(accelerator, {}) if accelerator else old
    remote, sha256 = _file_path(catalog, name, accelerator), new["artifact_sha256"]
    is_new = replaced.get("artifact_sha256") != sha256
    # Given no chunk count, v25 falls back on any chunks that it finds, and does not check them.
    in_chunks = generation == V25 and bool(
        replaced.get("artifact_chunk_count") or (is_new and publication.site.has(parts.index_name(remote, "chunks")))
    )
    new["artifact_chunk_count"] = len(publication.add_file(release, file, remote, in_chunks))
    if is_new and not accelerator and old.get(EGPU_BUILDS):
        built = (each.manifest.model for each in publication.releases if each.is_egpu)
        if name not in built:
            publication.notes.append(f"{name}: its eGPU build stays as it was, until you publish that target too")
    catalog.written[label_of(name, release.is_egpu), sha256] = release

    kept = {key: value for key, value in replaced.items() if not key.startswith(KEYS_OF_FILE) or key in new}
    facts = {key: value for key, value in new.items() if key.startswith("artifact_")}
    if accelerator:
        build = kept | facts | {"execution_device": "AMD", "compiler_revision": _revision(release)}
        if generation == V25 and not (build["compiler_revision"] and "compiler_revision" in kept):
            del build["compiler_revision"]  # only v26 reads it
        if generation == V26 or not replaced:
            old["model_lab_eligible"] = release.listing["extra"].get("model_lab_eligible", True)
        old[EGPU_BUILDS] = old.get(EGPU_BUILDS, {}) | {accelerator: build}
        return
    facts |= {key: new[key] for key in ("id", "version", "uses_external_gpu")}
    extra = publication.extra_keys(release, facts, (*KEYS_OF_FILE, EGPU_BUILDS))
    # What the registry leaves unset neither changes an entry nor adds to it.
    told = {key for key in new if release.listing.get(key) is not None}
    said = {key: value for key, value in new.items() if value or key in told or key.startswith("artifact_")}
    catalog.put(old, kept | said | {key: value for key, value in extra.items() if key not in told})


def _entry_problems(release: ListedRelease, entry: CatalogEntry) -> list[str]:
    manifest, export = release.manifest, _export(release)
    problems = export.listing_problems(manifest.model, entry) + export.option_problems(manifest.tinygrad_commit)
    return problems + rules.size_problems(entry["artifact_size"])


def _model_problems(release: ListedRelease) -> list[str]:
    interfaces, version = release.manifest.interfaces, release.manifest.behavior_version
    return rules.runner_problems(interfaces, version) + rules.slice_problems(interfaces, version)


def _change_problems(old: CatalogEntry, new: CatalogEntry) -> list[str]:
    problems = []
    if old and old.get("version") != new["version"]:
        problems.append(
            f"it is published as {old.get('version')}, and an id may not change its version: give it a new id"
        )
    if old.get("uses_external_gpu") and not new["uses_external_gpu"]:
        problems.append("it is published for the eGPU, and an id may not change its hardware: give it a new id")
    return problems


CATALOG = StarPilotCatalog
