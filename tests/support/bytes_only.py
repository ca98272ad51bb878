"""Copied into an imitation of the newest tinygrad, and imported last. See imitations.py.

tinygrad's own code goes on as in 0.14.0. All other code finds that a Buffer is only bytes, and that `Tensor.empty`
has no buffer. So are the Buffers in a pickle.
"""

import inspect
import pickle
import sys

import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.device import Buffer, BufferSpec
from tinygrad.uop.ops import UOp


def _caller_is_tinygrad():
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] == "tinygrad"


def _for_others(inside, outside):
    def either(*arguments, **keywords):
        return (inside if _caller_is_tinygrad() else outside)(*arguments, **keywords)

    either.__signature__ = inspect.signature(outside)
    return either


class _Gone:
    def __set_name__(self, owner, name):
        self._name = name

    def __get__(self, buffer, owner):
        if buffer is None or not _caller_is_tinygrad():
            raise AttributeError(f"'Buffer' object has no attribute {self._name!r}")
        return vars(buffer)[self._name]

    def __set__(self, buffer, value):
        vars(buffer)[self._name] = value


_typed, _typed_view, _typed_node, _empty = Buffer.__init__, Buffer.view, UOp.from_buffer, Tensor.empty


def _of_bytes(
    self, device, nbytes, opaque=None, options=None, initial_value=None, base=None, offset=0, preallocate=False
):
    _typed(
        self, device, nbytes, dtypes.uint8, opaque, options or BufferSpec(), initial_value, 0, base, offset, preallocate
    )


def _reduce(self, protocol):
    if self.base is not self:
        return Buffer, (self.device, self.nbytes, None, None, None, self.base, self.offset, self.has_storage())
    if self.device == "NPY" and self.is_allocated():
        return Buffer, (self.device, self.nbytes, self._buf, self.options, None)
    content = (
        (pickle.PickleBuffer if protocol >= 5 else bytearray)(self.as_memoryview()) if self.is_allocated() else None
    )
    return Buffer, (self.device, self.nbytes, None, self.options, content)


def _node(buffer, dtype, device=None):
    buffer.size, buffer.dtype = buffer.nbytes // dtype.itemsize, dtype
    return _typed_node(buffer, device)


def _unallocated(*shape, dtype=dtypes.float32, device=None):
    return Tensor(np.zeros(shape[0] if shape and isinstance(shape[0], tuple) else shape, dtype.fmt), device=device)


def _numpy(self):
    return np.frombuffer(self._data(), self.dtype.fmt).reshape(self.shape)


for _name in ("size", "dtype"):
    setattr(Buffer, _name, _gone := _Gone())
    _gone.__set_name__(Buffer, _name)
del Buffer.numpy
Buffer.__init__ = _for_others(_typed, _of_bytes)
Buffer.__reduce_ex__ = _reduce
Buffer.view = _for_others(_typed_view, lambda self, nbytes, offset: _typed_view(self, nbytes, dtypes.uint8, offset))
UOp.from_buffer = staticmethod(_for_others(_typed_node, _node))
Tensor.empty = staticmethod(_for_others(_empty, _unallocated))
Tensor.numpy = _numpy
