"""What a target's tinygrad allows a build to do, beyond the recipe that forks use. A probe finds that out."""

import enum
from dataclasses import dataclass
from typing import Any

from stages.protocol.params import Query


class Capability(enum.StrEnum):
    # These are switched on where they work.
    CANONICAL_PICKLES = "canonical pickles"
    RELINKING = "relinking"
    KERNEL_CACHE = "kernel cache"
    KERNEL_OPTIONS = "kernel options"
    QUICK_START = "quick start"
    TUNING = "tuning"
    # These are seen in the artifacts that result.
    SIDE_BY_SIDE = "loading side by side"
    NO_SCRATCH = "artifacts without scratch memory"
    REPEATABLE = "repeatable bytes"


@dataclass(frozen=True)
class Capabilities:
    aside: dict[str, str]  # why, for each capability that stands aside
    surprising: bool = False  # one failed though the tree has all that it needs, so another probe might pass

    def __contains__(self, capability: Capability) -> bool:
        return capability not in self.aside

    def explained(self) -> list[str]:
        """A line for each reason."""
        reasons = dict.fromkeys(self.aside.values())
        names = {why: ", ".join(name for name in self.aside if self.aside[name] == why) for why in reasons}
        return [f"no {names[why]}: {why}" for why in reasons]


@dataclass(frozen=True)
class FindCapabilities(Query[Capabilities]):
    """All of them. What failed surprisingly is probed again."""

    stage = "tools.capabilities"

    toolchain: dict[str, Any]  # all of the target's
