"""Lists what one call of a JIT does. That is a list of items until April 2026, and a graph of call nodes since.

Under HCQ2, tinygrad packs a GPU's calls into commands, and the JIT calls only a host program that submits those.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from modelkiln_runtime.errors import KilnError

COPIES = ("COPY", "STORE")  # the operations that a copy between devices has had


def linear_of(jit: Any) -> Any:
    """The node whose sources are the JIT's calls, before any device has linked them."""
    return jit.captured._linear if hasattr(jit.captured, "_linear") else jit.captured.linear


def calls_of(linear: Any) -> Iterator[Any]:
    """Gives the calls in order, with each batch taken apart."""
    for call in linear.src:
        while call.op.name == "AFTER":  # it waits for what linking writes
            call = call.src[0]
        work = call.src[0]
        yield from calls_of(work.src[0]) if work.op.name == "CUSTOM_FUNCTION" and work.arg == "graph" else [call]


def items_of(items: Sequence[Any]) -> Iterator[Any]:
    """Does the same for a list of items."""
    for item in items:
        yield from getattr(item.prg, "jit_cache", [item])


def unbatched(jit: Any) -> Any:
    """A JIT that launches the same kernels one by one, if it is first called under JIT=2. `jit` stays as it is."""
    twin, captured = object.__new__(type(jit)), jit.captured
    vars(twin).update(vars(jit))
    if hasattr(captured, "jit_cache"):
        twin.captured = dataclasses.replace(captured)
        return twin
    calls = tuple(calls_of(linear := linear_of(jit)))
    if any(map(submission_of, calls)):
        raise KilnError("a host program submits the kernels all at once (HCQ2)")
    if len(calls) != len(linear.src):
        field = "_linear" if hasattr(captured, "_linear") else "linear"
        twin.captured = dataclasses.replace(captured, **{field: linear.replace(src=calls)})
    return twin


def submission_of(call: Any) -> Any:
    """tinygrad's record of the calls that this host program submits. Any other call has None."""
    return getattr(call.arg, "hcq", None) or getattr(call.arg, "aux", None)


def name_of(program: Any) -> str:
    name: str = program.src[0].arg.name
    return name
