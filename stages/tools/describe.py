"""Tells the pipeline what it cannot learn without running a target's Python or opening its device."""

import importlib.metadata
import importlib.util
import os
import platform
from dataclasses import replace

import tinygrad

from modelkiln_runtime.run import compatibility
from stages.protocol.describe import DescribeToolchain, ToolchainFacts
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
        from stages.emulate import compilers, opening  # a native build must work where this cannot be imported

        opening.open_fake_devices(context.scratch, [device])
        compiler = compilers.find(device)
        found = replace(found, compiler=compiler.name, needs=compiler.needs)
    else:
        expect_no_timing()
        open_devices(context, [device])
        found = replace(found, arch=compatibility.arch_of(device), compiler=device_compiler.describe(device))
    return replace(found, files=(*files, *device_compiler.loaded_compilers()))
