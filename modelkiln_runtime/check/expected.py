"""The reference outputs that a cross-build carries, so that its device can check parity without onnxruntime."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import ReleaseError
from ..format.interface import Interface
from ..format.quantities import Quantity, quantity
from ..run.samples import Array

_VERSION = 1
_PARTS = ("arguments", "expected", "allowed")


@dataclass(frozen=True)
class Case:
    """One call. What is expected may also name an argument that the call updates in place."""

    arguments: Mapping[str, Array]
    expected: Mapping[str, Array]
    allowed: Mapping[str, Array]  # how far each value may be off

    def problem(self, actual: Mapping[str, Array], sliced: Mapping[str, Interface] = {}) -> str | None:
        for name, expected in self.expected.items():
            ours, theirs, allowed = (array.reshape(-1) for array in (actual[name], expected, self.allowed[name]))
            difference = np.abs(ours.astype(np.float64) - theirs)
            if len(wrong := np.flatnonzero(~(difference <= allowed))):
                at = int(wrong[np.argmax(difference[wrong] / np.maximum(allowed[wrong], np.float64(1e-200)))])
                value = value_named(sliced, name, at)
                return (
                    f"{len(wrong)} of {ours.size} values of {name} are out of tolerance: {value} is off by "
                    f"{value.amount(difference[at])}, and its tolerance is {value.amount(allowed[at])}"
                )
        return None


def value_named(sliced: Mapping[str, Interface], output: str, index: int) -> Quantity:
    """`sliced` has, by output, the component whose slices cut it."""
    interface = sliced.get(output)
    return quantity(interface, interface.main_output, index) if interface else Quantity(f"{output}[{index}]")


def write(path: Path, cases: Sequence[Case], limit_ms: float | None) -> None:
    arrays: dict[str, Any] = {"version": _VERSION, "count": len(cases), "limit_ms": limit_ms or math.inf}
    for number, case in enumerate(cases):
        arrays |= {f"{number} {part} {name}": array for part in _PARTS for name, array in getattr(case, part).items()}
    write_arrays(path, arrays)


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """As `np.savez_compressed` does, but at the quickest level: most of the bytes are pictures."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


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

    cases = [Case(*(under(f"{number} {part} ") for part in _PARTS)) for number in range(arrays["count"])]
    return cases, float(arrays["limit_ms"])
