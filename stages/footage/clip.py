"""Decoded footage, as it travels to the device, and the log of a drive through it, as it comes back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from modelkiln_runtime.format.camera import Nv12Layout, nv12_layout
from modelkiln_runtime.run.samples import Array

CALIBRATION = (0.0, 0.02, -0.01)  # footage has none; it is not zero, so that the warp's division is tested

_NEAR_A_TIE = 0.02  # pixels: far more than float32's error in a coordinate


@dataclass(frozen=True)
class Clip:
    """Frames for one camera. It keeps only the bytes that the warp reads: one in twenty, for a driving model."""

    camera: tuple[int, int]
    matrices: dict[str, Array]  # this and the later fields are keyed by view
    places: dict[str, Array]  # the offsets in a frame of the bytes that are kept
    pixels: dict[str, Array]  # a row for each frame

    def __len__(self) -> int:
        return len(next(iter(self.pixels.values())))

    def frame(self, view: str, index: int) -> Array:
        frame = np.zeros(nv12_layout(*self.camera).size, np.uint8)
        frame[self.places[view]] = self.pixels[view][index]
        return frame

    def write(self, path: Path) -> None:
        _write(path, {**vars(self), "camera": {"size": np.array(self.camera)}})

    @classmethod
    def read(cls, path: Path) -> Self:
        tables = _read(path)
        width, height = tables.pop("camera")["size"].tolist()
        return cls((width, height), **tables)


def places_read(matrix: Array, model_size: tuple[int, int], layout: Nv12Layout, colour: bool) -> Array:
    """Returns each offset in a frame that a correct warp may read."""
    read = np.zeros(layout.size, bool)
    for columns, rows in _nearest(matrix, model_size, (layout.width, layout.height)):
        read[rows * layout.stride + columns] = True
    halved = matrix * np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]])
    sizes = (model_size[0] // 2, model_size[1] // 2), (layout.width // 2, layout.height // 2)
    for columns, rows in _nearest(halved, *sizes) if colour else ():
        read[layout.uv_offset + rows * layout.stride + 2 * columns + [[0], [1]]] = True
    return np.flatnonzero(read).astype(np.uint32)


def _nearest(matrix: Array, size: tuple[int, int], source: tuple[int, int]) -> list[tuple[Array, Array]]:
    projected = matrix.astype(np.float64) @ np.vstack([np.indices(size).reshape(2, -1), np.ones(size[0] * size[1])])
    columns, rows = (
        [np.rint(exact + nudge).clip(0, length - 1).astype(int) for nudge in (-_NEAR_A_TIE, _NEAR_A_TIE)]
        for exact, length in zip(projected[:2] / projected[2], source, strict=True)
    )
    return [(column, row) for column in columns for row in rows]


@dataclass(frozen=True)
class DriveLog:
    """What happened in a drive.

    Each array has a row for each frame, but the states have rows only for `judged_frames`.
    """

    units: dict[str, Array] = field(default_factory=dict)  # the sha256 of each unit that ran
    inputs: dict[str, Array] = field(default_factory=dict)  # the inputs that the caller supplied
    seen: dict[str, Array] = field(default_factory=dict)  # by view: what the warp gave
    outputs: dict[str, Array] = field(default_factory=dict)  # each component's main output
    states_before: dict[str, Array] = field(default_factory=dict)
    states_after: dict[str, Array] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        _write(path, vars(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**_read(path))


def judged_frames(length: int) -> list[int]:
    """Picks up to eight frames for onnxruntime to run too, from the first, with no history, to the last, with all of
    it.
    """
    return sorted({round(share * (length - 1) / 7) for share in range(8)})


def _write(path: Path, tables: dict[str, dict[str, Array]]) -> None:
    arrays: dict[str, Any] = {f"{name} {key}": each for name, table in tables.items() for key, each in table.items()}
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _read(path: Path) -> dict[str, dict[str, Array]]:
    tables: dict[str, dict[str, Array]] = {}
    with np.load(path) as arrays:
        for entry, array in arrays.items():
            name, _, key = entry.partition(" ")
            tables.setdefault(name, {})[key] = array
    return tables
