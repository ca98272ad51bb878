"""What StarPilot rejects. One bad entry costs a whole catalog, so `metadata`, `catalog` and `publish` all ask here."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.interface import Interface
from stages.forks.starpilot import behavior

_SLICES = (
    *("plan", "lane_lines", "lane_lines_prob", "road_edges", "lead", "lead_prob", "meta", "desire_pred"),
    *("pose", "wide_from_device_euler", "road_transform"),
)
_TEXTS, _MAX_TEXT = ("name", "series", "released"), 128
MAX_CHUNKS = 99
_MAX_ARTIFACT_BYTES = 2 << 30
_MAX_CATALOG_BYTES = 2 << 20
_RENAMED_BY_V25 = ("sc", "rdf", "napv1", "napv2", "napv3", "napv4")
BUILT_INTO_V25 = "rdf43"
EGPU_BUILDS = "accelerator_artifacts"


@dataclass(frozen=True)
class Generation:
    """A generation of StarPilot's catalog, with the downloader and the runner that go with it."""

    name: str
    artifact_format: str
    containers: tuple[Container, ...]  # those that its runner loads; the first is our default
    accelerator: str  # its key for a model's eGPU build


V25 = Generation("v25", "tinygrad_single_v1", ("plain", "oob"), "chestnut")
V26 = Generation("v26", "tinygrad_single_v1_arena", ("arena",), "amd")


def listing_problems(generation: Generation, model: str, listing: Mapping[str, Any]) -> list[str]:
    problems = []
    if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,63}", model) or model == "bundled-current":
        problems.append("an id has only lower-case letters, digits, _ and -, and is not bundled-current")
    if generation == V25 and (model.startswith("local-") or "_driving_" in f"{model}_"):
        problems.append("v25 keeps no download whose id starts with local- or holds _driving")
    if generation == V25 and model in _RENAMED_BY_V25:
        problems.append(f"v25 takes {model} for an old name, and would ask for the file of another id")
    for key in _TEXTS:
        text = listing.get(key) or ""
        if len(text) > _MAX_TEXT or re.search("[\x00-\x1f\x7f]", text) or text.isspace():
            problems.append(f"its `{key}` must be one line of 1 to {_MAX_TEXT} characters")
    if generation == V25:
        problems += _comma_problems(listing)
    if (listing.get("artifact_format") or generation.artifact_format) != generation.artifact_format:
        problems.append(f"its `artifact_format` must be {generation.artifact_format}, or left out")
    return problems


def _comma_problems(listing: Mapping[str, Any]) -> list[str]:
    return [
        f"its `{key}` has a comma, at which v25 would cut it, and misname every later model"
        for key in ("id", "version", *_TEXTS)
        if "," in str(listing.get(key))
    ]


def catalog_problems(generation: Generation, catalog: Mapping[str, Any], size: int) -> list[str]:
    """What would make a car reject or misread a whole catalog of `size` bytes."""
    entries, revision = catalog["models"], catalog.get("compiler_revision")
    counts = Counter(entry["id"] for entry in entries)
    problems = [f"{model}: it is listed twice" for model, count in counts.items() if count > 1]
    for entry in entries:
        found = _v26_entry_problems(entry, revision) if generation == V26 else _comma_problems(entry)
        found += [f"it needs a `{key}`" for key in ("name", "version") if not entry.get(key)]
        problems += [f"{entry['id']}: {problem}" for problem in found]
    if generation == V26:
        if (catalog.get("generation"), catalog.get("artifact_abi")) != (V26.name, V26.artifact_format):
            problems.append(f"it must state the `generation` {V26.name} and the `artifact_abi` {V26.artifact_format}")
        if size > _MAX_CATALOG_BYTES:
            problems.append("it is over the 2 MiB that StarPilot reads")
    return problems


def _v26_entry_problems(entry: Mapping[str, Any], revision: str | None) -> list[str]:
    wrong = [key for key in _TEXTS if not isinstance(entry.get(key, ""), str)]
    flags = ("uses_external_gpu", "community_favorite", "model_lab_eligible")
    wrong += [key for key in flags if not isinstance(entry.get(key, True), bool)]
    if wrong:
        return [f"its `{key}` cannot be {entry[key]!r}" for key in wrong]
    problems, builds = listing_problems(V26, entry["id"], entry), entry.get(EGPU_BUILDS, {})
    if entry.get("version") not in behavior.VERSIONS:
        problems.append("its `version` must be from v8 to v16")
    if builds and (entry.get("uses_external_gpu") or not entry.get("model_lab_eligible")):
        problems.append("with an eGPU build it must be `model_lab_eligible`, and be for the comma device itself")
    for name, build in builds.items():
        if (name, build.get("execution_device"), build.get("compiler_revision")) != (V26.accelerator, "AMD", revision):
            problems.append(f"its eGPU build must be under `{V26.accelerator}`, for AMD, and of the catalog's revision")
    for file in (entry, *builds.values(), *entry.get("runtime_artifacts", [])):
        if "artifact_sha256" in file:
            problems += _v26_file_problems(file)
    return problems


def _v26_file_problems(file: Mapping[str, Any]) -> list[str]:
    is_sound = (
        re.fullmatch("[0-9a-f]{64}", file["artifact_sha256"] or "")
        and file.get("artifact_size")
        and file.get("artifact_chunk_count") in range(MAX_CHUNKS + 1)
        and file.get("artifact_format") == V26.artifact_format
    )
    return size_problems(file["artifact_size"]) if is_sound else ["its file lacks a sound hash, size, count or format"]


def size_problems(size: int) -> list[str]:
    return [f"its file has {size} bytes, and StarPilot takes at most 2 GiB"] if size > _MAX_ARTIFACT_BYTES else []


def container_problems(generation: Generation, container: str | None) -> list[str]:
    if container in (None, *generation.containers):
        return []
    if generation == V26:
        return [f"catalog v26 loads only the arena container: remove `container: {container}`"]
    return [f"v25 loads no {container} container"]


def revision_problems(generation: Generation, stated: str | None, commit: str | None) -> list[str]:
    """The compiler revision is the fork's only check that a pickle was made by its own tinygrad."""
    if generation == V25:
        return []
    if not re.fullmatch("[0-9a-f]{40}", stated or commit or ""):
        return [
            "catalog v26 needs tinygrad's commit: give the target a `tinygrad` that is a git checkout or has a "
            "TINYGRAD_COMMIT, or the export a `compiler_revision` of 40 lower-case hexadecimal digits"
        ]
    if commit and stated not in (None, commit):
        return [f"its `compiler_revision` is {stated}, but the target's tinygrad is {commit}"]
    return []


def runner_problems(interfaces: Mapping[str, Interface], behavior_version: str | None) -> list[str]:
    problems = []
    if behavior_version not in behavior.VERSIONS:
        problems.append("its catalog needs the model's `behavior_version`, from v8 to v16")
    if "vision" in interfaces and interfaces.keys().isdisjoint(("policy", "on_policy")):
        problems.append("it has neither a policy nor an on_policy")
    for name, interface in interfaces.items():
        if "outputs" not in interface.outputs or interface.outputs["outputs"].shape != (1, interface.width):
            problems.append(f"its {name} has no output that is named outputs and has the shape (1, n)")
        if not range(interface.width)[interface.output_slices.get("pad", slice(None))]:
            problems.append(f"the slice pad of its {name} is empty")
    return problems


def slice_problems(interfaces: Mapping[str, Interface], behavior_version: str | None) -> list[str]:
    wanted = [*_SLICES, *["action"] * (behavior_version in behavior.WITH_ACTION)]
    lacking = [name for name in wanted if not any(name in each.slices for each in interfaces.values())]
    return [f"the runner needs the slices {', '.join(lacking)}"] if lacking else []


def is_test_model(interfaces: Mapping[str, Interface]) -> bool:
    """Whether it has made-up weights and none of a driving model's slices. It builds, but `publish` refuses it."""
    return all(each.synthetic and each.slices.keys().isdisjoint(_SLICES) for each in interfaces.values())
