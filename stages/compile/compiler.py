"""Turns a recipe into a pickled JIT. Both the compile steps and the probe use it."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinygrad import TinyJit

from modelkiln_runtime.format import containers
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile.numbering import number_buffers_from
from stages.compile.runner import PreparedNetwork, Runner
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.messages import Context
from stages.protocol.variant import KernelVariant


@dataclass(frozen=True)
class Recipe:
    signature: Signature
    build: Callable[[Mapping[str, Runner]], Callable[..., Any]]  # makes the function to capture, given the runners
    networks: Mapping[str, PreparedNetwork] = field(default_factory=dict)
    relevant: object = None  # everything else that `build` depends on; its repr is hashed, so must be complete


@dataclass
class KernelTally:
    """What the wings have done with a compile's kernels."""

    lowered: int = 0
    from_cache: int = 0
    names: set[str] = field(default_factory=set)  # the kernels that got our options, as the tuning file calls them


@dataclass(frozen=True)
class Compiler:
    """Captures recipes as JITs, with the allowed capabilities. The device must already be open."""

    context: Context
    allowed: Capabilities
    tuning: Mapping[str, str] | None = None  # the options that the tuner chose for some kernels
    stage: str | None = None  # the stage whose code makes the recipes. With None, no later process relinks them.
    keeps_calls: bool = False  # whether the JITs are for the sptg container
    variant: KernelVariant = field(default_factory=KernelVariant)  # tinygrad must have its settings already
    tally: KernelTally = field(default_factory=KernelTally)

    def compile(self, recipe: Recipe, container: str) -> Any:
        """Returns the captured TinyJit.

        `container` only affects the buffers' numbers, which must differ between two files that may be loaded together.
        """
        if Capability.RELINKING in self.allowed:
            return capabilities.relink(self, recipe)
        weights = {name: network.sha256 for name, network in recipe.networks.items()}
        identity = repr((recipe.signature, recipe.relevant, weights, container, self.keeps_calls, self.variant))
        number_buffers_from(hashlib.sha256(identity.encode()).hexdigest())
        with self.lowering():
            device = self.context.tools.device
            runners = {name: Runner(network, device) for name, network in recipe.networks.items()}
            for runner in runners.values():
                runner.load_weights()
            unit = self.uncaptured(recipe, runners)
            for _ in range(2):  # a JIT captures its second call
                unit.run(samples.sample(recipe.signature, 1))
        return unit.jit

    def uncaptured(self, recipe: Recipe, runners: Mapping[str, Runner]) -> Unit:
        if Capability.CUDA_KERNELS in self.allowed:
            for runner in runners.values():
                runner.graph = capabilities.with_cuda_kernels(runner.onnx_runner, self.context)
        return Unit(TinyJit(recipe.build(runners), prune=True), recipe.signature, self.context.tools)

    @contextmanager
    def lowering(self) -> Iterator[None]:
        """Lets the allowed capabilities take part while tinygrad turns kernels into machine code."""
        with ExitStack() as stack:
            if self.keeps_calls:
                stack.enter_context(capabilities.keeping_calls())
            if Capability.CUDA_KERNELS in self.allowed:
                stack.enter_context(capabilities.as_one_cuda_graph())
            entry_of = None
            if Capability.KERNEL_OPTIONS in self.allowed:
                entry_of = stack.enter_context(capabilities.choosing_kernel_options(self))
            if Capability.KERNEL_CACHE in self.allowed:
                stack.enter_context(capabilities.caching_kernels(self, entry_of))
            if Capability.KERNEL_SEARCH in self.allowed:
                stack.enter_context(capabilities.replaying_search(self.variant.options))
            yield
        if Capability.KERNEL_CACHE in self.allowed:
            print(f"lowered {self.tally.lowered} kernels, and took {self.tally.from_cache} from the cache")
        else:
            print("lowered every kernel, without the cache")


def dump(value: Any, path: Path, container: str, allowed: Capabilities) -> None:
    write = capabilities.dump_canonically if Capability.CANONICAL_PICKLES in allowed else containers.dump
    with path.open("wb") as file:
        write(value, file, container)
