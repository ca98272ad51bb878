"""What openpilot's layouts share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.families import Wiring
from stages.export.format import PickleExport, Subject
from stages.protocol.capabilities import Capability

Name = Literal["bare", "ring", "warp_history", "supercombo", "generic"]
MODEL_FILES = ("*driving_tinygrad.pkl", "dmonitoring_model_tinygrad.pkl")  # a warp is never chunked
FRAME_SKIP = 4  # a constant of the fork's, wherever it has queues

_FOR_FAMILY = {"split": "bare, ring or warp_history", "supercombo": "supercombo", "stateful": "generic"}


@dataclass(frozen=True)
class OpenpilotLayout(PickleExport):
    name: Name
    container: Container | None
    big: bool | None
    in_place: bool
    retargetable: bool

    def needs(self) -> Sequence[Capability]:
        return (Capability.RETARGETING,) if self.retargetable else ()

    def check(self, subject: Subject) -> None:
        if self.in_place and self.name != "ring":
            raise KilnError("`in_place` is only for `layout: ring`: remove it")
        if not subject.wiring.driving and "dmonitoring" not in subject.wiring.interfaces:
            raise KilnError("it is no driving or driver-monitoring model")
        if self.retargetable and not (self.name == "generic" and subject.wiring.driving):
            raise KilnError("the fork retargets only a driving model in `layout: generic`: remove `retargetable`")
        if self.big and not subject.wiring.driving:
            raise KilnError("only a driving model can be `big`: remove that")

    def need_family(self, wiring: Wiring, *families: str) -> None:
        if wiring.family not in families:
            raise KilnError(
                f"the layout {self.name} takes a {' or '.join(families)} model, and this is a {wiring.family} one: "
                f"its `layout` would be {_FOR_FAMILY.get(wiring.family, 'bare')}"
            )

    def prefix(self, subject: Subject) -> str:
        is_big = subject.device == "AMD" and subject.is_big if self.big is None else self.big
        return "big_" if is_big else ""
