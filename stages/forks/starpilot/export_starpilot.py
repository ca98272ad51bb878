"""StarPilot's bundle: one dict with the fused model, a warp for each camera and the metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import PACKED, WARP, Signature
from stages.export import policy
from stages.export.format import MODEL, OWN, Jit, Padding, Pickle, PickleExport, Subject, need_cameras
from stages.forks.starpilot import rules

_MODEL_TYPES = {"split": "vision_policy", "multi_policy": "vision_multi_policy"}


@dataclass(frozen=True)
class StarPilot(PickleExport):
    required_facts = ("model_type", "frame_skip", "behavior_version")

    container: Container | None = None
    catalog: Literal["v26"] | None = None
    compiler_revision: str | None = None  # for a tinygrad that is no git checkout

    @property
    def generation(self) -> rules.Generation:
        return rules.V26 if self.catalog else rules.V25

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
        interfaces, version = subject.wiring.interfaces, subject.behavior_version
        problems = [*listing_problems, *self.option_problems(subject.tinygrad_commit)]
        problems += rules.runner_problems(interfaces, version)
        lacking = rules.slice_problems(interfaces, version)
        if self.catalog and (problems or (lacking and not rules.is_test_model(interfaces))):
            raise KilnError("; ".join(problems + lacking))
        warnings = [f"StarPilot would reject it: {problem}" for problem in problems + lacking]
        if self.catalog and not subject.tinygrad_commit:
            warnings.append("`compiler_revision` cannot be checked: the tinygrad has neither .git nor TINYGRAD_COMMIT")
        if self.catalog and is_edited:
            warnings.append(f"the tinygrad has edits, so it is not the {subject.tinygrad_commit} that the file states")
        return warnings

    def listing_problems(self, model: str, listing: Mapping[str, Any]) -> list[str]:
        return rules.listing_problems(self.generation, model, listing)

    def option_problems(self, tinygrad_commit: str | None) -> list[str]:
        problems = rules.revision_problems(self.generation, self.compiler_revision, tinygrad_commit)
        return problems + rules.container_problems(self.generation, self.container)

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
            revision = self.compiler_revision or subject.tinygrad_commit
            content |= {"artifact_abi": self.generation.artifact_format, "compiler_revision": revision}
        else:  # a bump often changes a few bytes and no size, and v25 would then keep the old file
            content["padding"] = Padding()
        container = self.container or self.generation.containers[0]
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


def _metadata(wiring: Wiring) -> dict[str, dict[str, object]]:
    metadata = policy.metadata_of(wiring, wiring.interfaces)
    if wiring.stateful:
        dtypes = {name: spec.dtype for name, spec in wiring.inputs.items()}
        metadata["model"] |= {"state_pairs": dict(wiring.states), "input_dtypes": dtypes}
    return metadata


FORMAT = StarPilot
