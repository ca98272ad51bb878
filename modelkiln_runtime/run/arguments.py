"""Checks the inputs that a caller passes."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from tinygrad import Tensor

from ..errors import InputError
from ..format.interface import TensorSpec
from ..lock import LOCK
from .samples import Array

_LARGEST = {dtype: np.float32(np.finfo(dtype).max) for dtype in ("float16", "float32")}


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
        name: array_of(name, values[name], spec) if name in values else np.zeros(spec.shape, spec.dtype)
        for name, spec in specs.items()
    }


def array_of(name: str, value: Any, spec: TensorSpec) -> Array:
    if isinstance(value, Tensor):
        with LOCK:
            value = value.numpy()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not an array: {error}") from None
    kinds = "biuf" if "float" in spec.dtype else "biu"
    if array.dtype.kind not in kinds or (spec.dtype == "uint8" and array.dtype != np.uint8):
        raise InputError(f"{name} must be {spec.dtype}, not {array.dtype}")
    if array.shape != spec.shape and array.squeeze().shape != tuple(side for side in spec.shape if side != 1):
        raise InputError(f"{name} must have the shape {spec.shape}, not {array.shape}")
    held_in = "float16" if spec.dtype == "float16" else "float32"
    if "float" in spec.dtype and not np.maximum.reduce(np.abs(array), None) <= _LARGEST[held_in]:
        raise InputError(f"{name} holds NaN, infinity or a number too large for {held_in}")
    if (bound := getattr(spec, "bound", None)) and array.dtype.kind != "f" and not _indexes(array, bound):
        raise InputError(f"{name} indexes a table of {bound} rows, but runs from {array.min()} to {array.max()}")
    return array.reshape(spec.shape)


def _indexes(array: Array, rows: int) -> bool:
    """tinygrad reads zeros past the end of a table, where ONNX demands an error."""
    return -rows <= int(array.min()) and int(array.max()) < rows
