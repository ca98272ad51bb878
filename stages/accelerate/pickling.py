"""Pickles whose bytes follow from what they hold, and not from the history of the process that wrote them.

An ordinary pickle of a JIT also records which equal strings and tuples happen to be one object, how many buffers the
process made before each, and how often each is referred to.

Such a pickle holds no buffer's number at all. It draws new ones each time that it is loaded, so that even two copies
of one file share nothing. stages/compile/numbering.py says what equal numbers would do.
"""

import copy
import enum
import functools
import inspect
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, cast

import numpy as np
from tinygrad.device import Buffer
from tinygrad.uop.ops import Ops, UOp

from modelkiln_runtime.collector import no_collections
from modelkiln_runtime.fast import streaming
from modelkiln_runtime.format import containers, memory
from stages.accelerate import generations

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


class _OnLoad:
    """Is pickled as a call, so whoever loads the pickle gets that call's result in its place."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.reduction = function, arguments

    def __call__(self) -> None:
        """A pickler takes only a callable for the function of another such call."""


# A fork has only NumPy and Python's built-ins to load these with. A new generator heeds no seed that the fork has set.
_FIRST_NUMBER = _OnLoad(_OnLoad(getattr, _OnLoad(np.random.default_rng), "integers"), 1 << 40, 1 << 60)
_NUMBERS = _OnLoad(iter, _OnLoad(range, _FIRST_NUMBER, 1 << 61))


class _CanonicalPickler(pickle.Pickler):
    """This pickler edits each object's own reduction, since the constructors differ from one tinygrad to the next."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is _OnLoad:
            return item.reduction
        if type(item) is UOp:
            constructor, fields = cast(_Reduction, item.__reduce__())
            if (argument := generations.renumbered(item, _OnLoad(next, _NUMBERS))) is not item.arg:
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


def look() -> None:
    """Its imports are all that can be missing."""


@no_collections()
def dump(value: Any, file: BinaryIO, container: str) -> None:
    """Writes what `containers.dump` writes, but in the canonical form.

    Every allocated buffer is written, so dump a JIT before its first run allocates its scratch memory.
    """
    containers.dump(_unshared(value), file, container, _CanonicalPickler)


@no_collections()
def dump_with_ids(value: Any, file: BinaryIO, ids: Mapping[Buffer, int]) -> None:
    """Writes only the id of each buffer in `ids`, so that `load_with_ids` can put another in its place."""

    class WritingIds(_CanonicalPickler):
        def persistent_id(self, item: Any) -> int | None:
            return ids.get(item) if isinstance(item, Buffer) else None

    WritingIds(file, containers.PROTOCOL).dump(value)


@no_collections()
def load_with_ids(file: BinaryIO, by_id: Sequence[Buffer]) -> Any:
    class ResolvingIds(pickle.Unpickler):
        def persistent_load(self, index: int) -> Buffer:
            return by_id[index]

    return ResolvingIds(file).load()
