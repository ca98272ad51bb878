"""What every compile step does: it compiles a recipe, writes the JIT, and notes its output for the selftest."""

import gc
import hashlib
import os
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tinygrad

from modelkiln_runtime.errors import KilnError, full_disk
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile.compiler import Compiler, Recipe, dump
from stages.process.channel import channel
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.compile import Capture, Compile
from stages.protocol.messages import Context
from stages.toolchain.device import expect_no_timing, open_toolchain

# A compile can retry without these. The others patch tinygrad for the whole process, so only the probe drops them.
_OPTIONAL = (
    Capability.CANONICAL_PICKLES,
    Capability.RELINKING,
    Capability.KERNEL_CACHE,
    Capability.KERNEL_OPTIONS,
    Capability.KERNEL_SEARCH,
)
_first_setup: list[object] = []  # what the first compile of this process was allowed, and its variant


def compile_unit(params: Compile, context: Context, recipe: Recipe) -> None:
    """Compiles and writes a unit.

    The selftest runs after the file is written, so that the file cannot hold its result and pass a later selftest
    without computing.
    """
    allowed, variant = params.allowed(), params.variant.read()
    # Patches and settings stay, and so do the programs that tinygrad made with them. A new process must take this one.
    if _first_setup and _first_setup != [allowed, variant]:
        raise KilnError("this warm process was set up with other capabilities, or for another variant")
    _first_setup[:] = allowed, variant
    expect_no_timing()
    open_toolchain(context, allowed)
    context = _with_settings(context, variant.settings)
    compiler, jit = _write_jit(params, context, recipe, allowed)
    digest = Unit(jit, recipe.signature, context.tools).selftest()
    graphs = {name: each.architecture.digest or each.sha256 for name, each in recipe.networks.items()}
    tuning = [(name, (compiler.tuning or {}).get(name)) for name in sorted(compiler.tally.names)]
    traits = recipe.signature, recipe.relevant, graphs, tuning, params.container, sorted(compiler.allowed.disabled)
    architecture = hashlib.sha256(repr((traits, variant)).encode()).hexdigest()
    params.unit.capture.write(Capture(recipe.signature, params.container, digest, compiler.allowed, architecture))
    if params.optimize:  # from this list the pipeline learns which tuning entries the artifact depends on
        params.optimize.kernels.write(tuple(sorted(compiler.tally.names)))
    if Capability.RELINKING not in allowed and compiler.allowed == allowed:
        channel.stay_warm()  # tinygrad's own caches then serve the next model of this architecture


def _with_settings(context: Context, settings: dict[str, str]) -> Context:
    """Gives tinygrad these for the rest of the process. The caches of kernels go by the context that this returns."""
    for name, value in settings.items():
        os.environ[name] = value  # tinygrad reads some settings when it first needs them, and the others at import
        with suppress(KeyError):
            tinygrad.Context(**{name: int(value)}).__enter__()
    return replace(context, toolchain=context.toolchain | {"env": context.tools.env | settings})


def _write_jit(params: Compile, context: Context, recipe: Recipe, allowed: Capabilities) -> tuple[Compiler, Any]:
    """Compiles and pickles the recipe. If a capability fails on this model, the compile starts again without it."""
    while True:
        gc.collect()  # an earlier compile's buffers may have the numbers that this one is about to use
        tuning = params.optimize.entries if params.optimize else None
        compiler = Compiler(context, allowed, tuning, params.stage, params.keeps_calls, params.variant.read())
        try:
            jit = compiler.compile(recipe, params.container)
            dump(jit, params.unit.artifact.path, params.container, allowed)
        except Exception as error:  # tinygrad raises exceptions of every type
            suspects = [each for each in capabilities.suspects(error) if each in _OPTIONAL and each in allowed]
            if not suspects or isinstance(error, KilnError):
                raise
            if capabilities.is_passing_fault(error):
                if not isinstance(error, OSError) or full_disk(error):  # no wing is to blame for a lack of room
                    raise
                channel.provisional(f"{suspects[0]} failed with {type(error).__name__}")
            traceback.print_exc()
            allowed, jit = allowed.without({suspects[0]: capabilities.reason_of(error)}), None
        else:
            return compiler, jit
