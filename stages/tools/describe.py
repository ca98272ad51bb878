"""Tells the pipeline what it cannot learn without running a target's Python or opening its device."""

import importlib.metadata
import importlib.util
import os
import pickle
import platform
import traceback
from dataclasses import replace

import numpy as np
import tinygrad
from tinygrad import Tensor, TinyJit

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import compatibility
from stages import capabilities
from stages.process.errors import is_passing_fault, reason_of
from stages.protocol.describe import DescribeToolchain, EmulatorFailed, ToolchainFacts
from stages.protocol.messages import Context
from stages.toolchain import device_compiler
from stages.toolchain.device import expect_no_timing, open_devices


def run(params: DescribeToolchain, context: Context) -> ToolchainFacts:
    python = ".".join(platform.python_version_tuple()[:2])
    libraries = {"python": python, **{name: importlib.metadata.version(name) for name in params.libraries}}
    files = tuple(spec.origin for spec in map(importlib.util.find_spec, params.libraries) if spec and spec.origin)
    found = ToolchainFacts(os.path.dirname(tinygrad.__file__), libraries, files)
    if not (device := params.device):
        return found
    if params.cross:
        found = _with_emulated_device(found, device, context)
    else:
        expect_no_timing()
        open_devices(context, [device], try_compiler=not params.stands_in)
        problem = _stand_in_problem(device) if params.stands_in else ""
        arch, compiler = compatibility.arch_of(device), device_compiler.describe(device)
        found = replace(found, arch=arch, compiler=compiler, problem=problem)
    return replace(found, files=(*files, *device_compiler.loaded_compilers()))


def _with_emulated_device(found: ToolchainFacts, device: str, context: Context) -> ToolchainFacts:
    """Tries the emulator now, so that a failure of its own is never taken for a model's."""
    try:
        compiler = capabilities.emulator().open_for_a_trial(context.scratch, device)
        _run_a_small_product(device)
    except Exception as error:  # an import can raise anything
        is_refusal = isinstance(error, KilnError) and not isinstance(error, EmulatorFailed)
        if is_refusal or is_passing_fault(error):
            raise
        traceback.print_exc()
        return replace(found, problem=reason_of(error))
    return replace(found, compiler=compiler.name, needs=compiler.needs)


def _stand_in_problem(device: str) -> str:
    """tinygrad silently does without textures on a driver that lacks what it wants, so the kernels must show them."""
    try:
        pickled = _run_a_small_product(device)
    except Exception as error:  # drivers raise anything
        return f"it cannot run the target's kernels ({reason_of(error)})"
    wants_textures = os.environ.get("IMAGE", "0") not in ("", "0")
    return "tinygrad uses no textures on it" if wants_textures and b"read_imagef" not in pickled else ""


def _run_a_small_product(device: str) -> bytes:
    """Returns the pickled JIT. The numbers are small integers, so that float16 gives the exact result too."""
    random = np.random.default_rng(0)
    weights, *inputs = (random.integers(-3, 4, (16, 16)).astype(np.float32) for _ in range(4))
    on_device = Tensor(weights, device=device).realize()
    jit = TinyJit(lambda x: (x @ on_device).realize())
    for given in inputs:  # a JIT runs its first call plainly, captures the second, and replays the third
        if not np.array_equal(jit(Tensor(given, device=device).realize()).numpy(), given @ weights):
            # This never switches the emulator off: another device would hide a fault in the kernels for this one.
            raise KilnError(f"a small matrix product gave wrong values on {device}: build with another tinygrad")
    return pickle.dumps(jit)
