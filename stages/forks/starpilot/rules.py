"""What StarPilot rejects. One bad entry costs a whole catalog, so `metadata`, `catalog` and `publish` all ask here.

Only this file knows what a `behavior_version` means. Everything else passes it on as text.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.interface import Interface

_BEHAVIOR_VERSIONS = [f"v{number}" for number in range(8, 17)]
_VERSIONS_WITH_ACTION = ("v14", "v15", "v16")
_SLICES = (
    *("plan", "lane_lines", "lane_lines_prob", "road_edges", "lead", "lead_prob", "meta", "desire_pred"),
    *("pose", "wide_from_device_euler", "road_transform"),
)
_MAX_TEXT = 128


@dataclass(frozen=True)
class Generation:
    """A generation of StarPilot's catalog, with the downloader and the runner that go with it."""

    name: str
    artifact_format: str
    containers: tuple[Container, ...]  # those that its runner loads; the first is our default
    accelerator: str  # its key for a model's eGPU build

    @property
    def catalog_path(self) -> str:
        return f"manifests/model_names_{self.name}.json"


V25 = Generation("v25", "tinygrad_single_v1", ("plain", "oob"), "chestnut")
V26 = Generation("v26", "tinygrad_single_v1_arena", ("arena",), "amd")


def listing_problems(generation: Generation, model: str, listing: Mapping[str, Any]) -> list[str]:
    problems = []
    if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,63}", model) or model == "bundled-current":
        problems.append("an id has only lower-case letters, digits, _ and -, and is not bundled-current")
    if generation == V25 and (model.startswith("local-") or "_driving_" in f"{model}_"):
        problems.append("v25 keeps no download whose id starts with local- or holds _driving")
    for key in ("name", "series", "released"):
        text = listing.get(key) or ""
        if len(text) > _MAX_TEXT or re.search("[\x00-\x1f\x7f]", text) or text.isspace():
            problems.append(f"its `{key}` must be one line of 1 to {_MAX_TEXT} characters")
        if "," in text and generation == V25:
            problems.append(f"its `{key}` has a comma, at which v25 would cut it, and misname every later model")
    if (listing.get("artifact_format") or generation.artifact_format) != generation.artifact_format:
        problems.append(f"its `artifact_format` must be {generation.artifact_format}, or left out")
    return problems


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
    if behavior_version not in _BEHAVIOR_VERSIONS:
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
    wanted = [*_SLICES, *["action"] * (behavior_version in _VERSIONS_WITH_ACTION)]
    lacking = [name for name in wanted if not any(name in each.slices for each in interfaces.values())]
    return [f"the runner needs the slices {', '.join(lacking)}"] if lacking else []


def is_test_model(interfaces: Mapping[str, Interface]) -> bool:
    """Whether it has made-up weights and none of a driving model's slices. It builds, but `publish` refuses it."""
    return all(each.synthetic and each.slices.keys().isdisjoint(_SLICES) for each in interfaces.values())
