"""Finds machine code for a processor inside a GPU's JIT, and checks it against what the toolchain says.

The pipeline tells from a tinygrad's source whether there will be such code. This check catches a tree that it misread.
"""

from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.toolchain import NO_COMPILER, Toolchain


def host_programs(jit: Any) -> list[Any]:
    """The JIT's programs for the processor. This reads only what openpilot's own compile script reads."""
    programs, seen, waiting = [], set(), [getattr(jit.captured, "_linear", None)]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if node.op.name != "PROGRAM":
            waiting += node.src
        elif hasattr(node.arg, "target") and node.arg.target.device == "CPU":  # it has one since August 2026
            programs.append(node)
    return programs


def check(jit: Any, tools: Toolchain) -> None:
    if tools.device == "CPU" or NO_COMPILER in tools.compiler:  # a build with no compiler is never released
        return
    if unstated := {program.arg.target.arch for program in host_programs(jit)} - {tools.processor}:
        raise KilnError(
            f"host code: it holds machine code for the processor {min(unstated)}, but its toolchain names "
            f"{tools.processor or 'no processor'}, so a machine that cannot run that code would load it. "
            "Build it natively, and add `;CPU` to the target's DEV"
        )


def check_retargetable(jit: Any) -> None:
    """A loader compiles only the programs that have no binary, and would run the builder's code in any other."""
    if any(program.src[-1].op.name == "BINARY" for program in host_programs(jit)):
        raise KilnError("retargetable: it still holds machine code for the builder's processor")
