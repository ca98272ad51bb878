"""Moves arrays in and out of tinygrad's tensors.

The calls that forks make always work, but take up to milliseconds each. Faster ways are used where a probe shows that
they give the same bytes: the CPU device's own memory, and those of fast/copies.py and fast/tensors.py.
"""

import contextlib
import mmap
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.dtype import _to_np_dtype
from tinygrad.uop.ops import UOp

from .. import optional
from ..errors import KilnError
from ..format import memory
from ..format.interface import TensorSpec
from ..format.memory import PATTERN
from .samples import Array

_VIEW_ALIGNMENT = 128  # openpilot aligns its views so
_WRAPS_BUFFERS = hasattr(UOp, "from_buffer")


@optional.way("shared memory")
def shares_memory(device: str) -> bool:
    if not device.startswith("CPU"):  # a GPU may let the host see memory that it also caches
        return False
    memory.read(buffer := memory.holding(device, PATTERN), allow_zero_copy=True)[:] = PATTERN[::-1]
    return memory.read(buffer) == PATTERN[::-1]


@optional.way("direct copies")
def direct_copies(device: str) -> ModuleType:
    from ..fast import copies

    copies.check(device)
    return copies


@optional.way("reading tensors in place")
def _tensors() -> ModuleType:
    from ..fast import tensors

    tensors.check()
    return tensors


def _memory_of(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Array | None:
    """A CPU device's buffer as an array, to be touched only while the device is idle."""
    return np.ndarray(shape, dtype, memory.read(buffer, allow_zero_copy=True)) if shares_memory(buffer.device) else None


def fill(buffer: Any, data: Any) -> None:
    """Does what `memory.write` does, and more quickly where it can."""
    array = np.frombuffer(data, np.uint8)
    if array.nbytes == buffer.nbytes and (copies := direct_copies(buffer.device)):
        copies.upload(buffer, memory.writable(array))
    else:
        memory.write(buffer, array)


def empty(shape: tuple[int, ...], dtype: str, device: str) -> Tensor:
    """A tensor with a buffer of its own, which may hold anything."""
    if (fast := _tensors()) and isinstance(tensor := fast.uninitialized(shape, dtype, device), Tensor):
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
        """The array is valid until the next write or call. No call that takes this tensor may be under way."""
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


class _CameraSlot(Slot):
    """Memory that tinygrad did not allocate, which a fork wraps with `from_blob`."""

    def __init__(self, spec: TensorSpec, device: str, pages: Array) -> None:
        super().__init__(spec, device, borrow(pages.reshape(spec.shape), device).realize())
        self._memory = self._pages = pages  # tinygrad 0.13 would show only a copy of these

    def alias(self) -> Slot:
        return _CameraSlot(self.spec, self._buffer.device, self._pages)


def camera_slot(spec: TensorSpec, device: str) -> Slot:
    """A slot for a frame, which is as like a camera's buffer as this device allows."""
    if not shares_memory(device):
        return Slot(spec, device)
    return _CameraSlot(spec, device, np.frombuffer(mmap.mmap(-1, spec.nbytes), np.uint8))


def can_alias_a_camera(device: str) -> bool:
    return bool(shares_memory(device)) or (_WRAPS_BUFFERS and device != "NPY")


def _slot_over(buffer: Any, spec: TensorSpec, offset: int | None) -> Slot:
    """A slot over a view of the buffer, or over the buffer itself if there is no offset."""
    if not _WRAPS_BUFFERS:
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


def _whole_buffer_of(tensor: Tensor) -> Any:
    """Gives None unless the tensor is known to be all of one buffer, in order."""
    return fast.whole_buffer_of(tensor) if (fast := _tensors()) else None


def is_whole(tensor: Tensor) -> bool:
    return _whole_buffer_of(tensor) is not None


def read(tensor: Tensor) -> Array:
    """A copy of a tensor's value, which the next call of its JIT leaves alone."""
    if (buffer := _whole_buffer_of(tensor)) is None:
        return np.array(tensor.numpy())
    return read_buffer(buffer, tensor.shape, _to_np_dtype(tensor.dtype))


def read_unscheduled(tensor: Tensor) -> Array:
    """As openpilot 0.10 reads an output, where its way applies."""
    if (buffer := _whole_buffer_of(tensor)) is None or not hasattr(buffer, "dtype"):
        return read(tensor)
    values: Array = buffer.numpy().view(_to_np_dtype(tensor.dtype)).reshape(tensor.shape)
    return values


def read_buffer(buffer: Any, shape: Any, dtype: Any) -> Array:
    if not (copies := direct_copies(buffer.device)):
        return np.ndarray(shape, dtype, memory.read(buffer))
    array: Array = np.empty(shape, dtype)
    copies.download(buffer, memory.writable(array))
    return array


def window_on(tensor: Tensor) -> Array | None:
    """A tensor's own memory, where the host can see it."""
    buffer = _whole_buffer_of(tensor)
    return None if buffer is None else _memory_of(buffer, _to_np_dtype(tensor.dtype), tuple(map(int, tensor.shape)))


def whole(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The tensor as a JIT takes it: all of one buffer, in order. It is copied unless it is known to be that."""
    if (fast := _tensors()) and isinstance(same := fast.reshaped_in_place(tensor, shape), Tensor):
        return same
    return copy(tensor.reshape(shape))


def copy(tensor: Tensor) -> Tensor:
    """tinygrad 0.12 leaves a view on a clone, which its JIT then refuses. So this starts from the buffer again."""
    return Tensor(_buffer_node(tensor.clone().realize()), tensor.device).reshape(tensor.shape)


def _buffer_node(tensor: Tensor) -> Any:
    """The node of the buffer that a tensor is a view of: the deepest one that has a buffer."""
    nodes = [tensor.uop]
    while nodes[-1].src:
        nodes.append(nodes[-1].src[0])
    for node in reversed(nodes):
        with contextlib.suppress(Exception):  # trees differ in how a node says that it has none
            if node.buffer is not None:
                return node
    return tensor.uop


def shares_buffer(one: Tensor, other: Tensor) -> bool:
    """Whether both are views of one buffer. A tensor that is not yet computed counts as its first operand."""
    return _buffer_node(one) is _buffer_node(other)


def distinct(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies what it must, since a JIT refuses one buffer as two inputs."""
    kept: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        kept[name] = copy(tensor) if any(shares_buffer(tensor, other) for other in kept.values()) else tensor
    return kept


def borrow(array: Array, device: str) -> Tensor:
    """A tensor of a CPU device over a contiguous uint8 array's own memory, valid while the array lives."""
    return Tensor.from_blob(array.ctypes.data, array.shape, dtype=dtypes.uint8, device=device)
