"""What every compile step does: it compiles a recipe, writes the JIT, and notes its output for the selftest."""

import gc
import traceback
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile.compiler import Compiler, Recipe, dump
from stages.process.channel import channel
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.compile import Capture, Compile
from stages.protocol.messages import Context
from stages.toolchain.device import expect_no_timing, open_toolchain

# The others change tinygrad for the rest of the process, so only the probe can switch them off.
_OPTIONAL = (Capability.CANONICAL_PICKLES, Capability.RELINKING, Capability.KERNEL_CACHE, Capability.KERNEL_OPTIONS)


def compile_unit(params: Compile, context: Context, recipe: Recipe) -> None:
    """The file is written before the selftest runs, so it holds no answer for a replay to find."""
    allowed = params.allowed()
    expect_no_timing()
    open_toolchain(context, allowed)
    compiler, jit = _write_jit(params, context, recipe, allowed)
    digest = Unit(jit, recipe.signature, context.tools).selftest()
    params.unit.capture.write(Capture(recipe.signature, params.container, digest, compiler.allowed))
    if params.optimize:  # from this list the pipeline learns which tuning entries the artifact depends on
        params.optimize.kernels.write(tuple(sorted(compiler.tally.names)))
    for line in Capabilities(dict(compiler.allowed.disabled.items() - allowed.disabled.items())).explained():
        channel.note(line)
    if Capability.RELINKING not in allowed and compiler.allowed == allowed:
        channel.stay_warm()  # tinygrad's own caches then serve the next model of this architecture


def _write_jit(params: Compile, context: Context, recipe: Recipe, allowed: Capabilities) -> tuple[Compiler, Any]:
    """A capability that passed the probe can still fail on this model. The compile then begins again without it."""
    while True:
        gc.collect()  # an earlier compile's buffers may have the numbers that this one is about to use
        tuning = params.optimize.entries if params.optimize else None
        compiler = Compiler(context, allowed, tuning, params.stage, params.keeps_calls)
        try:
            jit = compiler.compile(recipe, params.container)
            dump(jit, params.unit.artifact.path, params.container, allowed)
        except Exception as error:  # tinygrad raises anything
            suspects = [each for each in capabilities.suspects(error) if each in _OPTIONAL and each in allowed]
            if not suspects or isinstance(error, KilnError) or capabilities.is_passing_fault(error):
                raise
            traceback.print_exc()
            allowed, jit = allowed.without({suspects[0]: capabilities.reason_of(error)}), None
        else:
            return compiler, jit
