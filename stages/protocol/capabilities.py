"""What a build may do beyond the recipe that forks use, and the steps that find that out for a toolchain."""

import enum
import os
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from modelkiln_runtime.errors import KilnError
from stages.protocol.code import ROOT
from stages.protocol.params import Out, Params, Query, Record, Uses


class Capability(enum.StrEnum):
    # A wing (stages/accelerate) provides each of these.
    KERNEL_REPAIRS = "kernel repairs"
    BINARY_CACHE = "binary cache"
    QUICK_START = "quick start"
    CANONICAL_PICKLES = "canonical pickles"
    RELINKING = "relinking"
    KERNEL_CACHE = "kernel cache"
    KERNEL_OPTIONS = "kernel options"
    CUDA_KERNELS = "CUDA kernels"
    TUNING = "tuning"
    KERNEL_SEARCH = "kernel search"
    KERNEL_COUNTS = "kernel counts"
    KERNEL_TIMES = "kernel times"
    SPTG = "sptg"
    RETARGETING = "retargeting"
    THNEED = "thneed"
    # The probe observes these properties in the artifacts that it builds.
    SIDE_BY_SIDE = "loading side by side"
    NO_SCRATCH = "artifacts without scratch memory"
    REPEATABLE = "repeatable bytes"


@dataclass(frozen=True)
class Provider:
    module: str  # its `look()` raises an exception if the tinygrad lacks what the capability uses
    needs: Capability | None = None  # a capability that this one needs, which must come earlier in the table
    patches: tuple[str, ...] = ()  # its other modules that tinygrad calls, so that a failure there is laid to it
    device: str | None = None  # the only kind of device that it serves


PROVIDERS = {
    Capability.KERNEL_REPAIRS: Provider(
        "stages.accelerate.repairs", patches=("stages.accelerate.ir3", "stages.accelerate.textures")
    ),
    Capability.BINARY_CACHE: Provider("stages.accelerate.disk_cache"),
    Capability.QUICK_START: Provider("stages.accelerate.quick_start"),
    Capability.CANONICAL_PICKLES: Provider("stages.accelerate.pickling"),
    Capability.RELINKING: Provider("stages.accelerate.relinking", needs=Capability.CANONICAL_PICKLES),
    Capability.KERNEL_CACHE: Provider("stages.accelerate.kernel_cache"),
    Capability.KERNEL_OPTIONS: Provider("stages.accelerate.kernels.hook", device="CPU"),
    Capability.CUDA_KERNELS: Provider("stages.accelerate.cuda.fusing", device="CUDA"),
    Capability.TUNING: Provider("stages.accelerate.tuner", needs=Capability.KERNEL_OPTIONS),
    Capability.KERNEL_SEARCH: Provider("stages.accelerate.beam"),
    Capability.KERNEL_COUNTS: Provider("stages.accelerate.counting"),
    Capability.KERNEL_TIMES: Provider("stages.accelerate.kernel_times"),
    Capability.SPTG: Provider("stages.accelerate.sptg_writer"),
    Capability.RETARGETING: Provider("stages.accelerate.retargeting"),
    Capability.THNEED: Provider("stages.accelerate.thneed_queue"),
}
# A target's `optimize` switches these, and so does a variant.
OWN_KERNELS = (Capability.KERNEL_OPTIONS, Capability.CUDA_KERNELS)
WITHOUT = "MODELKILN_WITHOUT"  # a setting in a target's `env`, which names capabilities to switch off
LARGE_VALUES = "large values"  # it may name this too, if the device has no other arithmetic to offer
NO_DEVICE = "it needs the device itself"
OTHER_DEVICE = "it is for another kind of device"


def providers_among(modules: Iterable[str | None]) -> list[Capability]:
    """The capabilities that these modules provide, in their order."""
    by_module = {module: name for name, each in PROVIDERS.items() for module in (each.module, *each.patches)}
    return [by_module[module] for module in modules if module in by_module]


@dataclass(frozen=True)
class Capabilities:
    disabled: dict[str, str]  # the reason, for each capability that is switched off
    # The probe's basic checks, such as "Elu in float16", each with its problem or an empty text.
    basics: dict[str, str] = field(default_factory=dict)

    def __contains__(self, capability: Capability) -> bool:
        return capability not in self.disabled

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(capability.value for capability in Capability if capability in self)

    def without(self, reasons: Mapping[Any, str]) -> "Capabilities":
        """Switches off these capabilities, and those that need them. An earlier reason stays."""
        disabled = {**reasons, **self.disabled}
        for capability, provider in PROVIDERS.items():
            if provider.needs in disabled:
                is_foreign = disabled[provider.needs] == OTHER_DEVICE
                disabled.setdefault(capability, OTHER_DEVICE if is_foreign else f"it needs {provider.needs}")
        return Capabilities({name: disabled[name] for name in Capability if name in disabled}, self.basics)

    def basics_for(self, operators: Container[str]) -> tuple[str, ...]:
        """Names the basic checks that bear on a unit with these `Architecture.operators`. Each must have passed."""
        own = [name for name in self.basics if " in " not in name or re.sub(" .* in ", " in ", name) in operators]
        for problem in filter(None, map(self.basics.get, own)):
            raise KilnError(
                f"{problem}, and the model has that operator: build with another commit of tinygrad. "
                f"If it never meets values of over 3, give the target `{WITHOUT}: {LARGE_VALUES}`"
            )
        return tuple(own)

    def explained(self) -> list[str]:
        """Gives one line for each distinct reason. What could never serve this device is no loss."""
        reasons = dict.fromkeys(why for why in self.disabled.values() if why != OTHER_DEVICE)
        names = {why: ", ".join(name for name in self.disabled if self.disabled[name] == why) for why in reasons}
        return [f"no {names[why]}: {why}" for why in reasons]

    def shortfalls(self, known: Mapping[str, str] = {}) -> list[str]:
        """Explains all but the `known` losses, and those that every cross-build has."""
        lost = {name: why for name, why in self.disabled.items() if name not in known and why != NO_DEVICE}
        return Capabilities(lost).explained()


CORE_ONLY = Capabilities(dict.fromkeys(PROVIDERS, "it was not asked for"))


@dataclass(frozen=True)
class ProbeToolchain(Params):
    """Finds which capabilities work. No field depends on the model, so it runs once and other models restore it."""

    stage, uses, typical_s, is_implied = "probe.stage", Uses.DEVICE, 5, True

    capabilities: Out[Record[Capabilities]]

    @property
    def plugins(self) -> tuple[str, ...]:
        return _INSTALLED

    def shortfalls(self) -> list[str]:
        return self.capabilities.read().shortfalls()


@dataclass(frozen=True)
class RequireCapabilities(Params):
    """Refuses a model that asks for what the target's tinygrad cannot give."""

    stage = "metadata.requirements"

    capabilities: Record[Capabilities]
    needed_by: dict[str, str]  # maps each capability to the part of the registry that needs it


@dataclass(frozen=True)
class FindCapabilities(Query[Capabilities]):
    """Probes for `doctor`, outside any step."""

    stage = "tools.capabilities"

    toolchain: dict[str, Any]  # the target's whole toolchain


_INSTALLED = tuple(
    each.module for each in PROVIDERS.values() if os.path.exists(f"{ROOT}/{each.module.replace('.', '/')}.py")
)
