"""Counts the work of one call of a JIT: its kernels, and what each computes, moves and reads from textures."""

import re
from collections.abc import Iterator
from typing import Any

from tinygrad.helpers import GlobalCounters, ansistrip

from modelkiln_runtime.errors import KilnError
from stages.accelerate import patches
from stages.accelerate.jit_calls import COPIES, calls_of, items_of, linear_of, name_of, submission_of
from stages.protocol.validate import Launch

_KERNELS = ("PROGRAM", "SINK")  # the second is a kernel that is compiled as it first runs
_VIEWS = ("BUFFER_VIEW", "SLICE")
_TEXTURE_READ = re.compile(r"\b(\w+) *= *read_imagef\(")


def look() -> None:
    GlobalCounters.global_ops, GlobalCounters.mem_used, patches.ALLOCATE.current  # noqa: B018


def count_operations() -> int:
    return int(GlobalCounters.global_ops)


def count_held_bytes() -> int:
    return int(GlobalCounters.mem_used)


def count_kernels(jit: Any) -> int:
    return len(launches_of(jit))


def launches_of(jit: Any) -> list[Launch]:
    """Any call that is not understood raises an error, since it could stand for any number of kernels."""
    if hasattr(jit.captured, "jit_cache"):  # until April 2026
        return [_of_runner(item.prg) for item in items_of(jit.captured.jit_cache) if _is_runner(item.prg)]
    calls = list(calls_of(linear_of(jit)))
    submissions = list(filter(None, map(submission_of, calls)))
    if submissions and not any(getattr(each, "kernels", None) for each in submissions):
        raise _not_understood("a host program that does not list its kernels")
    return [launch for call in calls for launch in _of_call(call)]


def buffers_of(jit: Any) -> list[list[Any]]:
    """Call it before the JIT runs, while its scratch memory is still unallocated."""
    if hasattr(jit.captured, "jit_cache"):
        given = [item.bufs for item in items_of(jit.captured.jit_cache) if _is_runner(item.prg)]
    else:
        calls = [call for call in calls_of(linear_of(jit)) if call.src[0].op.name in _KERNELS]
        if any(map(submission_of, calls)):
            raise KilnError("a host program submits the kernels all at once (HCQ2)")
        given = [list(map(_buffer_of, call.src[1:])) for call in calls]
    return [[each.ensure_allocated() for each in buffers if each and each.base.is_allocated()] for buffers in given]


def _buffer_of(argument: Any) -> Any:
    """One of the JIT's own arguments has none."""
    return argument.buffer if any(node.op.name == "BUFFER" for node in argument.toposort()) else None


def _is_runner(program: Any) -> bool:
    if (kind := type(program).__name__) not in ("CompiledRunner", "BufferCopy", "BufferXfer", "ViewOp"):
        raise _not_understood(f"a {kind}")
    return kind == "CompiledRunner"


def _of_runner(runner: Any) -> Launch:
    return _launch(runner.p.name, runner.estimates, _gated_in_source(runner.p.src))


def _of_call(call: Any) -> Iterator[Launch]:
    if submission := submission_of(call):
        # Release 0.14.0 lists a call for each submitted kernel or copy, and later trees only its name.
        names = (entry[1] if isinstance(entry[1], str) else entry[1].arg.name for entry in submission.kernels)
        yield from (_launch(name, None, None) for name in names if not ansistrip(name).startswith("copy "))
        return
    kind = (work := call.src[0]).op.name
    if kind == "PROGRAM" and name_of(work).startswith("hcq"):
        raise _not_understood("a host program that does not list its kernels")
    if kind not in (*_KERNELS, *COPIES, *_VIEWS):
        raise _not_understood(f"a call of {kind}")
    if kind == "PROGRAM":
        yield _launch(name_of(work), getattr(work.src[0].arg, "estimates", None), _gated_in_program(work))
    elif kind == "SINK":
        yield Launch("a kernel that is not compiled yet")


def _launch(name: str, estimates: Any, gated_reads: int | None) -> Launch:
    """A kernel that was written by hand may have no estimates, or only zeros."""
    counts = getattr(estimates, "ops", None), getattr(estimates, "mem", None)
    is_counted = all(isinstance(count, int) for count in counts) and any(counts)
    return Launch(ansistrip(name), *(counts if is_counted else (None, None)), gated_reads)


def _gated_in_program(program: Any) -> int | None:
    """Mesa's compiler takes no text, so there the instructions tell, if the pickle has kept them."""
    parts = {part.op.name: part for part in program.src}
    if "SOURCE" in parts and "(" in parts["SOURCE"].arg:
        return _gated_in_source(parts["SOURCE"].arg)
    loads = [node for node in parts["LINEAR"].src if node.op.name == "LOAD"] if "LINEAR" in parts else []
    # A gated load also has a gate and a value to fall back on, and a texture has two coordinates.
    return sum(len(load.src) == 3 and len(load.src[0].src) == 3 for load in loads) if loads else None


def _gated_in_source(source: str) -> int:
    """The reads that depend on a condition, or whose result does. Each costs an Adreno a branch."""
    chosen = set(re.findall(r"[?:](\w+)\.[xyzw]", source)) if "read_image" in source else set()
    return source.count("?read_image") + len(chosen.intersection(_TEXTURE_READ.findall(source) if chosen else ()))


def _not_understood(what: str) -> KilnError:
    return KilnError(f"the kernels cannot be counted, since the JIT holds {what}")
