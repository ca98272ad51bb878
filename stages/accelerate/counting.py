"""Counts the kernels and the arithmetic of one call of a JIT."""

from collections.abc import Callable
from typing import Any

from tinygrad.helpers import GlobalCounters, ansistrip

from modelkiln_runtime.errors import KilnError
from stages.accelerate.jit_calls import COPIES, calls_of, linear_of, name_of, submission_of

_KERNELS = ("PROGRAM", "SINK")  # the second is a kernel that is compiled as it first runs
_VIEWS = ("BUFFER_VIEW", "SLICE")


def look() -> None:
    GlobalCounters.global_ops  # noqa: B018


def count_operations(call: Callable[[], object]) -> int:
    GlobalCounters.reset()
    call()
    return int(GlobalCounters.global_ops)


def count_kernels(jit: Any) -> int:
    """Any call that is not understood raises an error, since it could stand for any number of kernels."""
    if hasattr(jit.captured, "jit_cache"):  # until April 2026
        return sum(map(_count_item, jit.captured.jit_cache))
    calls = list(calls_of(linear_of(jit)))
    submissions = list(filter(None, map(submission_of, calls)))
    if submissions and not any(getattr(each, "kernels", None) for each in submissions):
        raise _not_understood("a host program that does not list its kernels")
    submitted = (_is_kernel(entry[1]) for each in submissions for entry in each.kernels)
    return sum(submitted) + sum(_count_call(call) for call in calls if not submission_of(call))


def _count_item(item: Any) -> int:
    if batch := getattr(item.prg, "jit_cache", None):
        return sum(map(_count_item, batch))
    if (kind := type(item.prg).__name__) not in ("CompiledRunner", "BufferCopy", "BufferXfer", "ViewOp"):
        raise _not_understood(f"a {kind}")
    return kind == "CompiledRunner"


def _count_call(call: Any) -> int:
    kind = (work := call.src[0]).op.name
    if kind == "PROGRAM" and name_of(work).startswith("hcq"):
        raise _not_understood("a host program that does not list its kernels")
    if kind not in (*_KERNELS, *COPIES, *_VIEWS):
        raise _not_understood(f"a call of {kind}")
    return kind in _KERNELS


def _is_kernel(submitted: Any) -> bool:
    """Release 0.14.0 lists a call for each submitted kernel or copy, and later trees only its name."""
    name = submitted if isinstance(submitted, str) else submitted.arg.name
    return not ansistrip(name).startswith("copy ")


def _not_understood(what: str) -> KilnError:
    return KilnError(f"the kernels cannot be counted, since the JIT holds {what}")
