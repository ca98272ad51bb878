"""Counts the kernels and the arithmetic of one call of a JIT."""

from collections.abc import Callable
from typing import Any

from tinygrad.helpers import GlobalCounters

from modelkiln_runtime.errors import KilnError


def look() -> None:
    GlobalCounters.global_ops  # noqa: B018


def count_operations(call: Callable[[], object]) -> int:
    GlobalCounters.reset()
    call()
    return int(GlobalCounters.global_ops)


def count_kernels(jit: Any) -> int:
    captured = jit.captured
    if hasattr(captured, "linear"):
        return _count_programs(captured.linear)
    if hasattr(captured, "jit_cache"):
        return sum(type(item.prg).__name__ == "CompiledRunner" for item in captured.jit_cache)
    raise KilnError("this tinygrad keeps a JIT's calls in a way that is not known here")


def _count_programs(node: Any) -> int:
    """A call's first source is a program, a copy, or a batch of further calls."""
    if node.op.name == "PROGRAM":
        return 1
    return sum(map(_count_programs, node.src if node.op.name == "LINEAR" else node.src[:1]))
