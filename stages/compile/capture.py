"""What every compile step does: it finds or captures a template, links the weights into it, and writes the JIT."""

import json
from contextlib import suppress
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import is_shared
from modelkiln_runtime.run.unit import Unit
from stages.accelerate.store import Store
from stages.compile import compiling
from stages.compile.compiling import Compiler, Recipe
from stages.probe.capabilities import expected, is_probed, open_probed
from stages.process.channel import channel
from stages.process.child import Child, Ended
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.compile import Capture, Compile
from stages.protocol.messages import Context
from stages.toolchain.device import expect_no_timing, open_toolchain

_Captured = tuple[list[str], bytes]  # the names of its kernels, and a template


def compile_unit(params: Compile, context: Context, recipe: Recipe) -> None:
    """The file is written before the selftest runs, so it holds no answer for a replay to find."""
    expect_no_timing()
    capabilities, ahead = _probed(params, context, recipe)
    if why := capabilities.aside.get(Capability.SIDE_BY_SIDE):
        raise KilnError(f"this tinygrad lets separate pickles share buffers ({why}): build with another commit of it")
    compiler = Compiler(context, capabilities, params.optimize.entries if params.optimize else None)
    templates = _Templates(params, context, recipe, sorted(capabilities.aside))
    if Capability.RELINKING in capabilities:
        kernels, jit = _linked(compiler, recipe, templates, ahead)
    else:
        if recipe.models:
            channel.note(f"compiled in full, since relinking stands aside: {capabilities.aside[Capability.RELINKING]}")
        jit, kernels = compiler.capture_plainly(recipe, templates.key_with_weights), _lowered(compiler)
    compiling.dump(jit, params.unit.artifact.path, params.container, capabilities)
    digest = Unit(jit, recipe.signature, context.tools).selftest()
    params.unit.capture.write(Capture(recipe.signature, params.container, digest))
    if params.optimize:  # from which the pipeline learns which tuning entries the artifact depends on
        params.optimize.kernels.write(tuple(kernels))


def _probed(params: Compile, context: Context, recipe: Recipe) -> tuple[Capabilities, _Captured | None]:
    """Opens the device. Where that can be shared, a fork captures the template while the probe is still running."""
    tools = context.tools
    if is_probed(context) or not (tools.cross or is_shared((tools.device, tools.warp_device), tools.env)):
        return open_probed(context), None

    def capture() -> _Captured | None:
        promised = expected(context)
        templates = _Templates(params, context, recipe, sorted(promised.aside))
        if Capability.RELINKING not in promised or templates.find():
            return None
        open_toolchain(context)
        compiler = Compiler(context, promised, params.optimize.entries if params.optimize else None)
        body = compiler.capture(recipe, templates.key)
        return _lowered(compiler), body

    with Child(capture) as child:
        capabilities, captured = open_probed(context), None
        with suppress(Ended):  # this process then meets the error again, and reports it
            captured = child.answer()  # even if it is of no use: the fork may be in mid-word to the pipeline
    return capabilities, None if capabilities.surprising else captured


def _linked(
    compiler: Compiler, recipe: Recipe, templates: "_Templates", ahead: _Captured | None
) -> tuple[list[str], Any]:
    if ahead:
        kernels, body = ahead
        templates.keep(kernels, body)
    elif found := templates.find():
        print("relinked: this architecture was compiled before")
        kernels, body = found
    else:
        body, kernels = compiler.capture(recipe, templates.key), _lowered(compiler)
        templates.keep(kernels, body)
    return kernels, compiler.link(recipe, body)


def _lowered(compiler: Compiler) -> list[str]:
    if (tally := compiler.tally).lowered or tally.taken:
        print(f"lowered {tally.lowered} kernels, and took {tally.taken} from the cache")
    else:
        print("lowered every kernel, without the cache")
    return sorted(tally.names)


class _Templates:
    """Under a unit's architecture lies the list of its kernels. Its template also goes by their tuning entries."""

    def __init__(self, params: Compile, context: Context, recipe: Recipe, aside: list[str]) -> None:
        self._store = Store(context, "templates", f"stages.{params.stage}")
        self._tuning = params.optimize.entries if params.optimize else {}
        self._can_relink = bool(recipe.models) and recipe.is_weightless
        models = {name: (model.signature, model.architecture.digest) for name, model in recipe.models.items()}
        is_optimized = bool(params.optimize) and Capability.KERNEL_OPTIONS not in aside
        self.key = self._store.key(params.stage, is_optimized, recipe.signature, recipe.relevant, models)
        weights = [model.sha256 for model in recipe.models.values()]
        self.key_with_weights = self._store.key(self.key, weights, params.container)

    def _tuned_key(self, kernels: list[str]) -> str:
        return self._store.key(self.key, list(map(self._tuning.get, kernels)))

    def find(self) -> _Captured | None:
        listing = self._store.get(self.key) if self._can_relink else None
        body = listing and self._store.get(self._tuned_key(kernels := json.loads(listing)))
        return (kernels, body) if body else None

    def keep(self, kernels: list[str], body: bytes) -> None:
        if self._can_relink:
            if not self._store.get(key := self._tuned_key(kernels)):  # a remote cache gets only what was asked for
                self._store.put(key, body)
            self._store.put(self.key, json.dumps(kernels).encode())
