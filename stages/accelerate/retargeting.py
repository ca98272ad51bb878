"""Makes a JIT retargetable, as `compile_onnx.py --retargetable` does: its processor's programs keep only their source.

modelkiln_runtime/fast/compiling.py compiles those again as the JIT is loaded.
"""

import os
from typing import Any

from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat, graph_rewrite

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.fast import compiling
from modelkiln_runtime.format.devices import DeviceSpec
from modelkiln_runtime.format.tinygrad_tree import HOST_SETTING


def look() -> None:
    if not hasattr(compiling.entry_points(), "lower_and_compile"):
        raise KilnError("only a tinygrad of August 2026 or later, such as 0.14.0, compiles a JIT as it is loaded")
    if DeviceSpec.parse(os.environ.get(HOST_SETTING, "")).renderer == "CLANG":
        raise KilnError(
            f"the files would hold C, and this tinygrad gives a car's host programs to LLVM: set {HOST_SETTING} in "
            "the target's `env` to the car's own, which is CPU:LLVM, or CPU:TCC if the car has libtcc"
        )


def _without_binary(program: UOp) -> UOp | None:
    is_for_the_host = program.arg.target.device == "CPU" and program.src[-1].op is Ops.BINARY
    return program.replace(src=program.src[:-1]) if is_for_the_host else None


def strip(jit: Any) -> None:
    """The JIT must not have run since it was loaded."""
    rules = PatternMatcher([(UPat(Ops.PROGRAM, name="program"), _without_binary)])
    jit.captured._linear = graph_rewrite(jit.captured._linear, rules, walk=True, enter_calls=True)
