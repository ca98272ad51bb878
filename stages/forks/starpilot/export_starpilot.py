"""StarPilot's bundle: one dict with the step, a warp for each camera and the metadata."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import PACKED, WARP, Signature
from stages.export import policy
from stages.export.format import MODEL, OWN, Jit, Pickle, PickleExport, Subject, need_cameras

ABI = "tinygrad_single_v1_arena"
V25_FORMAT = "tinygrad_single_v1"
_BEHAVIORS = [f"v{number}" for number in range(8, 17)]
_WITH_ACTION = ("v14", "v15", "v16")
_SLICES = (
    *("plan", "lane_lines", "lane_lines_prob", "road_edges", "lead", "lead_prob", "meta", "desire_pred"),
    *("pose", "wide_from_device_euler", "road_transform"),
)
_MAX_TEXT = 128
_MODEL_TYPES = {"split": "vision_policy", "multi_policy": "vision_multi_policy"}


@dataclass(frozen=True)
class StarPilot(PickleExport):
    container: Container | None = None
    catalog: Literal["v26"] | None = None
    compiler_revision: str | None = None  # for a tinygrad that is no git checkout

    def holds_commit(self) -> bool:
        return bool(self.catalog)

    def scheme(self) -> Literal["chunks"] | None:
        return "chunks" if self.catalog else None

    def compiles(self) -> Literal["step"]:
        return "step"

    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        return warps

    def check(self, subject: Subject) -> None:
        wiring = subject.wiring
        if not wiring.stateful:
            policy.check(wiring)
        need_cameras(subject)
        if self.compiler_revision and not self.catalog:
            raise KilnError("`compiler_revision` is only written for `catalog: v26`: add that, or remove it")

    def review(self, subject: Subject, listing_problems: Sequence[str], is_edited: bool) -> list[str]:
        interfaces = subject.wiring.interfaces
        problems = [*listing_problems, *self.revision_problems(subject.tinygrad_commit)]
        problems += self._runner_problems(interfaces, subject.behavior_version)
        lacking = _slice_problems(interfaces, subject.behavior_version)
        # Made-up weights with not one of a driving model's slices are a test's. `publish` still refuses them.
        is_a_test = all(each.synthetic and each.slices.keys().isdisjoint(_SLICES) for each in interfaces.values())
        if self.catalog and (problems or (lacking and not is_a_test)):
            raise KilnError("; ".join(problems + lacking))
        warnings = [f"StarPilot would reject it: {problem}" for problem in problems + lacking]
        if self.catalog and not subject.tinygrad_commit:
            warnings.append("`compiler_revision` cannot be checked: the tinygrad has neither .git nor TINYGRAD_COMMIT")
        if self.catalog and is_edited:
            warnings.append(f"the tinygrad has edits, so it is not the {subject.tinygrad_commit} that the file states")
        return warnings

    def listing_problems(self, model: str, listing: Mapping[str, Any]) -> list[str]:
        """One bad entry makes the manager reject the whole catalog."""
        problems = []
        if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,63}", model) or model == "bundled-current":
            problems.append("an id has only lower-case letters, digits, _ and -, and is not bundled-current")
        if not self.catalog and (model.startswith("local-") or "_driving_" in f"{model}_"):
            problems.append("v25 keeps no download whose id starts with local- or holds _driving")
        for key in ("name", "series", "released"):
            text = listing.get(key) or ""
            if len(text) > _MAX_TEXT or re.search("[\x00-\x1f\x7f]", text) or text.isspace():
                problems.append(f"its `{key}` must be one line of 1 to {_MAX_TEXT} characters")
            if "," in text and not self.catalog:
                problems.append(f"its `{key}` has a comma, at which v25 would cut it, and misname every later model")
        if (listing.get("artifact_format") or self._format) != self._format:
            problems.append(f"its `artifact_format` must be {self._format}, or left out")
        return problems

    @property
    def _format(self) -> str:
        return ABI if self.catalog else V25_FORMAT

    def model_problems(self, interfaces: Mapping[str, Interface], version: str | None) -> list[str]:
        return self._runner_problems(interfaces, version) + _slice_problems(interfaces, version)

    def _runner_problems(self, interfaces: Mapping[str, Interface], version: str | None) -> list[str]:
        problems = []
        if self.catalog and self.container not in (None, "arena"):
            problems.append(f"catalog v26 loads only the arena container: remove `container: {self.container}`")
        if not self.catalog and self.container in ("arena", "iq"):
            problems.append(f"v25 loads no {self.container} container")
        if version not in _BEHAVIORS:
            problems.append("its catalog needs the model's `behavior_version`, from v8 to v16")
        if "vision" in interfaces and interfaces.keys().isdisjoint(("policy", "on_policy")):
            problems.append("it has neither a policy nor an on_policy")
        for name, interface in interfaces.items():
            if "outputs" not in interface.outputs or interface.outputs["outputs"].shape != (1, interface.width):
                problems.append(f"its {name} has no output that is named outputs and has the shape (1, n)")
            if not range(interface.width)[interface.output_slices.get("pad", slice(None))]:
                problems.append(f"the slice pad of its {name} is empty")
        return problems

    def revision_problems(self, commit: str | None) -> list[str]:
        """The revision is the fork's only check that a pickle is of its own tinygrad."""
        if not self.catalog:
            return []
        if not re.fullmatch("[0-9a-f]{40}", self.compiler_revision or commit or ""):
            return [
                "catalog v26 needs tinygrad's commit: give the target a `tinygrad` that is a git checkout or has a "
                "TINYGRAD_COMMIT, or the export a `compiler_revision` of 40 lower-case hexadecimal digits"
            ]
        if commit and self.compiler_revision not in (None, commit):
            return [f"its `compiler_revision` is {self.compiler_revision}, but the target's tinygrad is {commit}"]
        return []

    def signature(self, subject: Subject) -> Signature:
        wiring = subject.wiring
        if wiring.stateful:
            return policy.stateful_signature(wiring)
        return policy.signature(wiring, list(wiring.given))

    def files(self, subject: Subject) -> dict[str, Pickle]:
        wiring = subject.wiring
        metadata = _metadata(wiring)
        content: dict[Any, Any] = {
            "format_version": 1,
            "model_type": _MODEL_TYPES.get(wiring.family, "supercombo"),
            "metadata": metadata,
            "frame_skip": wiring.frame_skip,
            "image_history_pipeline": "policy",
            "warp_input_keys": ("tfm", "big_tfm"),
            "policy_input_keys": (PACKED, *wiring.states) if wiring.stateful else policy.INPUT_KEYS,
            "execution_device": subject.device,
            "warp_device": subject.warp_device,
            "run_policy": Jit(OWN),
            **policy.warps(subject),
        }
        if "vision" in metadata:
            content["policy_order"] = list(metadata)[1:]
        if subject.behavior_version:
            content["behavior_version"] = subject.behavior_version
        if self.catalog:
            content |= {"artifact_abi": ABI, "compiler_revision": self.compiler_revision or subject.tinygrad_commit}
        container = self.container or ("arena" if self.catalog else "plain")
        return {f"{MODEL}_driving_tinygrad.pkl": Pickle(content, container)}

    def consumer(self, content: Any) -> Signature:
        parts = ["vision", *content["policy_order"]] if "policy_order" in content else ["model"]
        metadata = [content["metadata"][part] for part in parts]
        shapes = {name: shape for each in metadata for name, shape in each["input_shapes"].items()}
        outputs = policy.outputs_of(dict(zip(parts, metadata, strict=True)))
        if "state_pairs" not in metadata[0]:
            return policy.as_called(shapes, content["frame_skip"], outputs, WARP)
        inputs = {name: (shape, metadata[0]["input_dtypes"][name]) for name, shape in shapes.items()}
        return policy.as_called_with_states(inputs, metadata[0]["state_pairs"], outputs, WARP)


def _slice_problems(interfaces: Mapping[str, Interface], version: str | None) -> list[str]:
    wanted = [*_SLICES, *["action"] * (version in _WITH_ACTION)]
    lacking = [name for name in wanted if not any(name in each.slices for each in interfaces.values())]
    return [f"the runner needs the slices {', '.join(lacking)}"] if lacking else []


def _metadata(wiring: Wiring) -> dict[str, dict[str, object]]:
    metadata = policy.metadata_of(wiring, wiring.interfaces)
    if wiring.stateful:
        dtypes = {name: spec.dtype for name, spec in wiring.inputs.items()}
        metadata["model"] |= {"state_pairs": dict(wiring.states), "input_dtypes": dtypes}
    return metadata


FORMAT = StarPilot
