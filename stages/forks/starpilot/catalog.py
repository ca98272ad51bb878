"""StarPilot's catalogs. An export with `catalog: v26` goes into that generation's, and any other into v25's."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelkiln_runtime.format import parts
from stages.forks.catalog_format import CatalogFormat
from stages.forks.publication import CatalogEntry, CatalogFile, ListedRelease, Publication
from stages.forks.starpilot import rules
from stages.forks.starpilot.export_starpilot import StarPilot
from stages.forks.starpilot.rules import V25, V26

_MAX_ARTIFACT_BYTES = 2 << 30
_MAX_CATALOG_BYTES = 2 << 20
_EGPU_BUILDS = "accelerator_artifacts"
# These keys describe the file that is replaced, and a downloader may prefer them to the keys that we write.
_KEYS_OF_OLD_FILE = ("artifact_", "download_", "runtime_artifacts", "conversion_provenance", "validation")


@dataclass
class _StarPilotEntry:
    id: str
    name: str = ""
    accelerator_artifacts: dict[str, CatalogEntry] = field(default_factory=dict)


class StarPilotCatalog(CatalogFormat):
    export, list_key, entry_type = "starpilot", "models", _StarPilotEntry

    def path_of(self, release: ListedRelease) -> str:
        return _export(release).generation.catalog_path

    def paths_to_remove_from(self, releases: Sequence[ListedRelease]) -> Sequence[str]:
        return V25.catalog_path, V26.catalog_path

    def update(self, catalog: CatalogFile, releases: Sequence[ListedRelease], publication: Publication) -> None:
        for release in releases:
            _add(release, catalog, publication)
        if catalog.name == V26.catalog_path:
            _state_revision(releases, catalog, publication)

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
        "community_favorite": listing["community_favorite"],
        "uses_external_gpu": manifest.toolchain.dev.is_external,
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
    publication.refusals += [f"{name}: {problem}" for problem in problems]
    if generation == V26 and not manifest.tinygrad_commit:
        publication.notes.append(f"{name}: nothing shows that its tinygrad is the `compiler_revision` that it states")

    # An eGPU build of an id that is published for the comma device joins that entry.
    accelerator = generation.accelerator
    joins = bool(old and new["uses_external_gpu"] and not old.get("uses_external_gpu"))
    replaced = old.get(_EGPU_BUILDS, {}).get(accelerator, {}) if joins else old
    remote = f"models/{generation.name}/{name}/{name}_driving_{f'{accelerator}_' * joins}tinygrad.pkl"
    # Given no chunk count, v25 falls back on any chunks that it finds, and does not check them.
    index = parts.index_name(remote, "chunks")
    in_chunks = generation == V25 and bool(replaced.get("artifact_chunk_count") or publication.read(index))
    new["artifact_chunk_count"] = len(publication.add_file(release, file, remote, in_chunks))
    if replaced.get("artifact_sha256") not in (None, new["artifact_sha256"]):
        publication.notes.append(
            f"{name}: StarPilot fixes its file's name, so downloads of it fail from when that is replaced "
            "until the catalog is"
        )
        if generation == V25 and replaced.get("artifact_size") == new["artifact_size"]:
            publication.notes.append(f"{name}: cars that have it will keep the old file, since v25 compares only sizes")
        if not joins and old.get(_EGPU_BUILDS):
            publication.notes.append(f"{name}: its eGPU build stays as it was, until you publish that target too")

    if joins:
        build = {key: value for key, value in new.items() if key.startswith("artifact_")}
        build |= {"execution_device": "AMD", "compiler_revision": _revision(release)}
        catalog.put(old | {"model_lab_eligible": True, _EGPU_BUILDS: old.get(_EGPU_BUILDS, {}) | {accelerator: build}})
        return
    kept = {key: value for key, value in old.items() if not key.startswith(_KEYS_OF_OLD_FILE) or key in new}
    unset = [key for key in ("series", "released", "community_favorite") if not new[key]]
    catalog.put(kept | new | {key: old[key] for key in unset if key in old})


def _entry_problems(release: ListedRelease, entry: CatalogEntry) -> list[str]:
    manifest, export = release.manifest, _export(release)
    problems = export.listing_problems(manifest.model, entry) + export.option_problems(manifest.tinygrad_commit)
    if entry["artifact_size"] > _MAX_ARTIFACT_BYTES:
        problems.append(f"its file has {entry['artifact_size']} bytes, and StarPilot takes at most 2 GiB")
    return problems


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


def _state_revision(releases: Sequence[ListedRelease], catalog: CatalogFile, publication: Publication) -> None:
    """The catalog states one compiler revision for all its files, and the runner refuses a file that has another."""
    revision, *others = dict.fromkeys(map(_revision, releases))
    if others:
        publication.refusals.append(
            f"a catalog has one compiler revision, and the models have {revision} and {others[0]}"
        )
    before = catalog.content.get("compiler_revision", revision)
    # An eGPU build leaves the file of the entry that it joins as it was.
    joined = {release.manifest.model for release in releases if release.manifest.toolchain.dev.is_external}
    older = [*catalog.untouched, *(each for each in catalog.entries if each["id"] in joined and _EGPU_BUILDS in each)]
    behind = [entry["id"] for entry in older if "artifact_sha256" in entry and before != revision]
    behind += [
        entry["id"]
        for entry in catalog.entries
        if any(build.get("compiler_revision") != revision for build in entry.get(_EGPU_BUILDS, {}).values())
    ]
    if behind:
        publication.refusals.append(
            f"{catalog.name} would state the compiler revision {revision}, and still list files of {before} for "
            f"{', '.join(dict.fromkeys(behind))}: publish those too, or --remove them"
        )
    elif before != revision:
        publication.notes.append(f"cars that still run the compiler revision {before} will refuse the new catalog")
    catalog.content |= {"generation": V26.name, "compiler_revision": revision, "artifact_abi": V26.artifact_format}
    if len(catalog.encode()) > _MAX_CATALOG_BYTES:
        publication.refusals.append(f"{catalog.name} would be over the 2 MiB that StarPilot reads")


CATALOG = StarPilotCatalog
