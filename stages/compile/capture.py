"""The recipe that every unit shares."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinygrad import TinyJit

from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.unit import Unit
from stages.backend import fast_paths, shims
from stages.backend.device import open_toolchain
from stages.backend.store import Store
from stages.backend.tested import TESTED_VERSION, is_tested
from stages.compile.architecture import Architecture
from stages.compile.runner import Runner
from stages.process.channel import channel
from stages.protocol.compile import Capture, Compile
from stages.protocol.messages import Context
from stages.protocol.params import flatten


@dataclass(frozen=True)
class Recipe:
    signature: Signature
    build: Callable[
        [Mapping[str, Runner]], Callable[..., Any]
    ]  # makes the function to capture, once the device is open
    models: Mapping[str, Architecture] = field(default_factory=dict)  # of which `build` is given the runners
    relevant: object = None  # all else that `build` uses; its repr goes into the template's key


def compile_unit(params: Compile, context: Context, recipe: Recipe) -> None:
    open_toolchain(context)
    kernels, digest = (_link if is_tested() else _compile_plainly)(params, context, recipe)
    params.unit.capture.write(Capture(recipe.signature, params.container, digest))
    if params.optimize:  # from which the pipeline learns which tuning entries the artifact depends on
        params.optimize.kernels.write(tuple(kernels))


def _uncaptured(context: Context, recipe: Recipe) -> tuple[Unit, list[Runner]]:
    runners = {name: Runner(model, context.tools.device) for name, model in recipe.models.items()}
    return Unit(TinyJit(recipe.build(runners), prune=True), recipe.signature, context.tools), list(runners.values())


def _compile_plainly(params: Compile, context: Context, recipe: Recipe) -> tuple[list[str], str]:
    channel.note(
        "built without optimisation or tuning, the kernel cache or relinking, "
        f"which were tested only with tinygrad {TESTED_VERSION}"
    )
    tools = {name: value for name, value in context.toolchain.items() if name != "libraries"}
    sources = [model.sha256 for model in recipe.models.values()]
    content = json.dumps(
        [sources, repr(recipe.signature), repr(recipe.relevant), flatten(params).values, tools], sort_keys=True
    )
    shims.number_buffers_from(hashlib.sha256(content.encode()).hexdigest())
    unit, other = _uncaptured(context, recipe)[0], samples.sample(recipe.signature, 1)
    unit.run(other)  # a JIT's first call is not captured
    digest = unit.selftest()
    unit.run(other)  # so that a replay which computes nothing does not find the selftest's answer in the file
    fast_paths.dump(unit.jit, params.unit.artifact.path, params.container)
    return [], digest


def _link(params: Compile, context: Context, recipe: Recipe) -> tuple[list[str], str]:
    """The file is written before the JIT's first run, so it holds no answer for a replay to find."""
    from stages.backend.template import Template  # other tinygrads lack what it imports

    templates = _Templates(params, context, recipe)
    if found := templates.find():
        kernels, template = found[0], Template.decode(found[1])
        print("relinked: this architecture was compiled before")
    else:
        kernels, template = _capture(params, context, recipe)
        templates.keep(kernels, template.encode)
    jit = template.link(content for model in recipe.models.values() for content in model.contents())
    del template  # and with it the weights that were only rearranged
    fast_paths.dump(jit, params.unit.artifact.path, params.container)
    return kernels, Unit(jit, recipe.signature, context.tools).selftest()


def _capture(params: Compile, context: Context, recipe: Recipe) -> tuple[list[str], Any]:
    from stages.backend import kernel_cache, template  # other tinygrads lack what it imports

    with kernel_cache.keeping_kernels(context, params.optimize.entries if params.optimize else None) as kernels:
        unit, runners = _uncaptured(context, recipe)
        if not all(model.digest for model in recipe.models.values()):  # such a graph must see its inputs' values
            for graph in runners:
                graph.load_weights()
            unit.run(samples.sample(recipe.signature, 1))
        captured = template.capture(unit, [weight for graph in runners for weight in graph.weights])
    return sorted(kernels), captured


class _Templates:
    """Under a unit's architecture lies the list of its kernels. Its template also goes by their tuning entries."""

    def __init__(self, params: Compile, context: Context, recipe: Recipe) -> None:
        self._store = Store(context, "templates", f"stages.{params.stage}")
        self._tuning = params.optimize.entries if params.optimize else {}
        digests = {name: model.digest for name, model in recipe.models.items()}
        self._can_relink = bool(digests) and all(digests.values())
        signatures = [model.signature for model in recipe.models.values()]
        shape = (params.stage, bool(params.optimize), recipe.signature, recipe.relevant, signatures, digests)
        self._key = self._store.key(shape)

    def _tuned_key(self, kernels: list[str]) -> str:
        return self._store.key(self._key, list(map(self._tuning.get, kernels)))

    def find(self) -> tuple[list[str], bytes] | None:
        listing = self._store.get(self._key) if self._can_relink else None
        body = listing and self._store.get(self._tuned_key(kernels := json.loads(listing)))
        return (kernels, body) if body else None

    def keep(self, kernels: list[str], encode: Callable[[], bytes]) -> None:
        if self._can_relink:
            if not self._store.get(key := self._tuned_key(kernels)):  # a remote cache gets only what was asked for
                self._store.put(key, encode())
            self._store.put(self._key, json.dumps(kernels).encode())
