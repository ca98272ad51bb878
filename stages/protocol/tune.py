"""The parameters of the stages that tune, and of the one that applies what they found."""

import json
from dataclasses import dataclass

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import Signature
from stages.protocol.capabilities import Capabilities
from stages.protocol.compile import Compile, Compiled, NetworkFiles, WarpSpec
from stages.protocol.export import Bundle, OfFormat
from stages.protocol.params import File, Out, Params, Record, Uses
from stages.protocol.variant import VariantFiles


@dataclass(frozen=True)
class Tune(Params):
    """Searches our own options for each kernel. Where there are none, the pipeline tries variants in its place."""

    stage, uses, cached, memory, journal = "tune.kernels", Uses.DEVICE, False, 4, "file"

    networks: dict[str, NetworkFiles]
    warps: tuple[WarpSpec, ...]
    file: str  # the user's tuning file, which is added to and never replaced
    target: str
    seconds: float
    capabilities: Record[Capabilities]


@dataclass(frozen=True)
class Chosen:
    subject: str  # what the tuning file calls the model's architecture under this tinygrad
    is_outdated: bool  # the architecture was tuned, but only under other tinygrads


@dataclass(frozen=True)
class ChooseVariant(Params):
    stage, uses, is_implied = "tune.choose", Uses.DESCRIPTION, True

    sources: dict[str, File]  # by component, as the signatures are
    signatures: dict[str, Record[Signature]]
    variants: str  # JSON of the variant for each subject. Every model's key holds it, and one string is quick to hash.
    variant: Out[VariantFiles]
    chosen: Out[Record[Chosen]]

    def shortfalls(self) -> list[str]:
        if (chosen := self.chosen.read()).is_outdated:
            return ["a model was tuned under another tinygrad, and is built untuned under this one: run `tune` again"]
        is_tuned = json.loads(self.variants).get(chosen.subject)  # it was validated with another model's weights
        return [f"tuned by the lines for {chosen.subject}: delete them if a check fails"] if is_tuned else []


@dataclass(frozen=True)
class ShippedExport(OfFormat):
    bundle: Bundle


@dataclass(frozen=True)
class VariantTime:
    ms: float
    kernels: str | None  # a hash of their names and counts of work, where the tinygrad tells those


@dataclass(frozen=True)
class TimeVariant(Params):
    """Adds up a whole frame of each export, or of the units, from each camera."""

    stage, uses, cached, memory = "tune.frames", Uses.DEVICE, False, 2

    exports: tuple[ShippedExport, ...]
    units: dict[str, Compiled]
    wiring: Record[Wiring]
    cameras: tuple[tuple[int, int], ...]
    capabilities: Record[Capabilities]
    time: Out[Record[VariantTime]]

    @property
    def plugins(self) -> tuple[str, ...]:
        return tuple(module for export in self.exports for module in export.plugins)


@dataclass(frozen=True)
class SearchKernels(Params):
    """Has tinygrad search the kernels of these compiles, and adds each result to the tuning file."""

    stage, uses, cached, memory, journal = "tune.search", Uses.DEVICE, False, 4, "file"

    compiles: tuple[Compile, ...]  # they lack their outputs, which the stage puts in its scratch folder
    optimize: bool
    file: str
    target: str
    subject: str
    seconds: float
