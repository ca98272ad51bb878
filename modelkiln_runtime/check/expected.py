"""The reference outputs that a cross-build carries, so that its device can check parity without onnxruntime."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import ReleaseError
from ..run.samples import Array
from .parity import Case

_VERSION = 1
_PARTS = ("arguments", "expected", "allowed")


def write(path: Path, cases: Sequence[Case], limit_ms: float | None, frame_ms: float | None = None) -> None:
    arrays: dict[str, Any] = {"version": _VERSION, "count": len(cases), "limit_ms": limit_ms or math.inf}
    arrays |= {"frame_ms": frame_ms} if frame_ms else {}
    for number, case in enumerate(cases):
        arrays |= {f"{number} {part} {name}": array for part in _PARTS for name, array in getattr(case, part).items()}
    write_arrays(path, arrays)


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes what `np.savez_compressed` does, but at the quickest level, since most of the bytes are pictures."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def frame_limit(file: BinaryIO) -> float | None:
    """The time that a frame may take, in a file that `read` has accepted."""
    with np.load(file, allow_pickle=False) as arrays:
        return float(arrays["frame_ms"]) if "frame_ms" in arrays else None


def read(file: BinaryIO) -> tuple[list[Case], float]:
    """The cases, and the time that a call may take."""
    try:
        arrays = dict(np.load(file, allow_pickle=False))
        if arrays["version"] != _VERSION:
            raise ValueError(f"they have format {arrays['version']}, and this runtime reads {_VERSION}")
    except (ValueError, KeyError, zipfile.BadZipFile) as error:
        raise ReleaseError(f"cannot read its reference outputs ({error}): update the runtime") from None

    def under(prefix: str) -> dict[str, Array]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    cases = [
        Case(under(f"{n} arguments "), under(f"{n} expected "), under(f"{n} allowed ")) for n in range(arrays["count"])
    ]
    return cases, float(arrays["limit_ms"])
