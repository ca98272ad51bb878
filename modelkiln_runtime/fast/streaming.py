"""Looks into tinygrad's Buffers, so that a container can be written without holding all weights on the host."""

import inspect
import pickle
from typing import Any

from tinygrad.device import Buffer, BufferSpec

from ..format import memory

_PARAMETERS = list(inspect.signature(Buffer).parameters)
_CONTENT = _PARAMETERS.index("initial_value")  # its place among a pickled Buffer's arguments
UNPOOLED = BufferSpec(nolru=True)  # memory that goes back to the system as soon as it is freed


def empty_like(buffer: Buffer) -> Buffer:
    """The new buffer has no memory yet."""
    traits = ("device", "size", "nbytes", "dtype", "options", "uop_refcount")
    return Buffer(**{name: getattr(buffer, name) for name in traits if name in _PARAMETERS})


def has_content(buffer: Buffer) -> bool:
    return buffer.base is buffer and buffer.is_allocated()


def with_content(reduction: Any, content: pickle.PickleBuffer) -> tuple[Any, ...]:
    """Puts `content` into what an empty Buffer is pickled as."""
    constructor, arguments, *rest = reduction
    return constructor, (*arguments[:_CONTENT], content, *arguments[_CONTENT + 1 :]), *rest


def is_ordinary(buffer: Buffer) -> bool:
    """A view cannot stand for a texture, nor for memory with a special mapping."""
    return buffer.options in (None, BufferSpec(), UNPOOLED)


def extent_of(buffer: Buffer) -> tuple[Buffer, int] | None:
    """The whole buffer in which this one lies, and its offset there. None if an arena cannot hold it."""
    return (buffer.base, buffer.offset) if buffer.base.is_allocated() and is_ordinary(buffer.base) else None


def check(device: str) -> None:
    buffer = memory.allocate(device, len(memory.PATTERN))
    content = pickle.PickleBuffer(bytearray(memory.PATTERN))
    constructor, arguments = with_content(empty_like(buffer).__reduce_ex__(5), content)
    if memory.read(constructor(*arguments)) != memory.PATTERN or not has_content(buffer) or not extent_of(buffer):
        raise ValueError("a Buffer is not pickled as expected")
