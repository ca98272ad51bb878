"""Times each kernel of a loaded TinyJit, in the order and with the buffers of a real call."""

import collections
from collections.abc import Mapping
from typing import Any

from tinygrad import Tensor
from tinygrad.engine import jit, realize
from tinygrad.helpers import ansistrip

from modelkiln_runtime.errors import KilnError
from stages.accelerate.jit_calls import calls_of, linear_of, name_of, submission_of

_ROUNDS = 3


def kernel_times(function: Any, arguments: Mapping[str, Tensor], positional: bool) -> dict[str, list[float]]:
    """The seconds of each launch, by kernel name: the least of a few rounds, since noise only ever adds."""
    calls = list(calls_of(linear_of(function)))
    if any(map(submission_of, calls)):
        raise KilnError("a host program submits the kernels all at once (HCQ2)")
    if hasattr(function.captured, "_externs"):
        raise KilnError("the JIT's kernels get their buffers only as it is called")
    inputs = jit._prepare_jit_inputs(*((tuple(arguments.values()), {}) if positional else ((), arguments)))[0]
    context = realize.ExecContext(input_uops=tuple(inputs), update_stats=False, wait=True)
    rounds = [
        [sum(filter(None, realize.pm_exec.rewrite(call, context) or ())) for call in calls] for _ in range(_ROUNDS)
    ]
    times = collections.defaultdict(list)
    for call, seconds in zip(calls, zip(*rounds, strict=True), strict=True):
        if call.src[0].op.name == "PROGRAM":
            times[ansistrip(name_of(call.src[0]))].append(float(min(seconds)))
    return times


def look() -> None:
    """The probe times a small network's kernels."""
