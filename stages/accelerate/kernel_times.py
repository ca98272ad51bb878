"""Times each kernel of a loaded TinyJit, in the order and with the buffers of a real call."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from tinygrad import Tensor
from tinygrad.engine import jit, realize
from tinygrad.helpers import ansistrip

_ROUNDS = 3


def _calls(linear: Any) -> Iterator[Any]:
    """Batches are taken apart, for a batch is timed only as a whole."""
    for call in linear.src:
        work = call.src[0]
        yield from _calls(work.src[0]) if work.op.name == "CUSTOM_FUNCTION" and work.arg == "graph" else [call]


def kernel_times(function: Any, arguments: Mapping[str, Tensor], positional: bool) -> dict[str, list[float]]:
    """The seconds of each launch, by kernel name: the least of a few rounds, since noise only ever adds."""
    inputs = jit._prepare_jit_inputs(*((tuple(arguments.values()), {}) if positional else ((), arguments)))[0]
    context = realize.ExecContext(input_uops=tuple(inputs), update_stats=False, wait=True)
    calls = list(_calls(function.captured.linear))
    rounds = [
        [sum(filter(None, realize.pm_exec.rewrite(call, context) or ())) for call in calls] for _ in range(_ROUNDS)
    ]
    times = collections.defaultdict(list)
    for call, seconds in zip(calls, zip(*rounds, strict=True), strict=True):
        if call.src[0].op.name == "PROGRAM":
            times[ansistrip(call.src[0].arg.name)].append(float(min(seconds)))
    return times


def look() -> None:
    """The probe times a small network's kernels."""
