"""StarPilot's bundle: one dict with the step, a warp for each camera and the metadata."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.manifest import warp_unit
from modelkiln_runtime.format.signature import COMPUTE, PACKED, WARP, Argument, Signature, fused_signature
from stages.export import policy
from stages.export.format import MODEL, OWN, Jit, Pickle, PickleExport, Subject, need_cameras

ABI = "tinygrad_single_v1_arena"
_V26_BEHAVIORS = [f"v{number}" for number in range(8, 17)]
_MODEL_TYPES = {"split": "vision_policy", "multi_policy": "vision_multi_policy"}


@dataclass(frozen=True)
class StarPilot(PickleExport):
    container: Container | None = None
    catalog: Literal["v26"] | None = None
    compiler_revision: str | None = None  # for a tinygrad that is no git checkout

    def holds_commit(self) -> bool:
        return bool(self.catalog and not self.compiler_revision)

    def compiles(self) -> Literal["step"]:
        return "step"

    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        return warps

    def check(self, subject: Subject) -> None:
        wiring = subject.wiring
        if wiring.family != "stateful":
            policy.check(wiring)
        if {"policy", "on_policy"} <= wiring.interfaces.keys():
            raise KilnError("it has both a policy and an on_policy, and StarPilot takes one of them")
        need_cameras(subject)
        if self.catalog:
            self._check_v26(subject)
        elif self.compiler_revision:
            raise KilnError("`compiler_revision` is only written for `catalog: v26`: add that, or remove it")

    def _check_v26(self, subject: Subject) -> None:
        if self.container not in (None, "arena"):
            raise KilnError(f"catalog v26 loads only the arena container: remove `container: {self.container}`")
        if subject.behavior_version not in _V26_BEHAVIORS:
            raise KilnError("catalog v26 needs the model's `behavior_version`, from v8 to v16")
        if not re.fullmatch("[0-9a-f]{7,64}", self.compiler_revision or subject.tinygrad_commit or ""):
            raise KilnError(
                "catalog v26 needs tinygrad's commit: give the target a `tinygrad` that is a git checkout, "
                "or the export a `compiler_revision` of lower-case hexadecimal digits"
            )

    def signature(self, subject: Subject) -> Signature:
        wiring = subject.wiring
        if wiring.family != "stateful":
            return policy.signature(wiring, list(wiring.given))
        signature = fused_signature(wiring)
        in_order = {name: signature.packed[name] for name in wiring.inputs if name in signature.packed}
        return replace(signature, packed=in_order)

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
            "policy_input_keys": (PACKED, *wiring.states) if wiring.family == "stateful" else policy.INPUT_KEYS,
            "execution_device": subject.device,
            "warp_device": subject.warp_device,
            "run_policy": Jit(OWN),
            **{camera: Jit(warp_unit(camera)) for camera in subject.cameras},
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
        widths = [math.prod(_main_output(each["output_shapes"])) for each in metadata]
        outputs = {part: TensorSpec((1, width), "float32") for part, width in zip(parts, widths, strict=True)}
        if "state_pairs" not in metadata[0]:
            return policy.as_called(shapes, content["frame_skip"], outputs, WARP)
        states, dtypes = metadata[0]["state_pairs"], metadata[0]["input_dtypes"]
        arguments = {"warped": Argument(shapes.pop("new_img"), "uint8", WARP)}
        arguments |= {name: Argument(shapes.pop(name), dtypes[name], COMPUTE) for name in states}
        return policy.with_packed(arguments, {name: math.prod(shape) for name, shape in shapes.items()}, outputs)


def _main_output(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    return shapes.get("outputs", next(iter(shapes.values())))


def _metadata(wiring: Wiring) -> dict[str, dict[str, object]]:
    """By the names that StarPilot gives the components, in running order."""
    primary = "on_policy" if "off_policy" in wiring.interfaces else "policy"
    names = {"supercombo": "model", "policy": primary, "on_policy": primary}
    metadata = {names.get(name, name): interface.metadata for name, interface in wiring.interfaces.items()}
    if wiring.family == "stateful":
        dtypes = {name: spec.dtype for name, spec in wiring.inputs.items()}
        metadata["model"] |= {"state_pairs": dict(wiring.states), "input_dtypes": dtypes}
    return metadata


FORMAT = StarPilot
