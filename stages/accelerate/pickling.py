"""Pickles whose bytes follow from what they hold, and not from the history of the process that wrote them.

An ordinary pickle of a JIT also records which equal strings and tuples happen to be one object, how many buffers the
process made before each, and how often each is referred to.

Buffers are numbered from a hash of the content, for the reason that stages/compile/numbering.py gives.
"""

import copy
import enum
import functools
import hashlib
import inspect
import pickle
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, BinaryIO, ClassVar, cast

from tinygrad.device import Buffer
from tinygrad.uop.ops import Ops, UOp

from modelkiln_runtime.fast import streaming
from modelkiln_runtime.format import containers, memory
from stages.accelerate import generations
from stages.collector import no_collections
from stages.compile.numbering import first_number

# A pickler writes the first four out each time, and equal nodes are always one object.
_LEFT_ALONE = frozenset({int, bool, float, types.NoneType, UOp, Ops})
_Reduction = tuple[Any, tuple[Any, ...]]
_BUFFER_FIELDS = list(inspect.signature(Buffer).parameters)


def _unshared(value: Any) -> Any:
    """Gives an equal value, in which equal strings are one object and all other equal values are separate objects."""
    kind: Any = type(value)
    if kind in _LEFT_ALONE:
        return value
    if kind is str:
        return sys.intern(value)
    if kind is tuple or kind is list:
        return kind([item if type(item) in _LEFT_ALONE else _unshared(item) for item in value])
    if kind is dict:
        return {_unshared(key): _unshared(item) for key, item in value.items()}
    if kind is bytes:
        return bytes(memoryview(value))
    return copy.copy(value) if _is_compared_by_value(kind) else value


@functools.cache
def _is_compared_by_value(kind: type) -> bool:
    traits = getattr(kind, "__dataclass_params__", None)
    return issubclass(kind, float) or bool(traits and traits.frozen and traits.eq)


class _CanonicalPickler(pickle.Pickler):
    """This pickler edits each object's own reduction, since the constructors differ from one tinygrad to the next."""

    numbers: ClassVar[Iterator[int]]  # buffers get these in the order in which they are pickled

    def reducer_override(self, item: Any) -> Any:
        if type(item) is UOp:
            constructor, fields = cast(_Reduction, item.__reduce__())
            if (argument := generations.renumbered(item, self.numbers)) is not item.arg:
                fields = tuple(argument if field is item.arg else field for field in fields)
            return constructor, _unshared(fields)
        if isinstance(item, Buffer) and item.base is item and item.device != "NPY":
            constructor, fields = cast(_Reduction, streaming.empty_like(item).__reduce_ex__(containers.PROTOCOL))
            content = pickle.PickleBuffer(memory.read(item, allow_zero_copy=True)) if item.is_allocated() else None
            ours = {"initial_value": content, "uop_refcount": 1}
            return constructor, _unshared(tuple(map(ours.get, _BUFFER_FIELDS, fields)))
        if isinstance(item, type | types.FunctionType | types.BuiltinFunctionType):
            return NotImplemented
        if isinstance(item, enum.Enum):  # Python 3.11.2, which Debian 12 has, would write its name in place of this
            return _unshared((type(item), (item.value,)))
        return _unshared(item.__reduce_ex__(containers.PROTOCOL))


class _SummaryPickler(_CanonicalPickler):
    """Writes a short form that is only hashed: the machine code for a program, and the content's hash for a buffer."""

    def reducer_override(self, item: Any) -> Any:
        if (summary := generations.summary_of_program(item)) is not None:
            return tuple, (_unshared(summary),)
        if isinstance(item, Buffer) and item.base is item and item.is_allocated():
            return bytes, (hashlib.sha256(memory.read(item, allow_zero_copy=True)).digest(),)
        return _CanonicalPickler.reducer_override(self, item)


def _numbering(base: type[_CanonicalPickler], first: int) -> type[pickle.Pickler]:
    return type(base.__name__, (base,), {"numbers": count(first)})


def look() -> None:
    """Its imports are all that can be missing."""


@no_collections()
def dump(value: Any, file: BinaryIO, container: str) -> None:
    """Writes what `containers.dump` writes, but with buffers numbered from the hash of the content.

    Every allocated buffer is written, so dump a JIT before its first run allocates its scratch memory.
    """
    value, digest = _unshared(value), hashlib.sha256(container.encode())
    _numbering(_SummaryPickler, 0)(
        cast(BinaryIO, types.SimpleNamespace(write=digest.update)), containers.PROTOCOL
    ).dump(value)
    containers.dump(value, file, container, _numbering(_CanonicalPickler, first_number(digest.hexdigest())))


@no_collections()
def dump_with_ids(value: Any, file: BinaryIO, ids: Mapping[Buffer, int], digest: str) -> None:
    """Writes only the id of each buffer in `ids`, so that `load_with_ids` can put another in its place."""

    class WritingIds(_CanonicalPickler):
        numbers = count(first_number(digest))

        def persistent_id(self, item: Any) -> int | None:
            return ids.get(item) if isinstance(item, Buffer) else None

    WritingIds(file, containers.PROTOCOL).dump(value)


@no_collections()
def load_with_ids(file: BinaryIO, by_id: Sequence[Buffer]) -> Any:
    class ResolvingIds(pickle.Unpickler):
        def persistent_load(self, index: int) -> Buffer:
            return by_id[index]

    return ResolvingIds(file).load()
