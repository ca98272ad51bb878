"""StarPilot's bucket. An export with `catalog: v26` goes into that generation's catalog, and any other into v25's."""

from collections.abc import Sequence

from msgspec import Struct

from modelkiln_runtime.format import parts
from pipeline.releases.catalog import Listed, starpilot_entry
from pipeline.releases.publish.publication import Catalog, Entry, Publication
from stages.forks.starpilot.export_starpilot import ABI, StarPilot

_MAX_ARTIFACT_BYTES = 2 << 30
_MAX_CATALOG_BYTES = 2 << 20
_VARIANTS = "accelerator_artifacts"
_ACCELERATORS = {"v25": "chestnut", "v26": "amd"}
# Keys that describe an earlier file, and that a downloader may prefer to ours.
_OF_THE_FILE = ("artifact_", "download_", "runtime_artifacts", "conversion_provenance", "validation")


class _Entry(Struct):
    id: str
    name: str = ""
    accelerator_artifacts: dict[str, Entry] = {}


def lay_out(models: Sequence[Listed], publication: Publication) -> None:
    for generation in _ACCELERATORS:
        own = [model for model in models if (_export(model).catalog or "v25") == generation]
        if not own and not publication.removing:
            continue
        catalog = publication.catalog(f"manifests/model_names_{generation}.json", "models", _Entry)
        for model in own:
            _add(model, generation, catalog, publication)
        if own and generation == "v26":
            _state_revision(own, catalog, publication)


def _export(model: Listed) -> StarPilot:
    return StarPilot(**model.manifest.exports["starpilot"].options)


def _revision(model: Listed) -> str | None:
    return _export(model).compiler_revision or model.manifest.tinygrad_commit


def _add(model: Listed, generation: str, catalog: Catalog, publication: Publication) -> None:
    manifest, name = model.manifest, model.manifest.model
    (file,) = manifest.exports["starpilot"].files
    old = catalog.find(name)
    new = starpilot_entry(model, old.get("name"))
    publication.refusals += [f"{name}: {problem}" for problem in _problems(model, old, new)]
    if generation == "v26" and not manifest.tinygrad_commit:
        publication.notes.append(f"{name}: nothing shows that its tinygrad is the `compiler_revision` that it states")

    accelerator = _ACCELERATORS[generation]
    is_variant = bool(old and new["uses_external_gpu"] and not old.get("uses_external_gpu"))
    replaced = old.get(_VARIANTS, {}).get(accelerator, {}) if is_variant else old
    remote = f"models/{generation}/{name}/{name}_driving_{f'{accelerator}_' * is_variant}tinygrad.pkl"
    # Given no chunk count, v25 falls back on any chunks that it finds, and does not check them.
    index = parts.index_name(remote, "chunks")
    in_chunks = generation == "v25" and bool(
        replaced.get("artifact_chunk_count") or publication.destination.read(index)
    )
    new["artifact_chunk_count"] = len(publication.add(model, file, remote, in_chunks))
    if replaced.get("artifact_sha256") not in (None, new["artifact_sha256"]):
        publication.notes.append(
            f"{name}: StarPilot fixes its file's name, so downloads of it fail from when that is replaced "
            "until the catalog is"
        )
        if generation == "v25" and replaced.get("artifact_size") == new["artifact_size"]:
            publication.notes.append(f"{name}: cars that have it will keep the old file, since v25 compares only sizes")
        if not is_variant and old.get(_VARIANTS):
            publication.notes.append(f"{name}: its eGPU build stays as it was, until you publish that target too")

    if is_variant:
        variant = {key: value for key, value in new.items() if key.startswith("artifact_")}
        variant |= {"execution_device": "AMD", "compiler_revision": _revision(model)}
        catalog.put(old | {"model_lab_eligible": True, _VARIANTS: old.get(_VARIANTS, {}) | {accelerator: variant}})
        return
    kept = {key: value for key, value in old.items() if not key.startswith(_OF_THE_FILE) or key in new}
    unset = [key for key in ("series", "released", "community_favorite") if not new[key]]
    catalog.put(kept | new | {key: old[key] for key in unset if key in old})


def _problems(model: Listed, old: Entry, new: Entry) -> list[str]:
    manifest, export = model.manifest, _export(model)
    problems = export.listing_problems(manifest.model, new)
    problems += export.model_problems(manifest.interfaces, manifest.behavior_version)
    problems += export.revision_problems(manifest.tinygrad_commit)
    if new["artifact_size"] > _MAX_ARTIFACT_BYTES:
        problems.append(f"its file has {new['artifact_size']} bytes, and StarPilot takes at most 2 GiB")
    if old and old.get("version") != new["version"]:
        problems.append(
            f"it is published as {old.get('version')}, and an id may not change its version: give it a new id"
        )
    if old.get("uses_external_gpu") and not new["uses_external_gpu"]:
        problems.append("it is published for the eGPU, and an id may not change its hardware: give it a new id")
    return problems


def _state_revision(models: Sequence[Listed], catalog: Catalog, publication: Publication) -> None:
    """The catalog states one for all, and the runner refuses a file that has another."""
    revision, *others = dict.fromkeys(map(_revision, models))
    if others:
        publication.refusals.append(
            f"a catalog has one compiler revision, and the models have {revision} and {others[0]}"
        )
    before = catalog.head.get("compiler_revision", revision)
    # An eGPU build leaves the file of the entry that it joins as it was.
    joined = {model.manifest.model for model in models if model.manifest.toolchain.dev.is_external}
    older = [*catalog.kept, *(each for each in catalog.entries if each["id"] in joined and _VARIANTS in each)]
    behind = [entry["id"] for entry in older if "artifact_sha256" in entry and before != revision]
    behind += [
        entry["id"]
        for entry in catalog.entries
        if any(variant.get("compiler_revision") != revision for variant in entry.get(_VARIANTS, {}).values())
    ]
    if behind:
        publication.refusals.append(
            f"{catalog.name} would state the compiler revision {revision}, and still list files of {before} for "
            f"{', '.join(dict.fromkeys(behind))}: publish those too, or --remove them"
        )
    elif before != revision:
        publication.notes.append(f"cars that still run the compiler revision {before} will refuse the new catalog")
    catalog.head |= {"generation": "v26", "compiler_revision": revision, "artifact_abi": ABI}
    if len(catalog.encode()) > _MAX_CATALOG_BYTES:
        publication.refusals.append(f"{catalog.name} would be over the 2 MiB that StarPilot reads")
