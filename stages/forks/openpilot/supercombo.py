"""openpilot in mid-2026: one dict with a supercombo's step, its warps and its metadata."""

from collections.abc import Sequence
from typing import Any, Literal

from modelkiln_runtime.format.signature import WARP, Signature
from stages.export import policy
from stages.export.format import OWN, Jit, Pickle, Subject, need_cameras
from stages.forks.openpilot.layout import FRAME_SKIP, MODEL_FILES, OpenpilotLayout


class Supercombo(OpenpilotLayout):
    def compiles(self) -> Literal["step"]:
        return "step"

    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        return warps

    def chunked(self) -> tuple[str, ...]:
        return MODEL_FILES

    def check(self, subject: Subject) -> None:
        super().check(subject)
        self.need_family(subject.wiring, "supercombo")
        policy.check_stock(subject.wiring)
        policy.need_frame_skip(subject.wiring, FRAME_SKIP)
        need_cameras(subject)

    def signature(self, subject: Subject) -> Signature:
        return policy.signature(subject.wiring, policy.STOCK_GIVEN)

    def files(self, subject: Subject) -> dict[str, Pickle]:
        content: dict[Any, Any] = {"metadata": subject.wiring.interfaces["supercombo"].metadata, "run_policy": Jit(OWN)}
        content |= policy.warps(subject)
        return {f"{self.prefix(subject)}driving_tinygrad.pkl": Pickle(content, self.container or "oob")}

    def consumer(self, content: Any) -> Signature:
        shapes = {name: content["metadata"]["input_shapes"][name] for name in policy.STOCK_INPUTS}
        return policy.as_called(shapes, FRAME_SKIP, policy.outputs_of({"model": content["metadata"]}), WARP)
