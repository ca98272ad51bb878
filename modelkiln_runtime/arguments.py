"""Checks what a caller passes, and hands it to a unit with as little copying as the device allows."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from tinygrad import Tensor

from . import buffers
from .errors import InputError
from .interface import TensorSpec
from .samples import Array
from .signature import WARP
from .unit import Unit

_BORROWED_FRAMES = 64  # a camera server cycles through fewer buffers than this


def check_names(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, list(known), 1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"it takes {', '.join(known) or 'none'}"
            raise InputError(f"the model takes no input named {name}: {hint}")


def checked(values: Mapping[str, Any], specs: Mapping[str, TensorSpec], zeros: Collection[str]) -> dict[str, Array]:
    check_names(values, specs)
    if missing := [name for name in specs if name not in values and name not in zeros]:
        raise InputError(
            f"the model needs {', '.join(missing)}. Zeros are no safe guess: "
            f"pass a value, or load with zeros={tuple(missing)}"
        )
    return {
        name: _array(name, values[name], spec) if name in values else np.zeros(spec.shape, spec.dtype)
        for name, spec in specs.items()
    }


def _array(name: str, value: Any, spec: TensorSpec) -> Array:
    try:
        array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not an array: {error}") from None
    kinds = "biuf" if "float" in spec.dtype else "biu"
    if array.dtype.kind not in kinds or (spec.dtype == "uint8" and array.dtype != np.uint8):
        raise InputError(f"{name} must be {spec.dtype}, not {array.dtype}")
    if [side for side in array.shape if side != 1] != [side for side in spec.shape if side != 1]:
        raise InputError(f"{name} must have the shape {spec.shape}, not {array.shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity")
    return array.reshape(spec.shape)


def _matrix(name: str, value: Any) -> Array:
    matrix = _array(name, value, TensorSpec((3, 3), "float32"))
    (a, b, c), (d, e, f), (g, h, i) = matrix.tolist()
    terms = (a * e * i, b * f * g, c * d * h, -c * e * g, -b * d * i, -a * f * h)
    if abs(sum(terms)) <= 1e-7 * sum(map(abs, terms)):
        raise InputError(f"{name} is singular, so the whole picture would come from one line of the frame")
    return matrix


class Warp:
    """A warp unit that takes frames as arrays, buffers or tensors."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._device = unit.devices[WARP]
        self._size = unit.signature.arguments["frame"].size
        self._borrowed: dict[tuple[str, int], Tensor] = {}

    def __call__(self, frames: Mapping[str, Any], matrices: Mapping[str, Any]) -> Tensor:
        self._unit.write({name: _matrix(name, value) for name, value in matrices.items()})
        held = {name: self._checked(name, frame) for name, frame in frames.items()}
        tensors: dict[str, Tensor] = {}
        for name, frame in held.items():
            if isinstance(frame, Tensor):
                if any(frame.uop.base is other.uop.base for other in tensors.values()):
                    frame = frame.clone()  # a JIT refuses one buffer as two inputs
                tensors[name] = frame
            elif self._device.startswith("CPU"):
                tensors[name] = self._borrow(name, frame)
            else:
                self._unit.write({name: frame})
        self._held = held  # some devices read borrowed memory after the call has returned
        return self._unit.call(tensors)["warped"]

    def _borrow(self, name: str, frame: Array) -> Tensor:
        key = (name, frame.ctypes.data)
        if key not in self._borrowed:
            if len(self._borrowed) >= 2 * _BORROWED_FRAMES:
                self._borrowed.clear()
            self._borrowed[key] = buffers.borrow(frame, self._device)
        return self._borrowed[key]

    def _checked(self, name: str, frame: Any) -> Array | Tensor:
        if isinstance(frame, Tensor):
            if frame.device != self._device:
                raise InputError(f"{name} is on {frame.device}, but the warp runs on {self._device}")
            self._check_bytes(name, frame.dtype.fmt == "B", frame.dtype, int(frame.numel()))
            flat = frame if frame.ndim == 1 else frame.flatten()
            return flat if flat.uop is flat.uop.base and flat.uop.is_realized else flat.clone().realize()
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
