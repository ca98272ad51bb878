"""What every compile step does: it compiles a recipe, writes the JIT, and notes its output for the selftest."""

import gc
import hashlib
import os
from contextlib import suppress
from dataclasses import replace

import tinygrad

from modelkiln_runtime.run.unit import Unit
from stages.compile import held_weights
from stages.compile.compiler import Compiler, Recipe, dump
from stages.process.channel import channel
from stages.protocol.capabilities import Capability
from stages.protocol.compile import Capture, Compile
from stages.protocol.messages import Context
from stages.toolchain.device import expect_no_timing, open_toolchain


def compile_unit(params: Compile, context: Context, recipe: Recipe) -> None:
    """Compiles and writes a unit.

    The selftest runs after the file is written, so that the file cannot hold its result and pass a later selftest
    without computing.
    """
    expect_no_timing()
    allowed = open_toolchain(context, params.allowed(), variant := params.variant.read())
    basics = allowed.basics_for({each for own in recipe.networks.values() for each in own.architecture.operators})
    context = _with_settings(context, variant.settings)
    gc.collect()  # an earlier compile's buffers may have the numbers that this one is about to use
    entries = params.optimize.entries if params.optimize else None
    compiler = Compiler(context, allowed, entries, params.stage, params.keeps_calls, variant)
    jit = compiler.compile(recipe, params.container)
    weights = held_weights.noted(jit) if recipe.networks and Capability.RELINKING in allowed else ()
    dump(jit, params.unit.artifact.path, params.container, allowed)
    digest = Unit(jit, recipe.signature, context.tools).selftest()
    graphs = {name: each.architecture.digest or each.sha256 for name, each in recipe.networks.items()}
    tuning = [(name, (compiler.tuning or {}).get(name)) for name in sorted(compiler.tally.names)]
    traits = recipe.signature, recipe.relevant, graphs, tuning, params.container, sorted(allowed.disabled)
    architecture = hashlib.sha256(repr((traits, variant)).encode()).hexdigest()
    params.unit.capture.write(
        Capture(recipe.signature, params.container, digest, allowed, architecture, basics, weights)
    )
    if params.optimize:  # from this list the pipeline learns which tuning entries the artifact depends on
        params.optimize.kernels.write(tuple(sorted(compiler.tally.names)))
    if Capability.RELINKING not in allowed and not context.without:
        channel.stay_warm()  # tinygrad's own caches then serve the next model of this architecture


def _with_settings(context: Context, settings: dict[str, str]) -> Context:
    """Gives tinygrad these for the rest of the process. The caches of kernels go by the context that this returns."""
    for name, value in settings.items():
        os.environ[name] = value  # tinygrad reads some settings when it first needs them, and the others at import
        with suppress(KeyError):
            tinygrad.Context(**{name: int(value)}).__enter__()
    return replace(context, toolchain=context.toolchain | {"env": context.tools.env | settings})
