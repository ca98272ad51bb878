"""Times work-group sizes on the GPU, for a cross-build, which could only guess them."""

import dataclasses
import math
from typing import Any

from tinygrad.engine.realize import optimize_local_size
from tinygrad.helpers import unwrap
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp


def _may_regroup(program: UOp) -> bool:
    """Such a kernel asks only for its global id, so its result does not depend on the groups."""
    return any(uop.op is Ops.SPECIAL and uop.arg.startswith("i") for uop in program.src[1].src)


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
            call = unwrap(optimize_local_size(call, ungrouped))
            tuned.append(work.arg.name)
        calls.append(call)
    return linear.replace(src=tuple(calls))


def tune(loaded: Any) -> int:
    """Tunes a TinyJit, or each one in a dict, in place. Returns how many kernels that covered."""
    if isinstance(loaded, dict):
        return sum(map(tune, loaded.values()))
    tuned: list[str] = []
    if captured := getattr(loaded, "captured", None):
        loaded.captured = dataclasses.replace(captured, _linear=_tune(captured._linear, tuned))
    return len(tuned)
