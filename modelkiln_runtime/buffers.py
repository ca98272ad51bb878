"""Moves bytes in and out of tinygrad's buffers. Its public calls schedule work each time, which costs milliseconds."""

import ctypes
from collections.abc import Mapping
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

    def takes(self, value: Any) -> bool:
        """Whether `value` is a tensor that can stand in this one's place."""
        own = self.tensor
        return isinstance(value, Tensor) and (value.device, value.dtype, value.shape) == (
            own.device,
            own.dtype,
            own.shape,
        )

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


def whole(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The tensor as a JIT takes it: all of one buffer, in order. Only a tensor that is not that already is copied."""
    node = tensor.uop
    while node.op.name == "RESHAPE":
        node = node.src[0]
    if node is node.base and node.is_realized:
        return tensor if tensor.shape == shape and tensor.uop is node else Tensor(node, tensor.device).reshape(shape)
    return tensor.reshape(shape).clone().realize()


def distinct(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A JIT refuses one buffer as two inputs."""
    kept: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        kept[name] = tensor.clone() if any(tensor.uop.base is other.uop.base for other in kept.values()) else tensor
    return kept


def borrow(array: Array, device: str) -> Tensor:
    """A tensor of a CPU device over a flat uint8 array's own memory, valid while the array lives."""
    return Tensor.from_blob(array.ctypes.data, array.shape, dtype=dtypes.uint8, device=device)
