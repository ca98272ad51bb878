"""bluepilot and dragonpilot: one dict for a split model, in which the warps keep the images' history."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from modelkiln_runtime.format.signature import HOST, Argument, Signature, fused_signature
from stages.export import conventions, policy
from stages.export.format import OWN, Camera, Jit, Own, Pickle, Subject, need_cameras, own_warps
from stages.forks.openpilot.layout import FRAME_SKIP, MODEL_FILES, OpenpilotLayout


def _policy_key(subject: Subject) -> str:
    """The fork passes `action_t` to an `on_policy`, even to one that takes none, and never to a `policy`."""
    wiring = subject.wiring
    return "on_policy" if "on_policy" in wiring.interfaces or "action_t" in wiring.given else "policy"


class WarpHistory(OpenpilotLayout):
    def own_units(self, components: Sequence[str], cameras: Sequence[Camera]) -> dict[str, Own]:
        return {OWN: Own("step")} | own_warps(cameras)

    def chunked(self) -> tuple[str, ...]:
        return MODEL_FILES

    def check(self, subject: Subject) -> None:
        super().check(subject)
        self.need_family(subject.wiring, "split")
        policy.check_stock(subject.wiring, optional=("action_t",))
        policy.need_pairs(subject.wiring)
        policy.need_frame_skip(subject.wiring, FRAME_SKIP)
        need_cameras(subject)

    def signature(self, subject: Subject) -> Signature:
        wiring = subject.wiring
        step = conventions.without_image_queues(conventions.unpacked(fused_signature(wiring), wiring, HOST), wiring)
        if _policy_key(subject) == "on_policy":
            step = replace(step, arguments={"action_t": Argument((1, 2), "float32", HOST)} | step.arguments)
        return conventions.called(step, names={"desire_pulse": "desire"})

    def warp_signature(self, subject: Subject, camera: Camera) -> Signature:
        return conventions.with_image_queues(conventions.warp(subject, camera), subject.wiring)

    def files(self, subject: Subject) -> dict[str, Pickle]:
        vision, driver = (interface.metadata for interface in subject.wiring.interfaces.values())
        content: dict[Any, Any] = {"metadata": {"vision": vision, _policy_key(subject): driver}, "run_policy": Jit(OWN)}
        content |= policy.warps(subject)
        return {f"{self.prefix(subject)}driving_tinygrad.pkl": Pickle(content, self.container or "plain")}
