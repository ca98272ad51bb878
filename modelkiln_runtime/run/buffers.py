"""Moves arrays in and out of tinygrad's tensors.

The calls that forks make always work, but take up to milliseconds each. Two faster ways are used where a probe shows
that they give the same bytes: the CPU device's own memory, and the allocator's private copies.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from ..format import memory
from ..format.interface import TensorSpec
from ..format.memory import PATTERN
from .samples import Array


@memory.probe
def shares_memory(device: str) -> bool:
    if not device.startswith("CPU"):  # a GPU may let the host see memory that it also caches
        return False
    memory.read(buffer := memory.holding(device, PATTERN), allow_zero_copy=True)[:] = PATTERN[::-1]
    return memory.read(buffer) == PATTERN[::-1]


@memory.probe
def copies_directly(device: str) -> bool:
    buffer, found = memory.holding(device, PATTERN), memoryview(bytearray(len(PATTERN)))
    buffer.allocator._copyout(found, buffer._buf)
    buffer.allocator._copyin(buffer._buf, memoryview(bytearray(PATTERN[::-1])))
    return found == PATTERN and memory.read(buffer) == PATTERN[::-1]


def _memory_of(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Array | None:
    """A CPU device's buffer as an array, to be touched only while the device is idle."""
    return np.ndarray(shape, dtype, memory.read(buffer, allow_zero_copy=True)) if shares_memory(buffer.device) else None


def fill(buffer: Any, data: Any) -> None:
    """As `memory.write`, and quicker where it can be."""
    array = np.frombuffer(data, np.uint8)
    if array.nbytes == buffer.nbytes and copies_directly(buffer.device):
        buffer.ensure_allocated().allocator._copyin(buffer._buf, memory.writable(array))
    else:
        memory.write(buffer, array)


def empty(shape: tuple[int, ...], dtype: str, device: str) -> Tensor:
    """With a buffer of its own. After tinygrad 0.14, `Tensor.empty` has none."""
    tensor = Tensor.empty(*shape, dtype=getattr(dtypes, dtype), device=device)
    if tensor.uop.base.op.name == "BUFFER":
        return tensor
    return Tensor(np.zeros(shape, dtype).reshape(-1), device=device).realize().reshape(shape)


class Slot:
    """A tensor that stays in place from call to call."""

    def __init__(self, spec: TensorSpec, device: str) -> None:
        self.spec = spec
        self._memory: Array | None
        if device == "NPY":
            self._memory = np.zeros(spec.size, spec.dtype)
            self.tensor = Tensor(self._memory, device="NPY").reshape(spec.shape)
            self._buffer = memory.buffer_of(self.tensor)
        else:
            self.tensor = empty(spec.shape, spec.dtype, device)
            self._buffer = memory.buffer_of(self.tensor)
            self._memory = _memory_of(self._buffer, spec.dtype, (spec.size,))

    def write(self, value: Array) -> None:
        """`value` has any shape of the right size. No call that takes this tensor may be under way."""
        if self._memory is None:
            fill(self._buffer, np.ascontiguousarray(value, self.spec.dtype).reshape(self.spec.size))
        else:
            self._memory.reshape(np.shape(value))[...] = value

    def takes(self, value: Any) -> bool:
        """Whether `value` is a tensor that can stand in this one's place."""
        traits = ("device", "dtype", "shape")
        return isinstance(value, Tensor) and all(getattr(value, name) == getattr(self.tensor, name) for name in traits)

    def clear(self) -> None:
        self.write(np.zeros(self.spec.size, self.spec.dtype))


def _under_reshapes(tensor: Tensor) -> Any:
    """Until October 2025, a reshape may also be a VIEW."""
    node: Any = tensor.uop
    while node.op.name == "RESHAPE" or (node.op.name == "VIEW" and node.st.contiguous):
        node = node.src[0]
    return node


def _whole_buffer_of(tensor: Tensor) -> Any:
    """None unless the tensor is all of one buffer, in order."""
    node = _under_reshapes(tensor)
    buffer = node.realized if node is node.base else None
    return buffer if buffer is not None and buffer.nbytes == tensor.nbytes() and buffer.base is buffer else None


def read(tensor: Tensor) -> Array:
    """A copy of a tensor's value, which the next call of its JIT leaves alone."""
    if (buffer := _whole_buffer_of(tensor)) is None:
        return np.array(tensor.numpy())
    if not copies_directly(buffer.device):
        return np.ndarray(tensor.shape, tensor.dtype.fmt, memory.read(buffer))
    array = np.empty(tensor.shape, tensor.dtype.fmt)
    buffer.allocator._copyout(memory.writable(array), buffer._buf)
    return array


def window_on(tensor: Tensor) -> Array | None:
    """A tensor's own memory, where the host can see it."""
    buffer = _whole_buffer_of(tensor)
    return None if buffer is None else _memory_of(buffer, tensor.dtype.fmt, tuple(map(int, tensor.shape)))


def whole(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The tensor as a JIT takes it: all of one buffer, in order. Only a tensor that is not that already is copied."""
    node = _under_reshapes(tensor)
    if node is node.base and node.is_realized and node.realized.nbytes == tensor.nbytes():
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
