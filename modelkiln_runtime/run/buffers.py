"""Moves bytes in and out of tinygrad's buffers. Its public calls schedule work each time, which costs milliseconds."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from ..format.interface import TensorSpec
from .samples import Array


def _bytes_of(array: Array) -> memoryview:
    """A writable view even of read-only memory, which is what tinygrad's allocators insist on."""
    window = (ctypes.c_ubyte * array.nbytes).from_address(array.ctypes.data)
    vars(window)["owner"] = array  # OpenCL copies later, and holds only the view until then
    return memoryview(window).cast("B")


def _buffer_of(tensor: Tensor) -> Any:
    buffer: Any = tensor.uop.base.buffer
    return buffer.ensure_allocated()


def _memory_of(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Array | None:
    """A CPU device's buffer as an array, to be touched only while the device is idle."""
    if not buffer.device.startswith("CPU") or not hasattr(buffer.allocator, "_as_buffer"):
        return None
    return np.ndarray(shape, dtype, buffer.allocator._as_buffer(buffer._buf))


class Slot:
    """A tensor that stays in place from call to call."""

    def __init__(self, spec: TensorSpec, device: str) -> None:
        self.spec = spec
        self._memory: Array | None
        if device == "NPY":
            self._memory = np.zeros(spec.size, spec.dtype)
            self.tensor = Tensor(self._memory, device="NPY").reshape(spec.shape)
            self._buffer = _buffer_of(self.tensor)
        else:
            self.tensor = Tensor.empty(*spec.shape, dtype=getattr(dtypes, spec.dtype), device=device)
            self._buffer = _buffer_of(self.tensor)
            self._memory = _memory_of(self._buffer, spec.dtype, (spec.size,))

    def write(self, value: Array) -> None:
        """`value` has any shape of the right size. No call that takes this tensor may be under way."""
        if self._memory is None:
            array = np.ascontiguousarray(value, self.spec.dtype).reshape(self.spec.size)
            self._buffer.allocator._copyin(self._buffer._buf, _bytes_of(array))
        else:
            self._memory.reshape(np.shape(value))[...] = value

    def takes(self, value: Any) -> bool:
        """Whether `value` is a tensor that can stand in this one's place."""
        traits = ("device", "dtype", "shape")
        return isinstance(value, Tensor) and all(getattr(value, name) == getattr(self.tensor, name) for name in traits)

    def clear(self) -> None:
        self.write(np.zeros(self.spec.size, self.spec.dtype))


def _whole_buffer_of(tensor: Tensor) -> Any:
    """None for a view of something larger."""
    buffer: Any = tensor.uop.base.realized
    return buffer if buffer is not None and buffer.nbytes == tensor.nbytes() and buffer._base is None else None


def read(tensor: Tensor) -> Array:
    """A copy of a tensor's value, which the next call of its JIT leaves alone."""
    if (buffer := _whole_buffer_of(tensor)) is None:
        return np.array(tensor.numpy())
    array = np.empty(tensor.shape, tensor.dtype.fmt)
    buffer.allocator._copyout(_bytes_of(array), buffer._buf)
    return array


def window_on(tensor: Tensor) -> Array | None:
    """A tensor's own memory, where the host can see it."""
    buffer = _whole_buffer_of(tensor)
    return None if buffer is None else _memory_of(buffer, tensor.dtype.fmt, tuple(map(int, tensor.shape)))


def whole(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The tensor as a JIT takes it: all of one buffer, in order. Only a tensor that is not that already is copied."""
    node = tensor.uop
    while node.op.name == "RESHAPE":
        node = node.src[0]
    if node is node.base and node.is_realized:
        return tensor if tensor.shape == shape and tensor.uop is node else Tensor(node, tensor.device).reshape(shape)
    return _copy(tensor.reshape(shape))


def _copy(tensor: Tensor) -> Tensor:
    """tinygrad 0.12 leaves a view on a clone, which its JIT then refuses."""
    return Tensor(tensor.clone().realize().uop.base, tensor.device).reshape(tensor.shape)


def distinct(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A JIT refuses one buffer as two inputs."""
    kept: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        kept[name] = _copy(tensor) if any(tensor.uop.base is other.uop.base for other in kept.values()) else tensor
    return kept


def borrow(array: Array, device: str) -> Tensor:
    """A tensor of a CPU device over a flat uint8 array's own memory, valid while the array lives."""
    return Tensor.from_blob(array.ctypes.data, array.shape, dtype=dtypes.uint8, device=device)
