"""Moves arrays in and out of tinygrad's tensors.

The calls that forks make always work, but take up to milliseconds each. Two faster ways are used where a probe shows
that they give the same bytes: the CPU device's own memory, and the allocator's private copies.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.uop.ops import UOp

from ..errors import KilnError
from ..format import memory
from ..format.interface import TensorSpec
from ..format.memory import PATTERN
from .samples import Array

_VIEW_ALIGNMENT = 128  # as openpilot has it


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

    def __init__(self, spec: TensorSpec, device: str, tensor: Tensor | None = None) -> None:
        self.spec = spec
        self._memory: Array | None
        if device == "NPY":
            self._memory = np.zeros(spec.size, spec.dtype)
            self.tensor = Tensor(self._memory, device="NPY").reshape(spec.shape)
            self._buffer = memory.buffer_of(self.tensor)
        else:
            self.tensor = empty(spec.shape, spec.dtype, device) if tensor is None else tensor
            self._buffer = memory.buffer_of(self.tensor)
            self._memory = _memory_of(self._buffer, spec.dtype, (spec.size,))

    def write(self, value: Array) -> None:
        """`value` has any shape of the right size. No call that takes this tensor may be under way."""
        if self._memory is None:
            fill(self._buffer, np.ascontiguousarray(value, self.spec.dtype).reshape(self.spec.size))
        else:
            self._memory.reshape(np.shape(value))[...] = value

    def read(self) -> Array:
        """Valid until the next write or call. No call that takes this tensor may be under way."""
        return read(self.tensor) if self._memory is None else self._memory

    def alias(self) -> "Slot":
        """The same memory, which tinygrad takes for another tensor's."""
        return _slot_over(self._buffer, self.spec, 0 if memory.has_views(self._buffer.device) else None)

    def takes(self, value: Any) -> bool:
        """Whether `value` is a tensor that can stand in this one's place."""
        traits = ("device", "dtype", "shape")
        return isinstance(value, Tensor) and all(getattr(value, name) == getattr(self.tensor, name) for name in traits)

    def clear(self) -> None:
        self.write(np.zeros(self.spec.size, self.spec.dtype))


def _slot_over(buffer: Any, spec: TensorSpec, offset: int | None) -> Slot:
    """Over a view of the buffer, or with no offset over the buffer itself."""
    if not hasattr(UOp, "from_buffer"):
        raise KilnError(
            "this layout passes views of buffers, which tinygrad can since May 2026: choose an older layout"
        )
    dtype, from_buffer = getattr(dtypes, spec.dtype), vars(UOp)["from_buffer"]
    is_typed = hasattr(buffer, "dtype")
    if offset is not None:
        extent = (spec.size, dtype) if is_typed else (spec.nbytes,)
        buffer = buffer.view(*extent, offset).ensure_allocated()
    node = from_buffer(buffer) if is_typed else from_buffer(buffer, dtype)
    return Slot(spec, buffer.device, Tensor(node).reshape(spec.shape))


def slots_in_one_buffer(specs: Mapping[str, TensorSpec], device: str) -> dict[str, Slot]:
    """Views, none of which is at the buffer's start. A device that has no views gets separate buffers."""
    if not memory.has_views(device):
        return {name: Slot(spec, device) for name, spec in specs.items()}
    offsets, end = {}, _VIEW_ALIGNMENT
    for name, spec in specs.items():
        offsets[name] = end
        end += -(-spec.nbytes // _VIEW_ALIGNMENT) * _VIEW_ALIGNMENT
    buffer = memory.allocate(device, end)
    return {name: _slot_over(buffer, spec, offsets[name]) for name, spec in specs.items()}


def _under_reshapes(tensor: Tensor) -> Any:
    """Until October 2025, a reshape may also be a VIEW."""
    node: Any = tensor.uop
    while node.op.name == "RESHAPE" or (node.op.name == "VIEW" and node.st.contiguous):
        node = node.src[0]
    return node


def whole_buffer_of(tensor: Tensor) -> Any:
    """None unless the tensor is all of one buffer, in order."""
    node = _under_reshapes(tensor)
    buffer = node.realized if node is node.base else None
    return buffer if buffer is not None and buffer.nbytes == tensor.nbytes() and buffer.base is buffer else None


def read(tensor: Tensor) -> Array:
    """A copy of a tensor's value, which the next call of its JIT leaves alone."""
    if (buffer := whole_buffer_of(tensor)) is None:
        return np.array(tensor.numpy())
    if not copies_directly(buffer.device):
        return np.ndarray(tensor.shape, tensor.dtype.fmt, memory.read(buffer))
    array = np.empty(tensor.shape, tensor.dtype.fmt)
    buffer.allocator._copyout(memory.writable(array), buffer._buf)
    return array


def window_on(tensor: Tensor) -> Array | None:
    """A tensor's own memory, where the host can see it."""
    buffer = whole_buffer_of(tensor)
    return None if buffer is None else _memory_of(buffer, tensor.dtype.fmt, tuple(map(int, tensor.shape)))


def whole(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The tensor as a JIT takes it: all of one buffer, in order. Only a tensor that is not that already is copied."""
    node = _under_reshapes(tensor)
    if node is node.base and node.is_realized and node.realized.nbytes == tensor.nbytes():
        return tensor if tensor.shape == shape and tensor.uop is node else Tensor(node, tensor.device).reshape(shape)
    return copy(tensor.reshape(shape))


def copy(tensor: Tensor) -> Tensor:
    """tinygrad 0.12 leaves a view on a clone, which its JIT then refuses."""
    return Tensor(tensor.clone().realize().uop.base, tensor.device).reshape(tensor.shape)


def distinct(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A JIT refuses one buffer as two inputs."""
    kept: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        kept[name] = copy(tensor) if any(tensor.uop.base is other.uop.base for other in kept.values()) else tensor
    return kept


def borrow(array: Array, device: str) -> Tensor:
    """A tensor of a CPU device over a flat uint8 array's own memory, valid while the array lives."""
    return Tensor.from_blob(array.ctypes.data, array.shape, dtype=dtypes.uint8, device=device)
