"""Hands camera frames to a warp unit, with as little copying as the device allows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np
from tinygrad import Tensor, dtypes

from ..errors import InputError
from ..format.interface import TensorSpec
from . import buffers
from .arguments import array_of
from .samples import Array
from .unit import Unit

_BORROWED_FRAMES = 128  # a camera server cycles through fewer buffers than this
_MATRIX = TensorSpec((3, 3), "float32")


class FrameWarper:
    """A warp unit that takes frames as arrays, buffers or tensors."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._device = str(unit.slots["frame"].tensor.device)
        self._size = unit.signature.arguments["frame"].size
        self._borrowed: dict[tuple[str, int], Tensor] = {}
        self._accepted: WeakSet[object] = WeakSet()  # asking a tensor about itself is slow, so each is asked once

    @contextmanager
    def __call__(self, frames: Mapping[str, Any], matrices: Mapping[str, Any]) -> Iterator[Tensor]:
        """The device may be reading the caller's own memory until the block ends, and no longer."""
        self._unit.write({name: _matrix(name, value) for name, value in matrices.items()})
        held = {name: self._checked(name, frame) for name, frame in frames.items()}
        tensors: dict[str, Tensor] = {}
        for name, frame in held.items():
            if isinstance(frame, Tensor):
                tensors[name] = frame
            elif buffers.shares_memory(self._device):
                tensors[name] = self._borrow(name, frame)
            else:
                self._unit.write({name: frame})
        try:
            yield self._unit.call(buffers.distinct(tensors))["warped"]
        finally:
            self._unit.wait()

    def peek(self, warped: Tensor) -> Array:
        return self._unit.peek("warped", warped)

    def _borrow(self, name: str, frame: Array) -> Tensor:
        key = (name, frame.ctypes.data)
        if key not in self._borrowed:
            if len(self._borrowed) >= _BORROWED_FRAMES:
                self._borrowed.clear()
            self._borrowed[key] = buffers.borrow(frame, self._device)
        return self._borrowed[key]

    def _checked(self, name: str, frame: Any) -> Array | Tensor:
        if isinstance(frame, Tensor):
            if frame.uop in self._accepted:
                return frame
            if frame.device != self._device:
                raise InputError(f"{name} is on {frame.device}, but the warp runs on {self._device}")
            self._check_bytes(name, frame.dtype == dtypes.uint8, frame.dtype, int(frame.numel()))
            flat = buffers.whole(frame, (self._size,))
            self._accepted.add(flat.uop)
            return flat
        try:
            array = frame if isinstance(frame, np.ndarray) else np.asarray(memoryview(frame))
        except TypeError:
            raise InputError(f"{name} must be an array, a buffer or a tensor, not {type(frame).__name__}") from None
        self._check_bytes(name, array.dtype.char in "BcS" and array.itemsize == 1, array.dtype, array.size)
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def _check_bytes(self, name: str, is_bytes: bool, dtype: object, size: int) -> None:
        if not is_bytes:
            raise InputError(f"{name} must be uint8, not {dtype}")
        if size != self._size:
            raise InputError(f"{name} has {size} bytes, but this camera's frames have {self._size}: see nv12_layout()")


def _matrix(name: str, value: Any) -> Array:
    matrix = array_of(name, value, _MATRIX)
    (a, b, c), (d, e, f), (g, h, i) = matrix.tolist()
    terms = (a * e * i, b * f * g, c * d * h, -c * e * g, -b * d * i, -a * f * h)
    if abs(sum(terms)) <= 1e-7 * sum(map(abs, terms)):
        raise InputError(f"{name} is singular, so the whole picture would come from one line of the frame")
    return matrix
