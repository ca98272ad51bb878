"""A variant is a way to build a model other than its target's default. `tune` finds the fastest for an architecture.

A variant is made by *switches*, such as `rewrites=none` or `TC_OPT=2`. Steps read it from two files, so it is in their
keys as any input is, and a change of the kernels' half prepares no graph again.
"""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from stages.protocol.params import Record
from stages.protocol.rewriting import PORTABLE, Rewrite, Rewriting

# A model's tolerance depends on whether it is widened to float32, so no variant changes that.
_SWITCHABLE = tuple(each for each in Rewrite if each is not Rewrite.WIDEN)
REWRITES = {"all": _SWITCHABLE, "portable": PORTABLE, "none": ()}
# These settings of tinygrad shape its kernels as they are compiled. None of them is read in a car, or lowers the
# precision, as FLOAT16, IMAGE and ALLOW_TF32 do. A tuning file can set no others.
SETTINGS = ("TC", "TC_OPT", "TC_MIN_GLOBALS", "NOLOCALS", "MV", "OCCUPANCY_FLOOR", "SPLIT_REDUCEOP", "OPENPILOT_HACKS")
OUR_SWITCHES = (*(f"rewrites={name}" for name in REWRITES), "kernels=on", "kernels=off")
_UNTUNED = Path(__file__).with_name("untuned.json")


@dataclass(frozen=True)
class GraphVariant:
    rewrites: str | None = None  # a key of REWRITES

    def applied(self, default: Rewriting) -> Rewriting:
        if self.rewrites is None:
            return default
        return default.switched(*_SWITCHABLE, on=False).switched(*REWRITES[self.rewrites], on=True)


@dataclass(frozen=True)
class KernelVariant:
    own_kernels: bool | None = None  # with None, the target's `optimize` decides
    settings: dict[str, str] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)  # what tinygrad's search found, by the kernel's hash


@dataclass(frozen=True)
class Variant:
    graph: GraphVariant = GraphVariant()
    kernels: KernelVariant = field(default_factory=KernelVariant)

    def switched(self, switch: str) -> Self:
        """Raises ValueError for text that is no switch."""
        name, _, value = switch.partition("=")
        if switch in OUR_SWITCHES and name == "rewrites":
            return replace(self, graph=GraphVariant(value))
        if switch in OUR_SWITCHES:
            return replace(self, kernels=replace(self.kernels, own_kernels=value == "on"))
        if name not in SETTINGS or not (value.isascii() and value.isdigit() and len(value) < 10):
            raise ValueError(f"{switch[:40]!r} is nothing that `tune` switches")
        settings = dict(sorted((self.kernels.settings | {name: value}).items()))
        return replace(self, kernels=replace(self.kernels, settings=settings))

    def with_options(self, options: dict[str, str]) -> Self:
        return replace(self, kernels=replace(self.kernels, options=self.kernels.options | options))


@dataclass(frozen=True)
class VariantFiles:
    graph: Record[GraphVariant]
    kernels: Record[KernelVariant]

    def write(self, variant: Variant) -> None:
        """A half that is the default gets the bytes of UNTUNED, so its steps keep the keys of an untuned build."""
        self.graph.write(variant.graph)
        self.kernels.write(variant.kernels)
        for record in (self.graph, self.kernels):
            if record.read() == record.kind():
                shutil.copyfile(_UNTUNED, record.path)


UNTUNED = VariantFiles(Record(_UNTUNED, GraphVariant), Record(_UNTUNED, KernelVariant))
