"""Lists what one call of a JIT does, in the trees that keep that as a graph of call nodes.

Under HCQ2, tinygrad packs a GPU's calls into commands, and the JIT calls only a host program that submits those.
"""

from collections.abc import Iterator
from typing import Any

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


def submission_of(call: Any) -> Any:
    """tinygrad's record of the calls that this host program submits. Any other call has None."""
    return getattr(call.arg, "hcq", None) or getattr(call.arg, "aux", None)


def name_of(program: Any) -> str:
    name: str = program.src[0].arg.name
    return name
