"""Pickles whose bytes follow from what they hold, and not from the history of the process that wrote them.

An ordinary pickle of a JIT also records which equal strings and tuples happen to be one object, how many buffers the
process made before each, how often each is referred to, and the source lines that built each node.
"""

import copy
import dataclasses
import hashlib
import pickle
import sys
import types
from collections.abc import Iterator
from itertools import count
from typing import Any, BinaryIO, ClassVar, cast

from tinygrad.device import Buffer
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import disable_gc
from tinygrad.uop.ops import Ops, UOp

from modelkiln_runtime.format import containers
from stages.backend.shims import first_buffer_number

_NEVER_SHARED = frozenset({int, bool, float, types.NoneType})  # a pickler writes these out each time


def _unshared(value: Any) -> Any:
    """An equal value in which equal strings are one object, and nothing else that is compared by value is."""
    kind = type(value)
    if kind is UOp or kind in _NEVER_SHARED:
        return value
    if kind is str:
        return sys.intern(value)
    if kind is tuple or kind is list:
        return kind([_unshared(item) for item in value])
    if kind is dict:
        return {_unshared(key): _unshared(item) for key, item in value.items()}
    if kind is bytes:
        return bytes(memoryview(value))
    is_record = (
        hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen and kind.__dataclass_params__.eq
    )
    return copy.copy(value) if is_record or isinstance(value, float) else value


class _Canonical(pickle.Pickler):
    numbers: ClassVar[Iterator[int]]  # for buffers, in the order in which they are met

    def reducer_override(self, item: Any) -> Any:
        if type(item) is UOp:
            if item.op is Ops.BUFFER and item.addrspace is AddrSpace.GLOBAL:
                argument = dataclasses.replace(item.arg, slot=next(self.numbers))
                return UOp, (item.op, item.dtype, _unshared(item.src), argument, item.tag, None, item.realized)
            return UOp, (item.op, item.dtype, _unshared(item.src), _unshared(item.arg), _unshared(item.tag))
        if isinstance(item, Buffer) and item.base is item and item.device != "NPY":
            content = pickle.PickleBuffer(item.as_memoryview(allow_zero_copy=True)) if item.is_allocated() else None
            return Buffer, _unshared((item.device, item.size, item.dtype, None, item.options, content, 1))
        if isinstance(item, type | types.FunctionType | types.BuiltinFunctionType):
            return NotImplemented
        return _unshared(item.__reduce_ex__(containers.PROTOCOL))


class _Outline(_Canonical):
    """Much quicker, and never loaded: a program stands as its machine code, and a buffer as the hash of its content."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is UOp and item.op is Ops.PROGRAM:
            return tuple, (_unshared((item.arg, item.src[-1])),)
        if isinstance(item, Buffer) and item.base is item and item.is_allocated():
            return bytes, (hashlib.sha256(item.as_memoryview(allow_zero_copy=True)).digest(),)
        return _Canonical.reducer_override(self, item)


def _numbering(base: type[_Canonical], first: int) -> type[pickle.Pickler]:
    return type(base.__name__, (base,), {"numbers": count(first)})


@disable_gc()
def dump(value: Any, file: BinaryIO, container: str) -> None:
    """As `containers.dump`. Buffers are numbered from the hash of the content, so that no other file has their numbers.

    Whatever is allocated is written, so dump a JIT before it has run: its scratch memory is then not.
    """
    value, digest = _unshared(value), hashlib.sha256(container.encode())
    _numbering(_Outline, 0)(cast(BinaryIO, types.SimpleNamespace(write=digest.update)), containers.PROTOCOL).dump(value)
    containers.dump(value, file, container, _numbering(_Canonical, first_buffer_number(digest.hexdigest())))
