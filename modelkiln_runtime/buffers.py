"""Moves bytes in and out of tinygrad's buffers. Its public calls schedule work each time, which costs milliseconds."""

import ctypes
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from .interface import TensorSpec
from .samples import Array


def _bytes_of(array: Array) -> memoryview:
    """A writable view even of read-only memory, which is what tinygrad's allocators insist on."""
    return memoryview((ctypes.c_ubyte * array.nbytes).from_address(array.ctypes.data)).cast("B")


def _buffer_of(tensor: Tensor) -> Any:
    buffer: Any = tensor.uop.base.buffer
    return buffer.ensure_allocated()


class Slot:
    """A tensor that stays in place from call to call."""

    def __init__(self, spec: TensorSpec, device: str) -> None:
        self.spec = spec
        self._host = np.zeros(spec.size, spec.dtype) if device == "NPY" else None
        if self._host is None:
            self.tensor = Tensor.empty(*spec.shape, dtype=getattr(dtypes, spec.dtype), device=device)
        else:
            self.tensor = Tensor(self._host, device="NPY").reshape(spec.shape)
        self._buffer = _buffer_of(self.tensor)

    def write(self, value: Array) -> None:
        array = np.ascontiguousarray(value, self.spec.dtype).reshape(self.spec.size)
        if self._host is None:
            self._buffer.allocator._copyin(self._buffer._buf, _bytes_of(array))
        else:
            self._host[:] = array

    def clear(self) -> None:
        self.write(np.zeros(self.spec.size, self.spec.dtype))


def read(tensor: Tensor) -> Array:
    """A copy of a tensor's value, which the next call of its JIT leaves alone."""
    array = np.empty(tensor.shape, tensor.dtype.fmt)
    buffer: Any = tensor.uop.base.realized
    if buffer is None or buffer.nbytes != array.nbytes or buffer._base is not None:  # a view of something larger
        return np.array(tensor.numpy())
    buffer.allocator._copyout(_bytes_of(array), buffer._buf)
    return array


def borrow(array: Array, device: str) -> Tensor:
    """A tensor of a CPU device over a flat uint8 array's own memory, valid while the array lives."""
    return Tensor.from_blob(array.ctypes.data, array.shape, dtype=dtypes.uint8, device=device)
