"""From a recipe to a pickled JIT. Compile steps and the probe both come this way."""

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
from stages.accelerate import kernel_cache, pickling, template
from stages.compile.runner import Model, Runner
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.messages import Context


@dataclass(frozen=True)
class Recipe:
    signature: Signature
    build: Callable[[Mapping[str, Runner]], Callable[..., Any]]  # makes the function to capture
    models: Mapping[str, Model] = field(default_factory=dict)  # of which `build` is given the runners
    relevant: object = None  # all else that `build` uses; its repr goes into the template's key

    @property
    def is_weightless(self) -> bool:
        """Whether it can be captured without any weight."""
        return all(model.architecture.digest for model in self.models.values())


class Compiler:
    """The device must be open. `tuning` has the options of some kernels; None leaves all options to tinygrad."""

    def __init__(self, context: Context, capabilities: Capabilities, tuning: Mapping[str, str] | None) -> None:
        self._context, self._capabilities = context, capabilities
        self._tuning = tuning if Capability.KERNEL_OPTIONS in capabilities else None
        self.tally = kernel_cache.Tally()

    def capture(self, recipe: Recipe, name: str) -> bytes:
        """Gives a template. `name` is a hash of all that it depends on."""
        with self._lowering():
            unit, runners = self._uncaptured(recipe, weightless=True)
            if not recipe.is_weightless:  # such a graph must see its inputs' values
                for runner in runners:
                    runner.load_weights()
                unit.run(samples.sample(recipe.signature, 1))
            return template.capture(unit, [weight for runner in runners for weight in runner.weights], name)

    def link(self, recipe: Recipe, body: bytes) -> Any:
        return template.link(body, (content for model in recipe.models.values() for content in model.contents()))

    def capture_plainly(self, recipe: Recipe, name: str) -> Any:
        """As forks do it, for a tinygrad under which relinking stands aside. Here `name` covers the weights too."""
        pickling.number_buffers_from(name)
        with self._lowering():
            unit = self._uncaptured(recipe, weightless=False)[0]
            for _ in range(2):  # a JIT's first call is not captured
                unit.run(samples.sample(recipe.signature, 1))
        return unit.jit

    def _uncaptured(self, recipe: Recipe, weightless: bool) -> tuple[Unit, list[Runner]]:
        tools = self._context.tools
        runners = {name: Runner(model, tools.device, weightless) for name, model in recipe.models.items()}
        return Unit(TinyJit(recipe.build(runners), prune=True), recipe.signature, tools), list(runners.values())

    @contextmanager
    def _lowering(self) -> Iterator[None]:
        with ExitStack() as stack:
            chooser = None
            if self._tuning is not None:
                from stages.accelerate.kernels import (
                    hook,  # a tinygrad without that capability may lack what it imports
                )

                chooser = hook.Chooser(self._tuning, self.tally.names)
                stack.enter_context(hook.choosing(chooser.choose))
            if Capability.KERNEL_CACHE in self._capabilities:
                entry_of = chooser.entry_of if chooser else None
                stack.enter_context(kernel_cache.keeping_kernels(self._context, entry_of, self.tally))
            yield


def dump(value: Any, path: Path, container: str, capabilities: Capabilities) -> None:
    with path.open("wb") as file:
        (pickling.dump if Capability.CANONICAL_PICKLES in capabilities else containers.dump)(value, file, container)
