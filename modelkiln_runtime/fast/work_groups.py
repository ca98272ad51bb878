"""Times work-group sizes on the GPU, for a cross-build, which could only guess them."""

import dataclasses
import math
from typing import Any

from tinygrad.engine import realize
from tinygrad.helpers import unwrap
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from ..errors import KilnError


def _may_regroup(program: UOp) -> bool:
    """Such a kernel asks only for its global id, so its result does not depend on the groups."""
    uops = next(part.src for part in program.src if part.op is Ops.LINEAR)
    return any(uop.op is Ops.SPECIAL and uop.arg.startswith("i") for uop in uops)


def _tune(linear: UOp, tuned: list[str]) -> UOp:
    calls = []
    for call in linear.src:
        work, *arguments = call.src
        if work.op is Ops.CUSTOM_FUNCTION and work.arg == "graph":
            call = call.replace(src=(work.replace(src=(_tune(work.src[0], tuned),)), *arguments))
        elif work.op is Ops.PROGRAM and _may_regroup(work):
            sizes = zip(work.arg.global_size, work.arg.local_size, strict=True)
            items = tuple(round(math.prod(pair)) for pair in sizes)
            ungrouped = work.replace(arg=dataclasses.replace(work.arg, global_size=items, local_size=None))
            call = unwrap(realize.optimize_local_size(call, ungrouped))
            tuned.append(work.arg.name)
        calls.append(call)
    return linear.replace(src=tuple(calls))


def tune(loaded: Any) -> int:
    """Tunes a TinyJit, or each one in a dict, in place. Returns how many kernels that covered."""
    if not hasattr(realize, "pm_optimize_local_size"):
        raise KilnError("this tinygrad cannot time work groups after a compile: leave out --tune")
    if isinstance(loaded, dict):
        return sum(map(tune, loaded.values()))
    tuned: list[str] = []
    if captured := getattr(loaded, "captured", None):
        field = "_linear" if hasattr(captured, "_linear") else "linear"  # the latter in tinygrad 0.13
        loaded.captured = dataclasses.replace(captured, **{field: _tune(getattr(captured, field), tuned)})
    return len(tuned)
