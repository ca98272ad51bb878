"""openpilot's own `selfdrive/modeld/models`, in each layout that it has had. Most forks load one of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stages.export.format import Export
from stages.forks.openpilot.bare import Bare
from stages.forks.openpilot.generic import Generic
from stages.forks.openpilot.layout import Name, OpenpilotLayout
from stages.forks.openpilot.monitoring import Monitoring
from stages.forks.openpilot.ring import Ring
from stages.forks.openpilot.supercombo import Supercombo
from stages.forks.openpilot.warp_history import WarpHistory

_LAYOUTS: dict[Name, type[OpenpilotLayout]] = {
    "bare": Bare,
    "ring": Ring,
    "warp_history": WarpHistory,
    "supercombo": Supercombo,
    "generic": Generic,
}


@dataclass(frozen=True)
class Openpilot(Export):
    takes = ("driving", "dmonitoring")

    layout: Name = "generic"
    container: Literal["plain", "oob", "arena"] | None = None
    big: bool | None = None  # the eGPU's model; if not set, the target tells
    in_place: bool = False  # in later versions, the warp of `ring` updates the rings in place
    retargetable: bool = False  # as the flag of that name in tinygrad's compile scripts

    def scheme(self) -> Literal["chunks"]:
        return "chunks"

    def variant(self, components: Sequence[str]) -> Export:
        kind = Monitoring if "dmonitoring" in components and self.layout != "generic" else _LAYOUTS[self.layout]
        return kind(self.layout, self.container, self.big, self.in_place, self.retargetable)


FORMAT = Openpilot
