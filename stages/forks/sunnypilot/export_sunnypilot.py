"""sunnypilot's one file for a downloaded model: a pickled bundle, or the same in its container of plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring, in_merge_order
from modelkiln_runtime.format.signature import TENSOR, WARP, Signature
from stages.export import conventions, generic, policy
from stages.export.conventions import called
from stages.export.format import (
    MODEL,
    OWN,
    Camera,
    Jit,
    Own,
    Pickle,
    PickleExport,
    Subject,
    need_cameras,
    own_steps,
    own_warps,
)
from stages.protocol.capabilities import Capability

_FILE = f"driving_{MODEL}_tinygrad.pkl"


@dataclass(frozen=True)
class Sunnypilot(PickleExport):
    container: Literal["oob", "sptg"] = "oob"
    run_model: bool = False  # a supercombo with its warp in one JIT, as some versions have it on the eGPU

    def needs(self) -> Sequence[Capability]:
        return (Capability.SPTG,) if self.container == "sptg" else ()

    def own_units(self, components: Sequence[str], cameras: Sequence[Camera]) -> dict[str, Own]:
        if self.container == "sptg":  # it is written from JITs that keep their calls, and the model's own warps do not
            return {OWN: Own("step")} | own_warps(cameras)
        return own_steps(cameras) if self.run_model else {OWN: Own("step")}

    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        return () if self.run_model or self.container == "sptg" else warps

    def chunked(self) -> tuple[str, ...]:
        return ("*",) if self.container == "oob" else ()

    def scheme(self) -> Literal["chunks"]:
        return "chunks"

    def check(self, subject: Subject) -> None:
        wiring = subject.wiring
        if self.run_model and not (wiring.queued_supercombo and self.container == "oob"):
            raise KilnError("`run_model` is only for a supercombo that is not stateful, in `container: oob`")
        if wiring.stateful:
            return generic.check(wiring)
        (policy.check_stock if self.run_model else policy.check)(wiring)
        policy.need_frame_skip(wiring, _frame_skip(wiring.inputs["features_buffer"].shape))
        if lacking := wiring.given.keys() - _passed(wiring):
            raise KilnError(f"the fork passes only the first policy's inputs, and {min(lacking)} is another's")
        return need_cameras(subject)

    def signature(self, subject: Subject) -> Signature:
        wiring = subject.wiring
        if wiring.stateful:
            return generic.signature(wiring)
        if self.run_model:
            return policy.signature(wiring, policy.STOCK_GIVEN)
        step = policy.signature(wiring, _passed(wiring))
        step = replace(step, outputs={name: step.outputs[name] for name in in_merge_order(step.outputs)})
        return called(step, results=TENSOR) if wiring.queued_supercombo else step

    def warp_signature(self, subject: Subject, camera: Camera) -> Signature:
        return conventions.warp(subject, camera)

    def files(self, subject: Subject) -> dict[str, Pickle]:
        wiring = subject.wiring
        if wiring.stateful:  # the fork has warps of its own for these
            return {_FILE: Pickle(generic.content(subject), self.container)}
        content: dict[Any, Any] = {"metadata": _metadata(wiring)}
        if self.run_model:
            content |= {"input_devices": {"model": subject.device}, "run_model": policy.steps(subject)}
        else:
            content |= {"run_policy": Jit(OWN)} | policy.warps(subject)
        return {_FILE: Pickle(content, self.container)}

    def consumer(self, content: Any) -> Signature | None:
        if "input_specs" in content:
            return None
        if "on_policy" in list(content["metadata"])[:-1]:
            raise KilnError("consumer: the fork steers by the last component's plan, and that is not the on_policy")
        allocated = list(content["metadata"].values())[:2]
        shapes = {name: shape for each in allocated for name, shape in each["input_shapes"].items()}
        if "run_model" in content:
            shapes = {name: shapes[name] for name in policy.STOCK_INPUTS}
        skip = _frame_skip(shapes["features_buffer"])
        return policy.as_called(shapes, skip, policy.outputs_of(content["metadata"]), WARP)


def _frame_skip(features: tuple[int, ...]) -> int:
    """The fork works the frame skip out from the features' shape, and the file cannot set it."""
    return 1 if features[1] >= 99 else 4


def _metadata(wiring: Wiring) -> dict[str, dict[str, Any]]:
    """The keys are in the order of the outputs. Where two give one slice, the fork takes the later."""
    return policy.metadata_of(wiring, in_merge_order(wiring.interfaces))


def _passed(wiring: Wiring) -> list[str]:
    """Of what only a caller can know, the fork passes the inputs of the first two components, in their order."""
    inputs = (name for each in in_merge_order(wiring.interfaces)[:2] for name in wiring.interfaces[each].inputs)
    return [name for name in dict.fromkeys(inputs) if name in wiring.given]


FORMAT = Sunnypilot
