"""Compiles an architecture once, as a template, and links each model's weights into that."""

import json
import os
from collections.abc import Iterator
from typing import Any

from tinygrad.device import Buffer

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import memory
from modelkiln_runtime.run import buffers, samples
from stages.accelerate import generations, patches, template
from stages.accelerate.store import Store
from stages.compile.compiler import Compiler, Recipe
from stages.compile.runner import PreparedNetwork, Runner
from stages.protocol.compile import SMALL_WEIGHTS, WEIGHTLESS, WHOLE

_in_this_process: dict[str, bytes] = {}  # the templates of recipes that belong to no stage, such as the probe's


def look() -> None:
    patches.READ_CONSTANT.current  # noqa: B018
    generations.jit_adapter()


def relinked(compiler: Compiler, recipe: Recipe) -> Any:
    templates = _Templates(compiler, recipe)
    if body := templates.find():
        print("relinked: this architecture was compiled before")
    else:
        templates.keep(body := _capture(compiler, recipe))
    jit, linked = template.link(body, (each for network in recipe.networks.values() for each in _contents(network)))
    _check_weights(recipe, linked)
    return jit


def _check_weights(recipe: Recipe, linked: list[Buffer]) -> None:
    """Parity misses another model's weight in a part that the samples leave off, and the twin has its own weights."""
    weights = [(weight, network) for network in recipe.networks.values() for weight in network.architecture.weights]
    for buffer, (weight, network) in zip(linked, weights, strict=True):
        path = network.folder / weight.file if weight.file else network.parts / SMALL_WEIGHTS
        with path.open("rb", buffering=0) as file:
            stored = os.pread(file.fileno(), weight.length, weight.offset)
        if buffers.read_buffer(buffer, buffer.nbytes, "uint8").tobytes() != stored:
            raise KilnError(f"relinking: the weight {weight.name} is not the file's. Please report it")


def _is_weightless(recipe: Recipe) -> bool:
    """Whether the recipe can be captured without reading any weight."""
    return all(network.architecture.digest for network in recipe.networks.values())


def _capture(compiler: Compiler, recipe: Recipe) -> bytes:
    with compiler.lowering():
        device = compiler.context.tools.device
        runners = {component: _WeightlessRunner(network, device) for component, network in recipe.networks.items()}
        unit = compiler.uncaptured(recipe, runners)
        if not _is_weightless(recipe):  # such a graph must see its inputs' values
            for runner in runners.values():
                runner.load_weights()
            unit.run(samples.sample(recipe.signature, 1))
        return template.capture(unit, [weight for runner in runners.values() for weight in runner.weights])


def _contents(network: PreparedNetwork) -> Iterator[bytearray]:
    """Reads one weight at a time."""
    for weight in network.architecture.weights:
        with (network.folder / weight.file if weight.file else network.parts / SMALL_WEIGHTS).open("rb") as file:
            file.seek(weight.offset)
            if file.readinto(content := bytearray(weight.length)) != weight.length:
                raise KilnError(f"the ONNX file ends within the weight {weight.name}: fetch or export it again")
        yield content


class _WeightlessRunner(Runner):
    """Its weights are the buffers in `weights`, which hold nothing until they are loaded or linked."""

    def __init__(self, network: PreparedNetwork, device: str) -> None:
        super().__init__(network, device, WEIGHTLESS if network.architecture.digest else WHOLE)
        self.weights: list[Buffer] = []
        for weight in network.architecture.weights:
            tensor = self.onnx_runner.graph_values[weight.name] = buffers.empty(weight.shape, weight.dtype, device)
            self.weights.append(memory.buffer_of(tensor))
        # It would otherwise read each shape back from the device, which takes milliseconds.
        getattr(self.onnx_runner, "_python_const_cache", {}).update(network.architecture.integers)

    def load_weights(self) -> None:
        for weight, content in zip(self.weights, _contents(self.network), strict=True):
            buffers.fill(weight, content)


def loaded_runner(network: PreparedNetwork, device: str) -> Runner:
    """A runner that schedules the very kernels of a relinked compile."""
    (runner := _WeightlessRunner(network, device)).load_weights()
    return runner


class _Templates:
    """Two lookups: an architecture gives the names of its kernels, and their tuning entries then give the template."""

    def __init__(self, compiler: Compiler, recipe: Recipe) -> None:
        self._compiler, self._is_reusable = compiler, bool(recipe.networks) and _is_weightless(recipe)
        self._store = Store(compiler.context, "templates", f"stages.{compiler.stage or 'compile.compiler'}")
        networks = {name: (each.signature, each.architecture.digest) for name, each in recipe.networks.items()}
        how = compiler.stage, compiler.allowed.names, compiler.keeps_calls, compiler.variant
        self.key = self._store.key(*how, recipe.signature, recipe.relevant, networks)

    def _tuned_key(self, kernels: list[str]) -> str:
        return self._store.key(self.key, list(map((self._compiler.tuning or {}).get, kernels)))

    def find(self) -> bytes | None:
        if not self._compiler.stage:
            return _in_this_process.get(self.key)
        listing = self._store.get(self.key) if self._is_reusable else None
        if body := listing and self._store.get(self._tuned_key(kernels := json.loads(listing))):
            self._compiler.tally.names.update(kernels)
        return body

    def keep(self, body: bytes) -> None:
        if self._is_reusable and not self._compiler.stage:
            _in_this_process[self.key] = body
        elif self._is_reusable:
            kernels = sorted(self._compiler.tally.names)
            if not self._store.get(key := self._tuned_key(kernels)):  # a remote cache gets only what was asked for
                self._store.put(key, body)
            self._store.put(self.key, json.dumps(kernels).encode())
