"""What a drive shows a model: a leg for each camera. Its file also holds what onnxruntime gave on the judged frames."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import ReleaseError
from ..format.camera import nv12_layout
from ..run.samples import Array
from .expected import write_arrays
from .parity import Case
from .warp_reference import Painter

_VERSION = 1  # releases hold such files, so what a Leg makes of its arrays may change only with this
_FIRST_MILESTONES, _SPACED_MILESTONES = 6, 8


@dataclass(frozen=True)
class Leg:
    """Consecutive frames from one camera, which begin with no history.

    Each array has a row for each frame, and begins again when it runs out. Scenes then move sideways by a pixel.
    """

    name: str  # such as "the footage"
    camera: tuple[int, int]
    length: int
    matrices: Array  # (rows, views, 3, 3)
    scenes: Array  # (rows, views, *the picture's shape)
    desires: Array | None = None  # one-hot, and held for as long as the driver wants it
    given: Mapping[str, Array] = field(default_factory=dict)  # the inputs that only the caller can know
    shifts: Mapping[str, int] = field(default_factory=dict)  # each state that is a queue, and the axis of its rows
    shown: str | None = None  # the one of those whose newest row is the pictures themselves
    begins: Mapping[str, Array] = field(default_factory=dict)  # the states that do not begin as zeros

    @cached_property
    def milestones(self) -> list[int]:
        """The frames that stand for the leg, where all of them would cost too much time or space."""
        spaced = np.linspace(0, self.length - 1, _SPACED_MILESTONES).round().astype(int).tolist()
        return sorted({*range(min(self.length, _FIRST_MILESTONES)), *spaced})

    def steady_between(self, start: int, stop: int) -> "Leg":
        """The same leg, in which those frames all have the calibration, desire and given inputs of the first."""

        def held(rows: Array) -> Array:
            return np.asarray(rows[np.minimum(np.arange(stop), start) % len(rows)])

        desires = None if self.desires is None else held(self.desires)
        given = {name: held(rows) for name, rows in self.given.items()}
        return replace(self, matrices=held(self.matrices), desires=desires, given=given)

    def label(self, frame: int) -> str:
        return f"frame {frame} of {self.name}"

    def same_history_label(self, frame: int) -> str:
        """A case with this label has the reference's own features and states as its arguments."""
        return f"onnxruntime's history before {self.label(frame)}"

    def pictures(self, frame: int) -> Array:
        """What a correct warp gives."""
        return np.stack([painter.picture(scene) for painter, scene in self._views(frame)])

    def frames(self, frame: int) -> list[Array]:
        return [painter.frame(scene) for painter, scene in self._views(frame)]

    def _views(self, frame: int) -> list[tuple[Painter, Array]]:
        scenes = np.roll(row_of(self.scenes, frame), frame // len(self.scenes), -1)
        views = row_of(self.matrices, frame)
        if (key := views.tobytes()) not in self._painters:
            self._painters[key] = [Painter(matrix, scenes.shape[1:], nv12_layout(*self.camera)) for matrix in views]
        return list(zip(self._painters[key], scenes, strict=True))

    @cached_property
    def _painters(self) -> dict[bytes, list[Painter]]:
        """Those of each calibration that has come so far. They are slow to make."""
        return {}


def row_of(rows: Array, frame: int) -> Array:
    return np.asarray(rows[frame % len(rows)])


@dataclass(frozen=True)
class Route:
    legs: Sequence[Leg]
    cases: Sequence[Case] = ()  # a frame is judged if one of these has its label

    def write(self, path: Path) -> None:
        """Writes an npz file of numbered arrays, with a JSON index that refers to them."""
        arrays: dict[int, Array] = {}  # by id, since legs share their scenes

        def encode(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return {name: getattr(value, name) for name in value.__dataclass_fields__}
            arrays[id(value)] = value
            return {"": list(arrays).index(id(value))}

        index = json.dumps({"version": _VERSION, **encode(self)}, default=encode).encode()
        write_arrays(
            path, {"index": np.frombuffer(index, np.uint8)} | {str(n): each for n, each in enumerate(arrays.values())}
        )

    @classmethod
    def read(cls, file: Path | BinaryIO) -> "Route":
        try:
            with np.load(file, allow_pickle=False) as opened:
                arrays = dict(opened)
            index = json.loads(
                arrays["index"].tobytes(), object_hook=lambda pairs: arrays[str(pairs[""])] if "" in pairs else pairs
            )
            if index["version"] != _VERSION:
                raise ValueError(f"it has format {index['version']}, and this runtime reads {_VERSION}")
            legs = [Leg(**each | {"camera": tuple(each["camera"])}) for each in index["legs"]]
            return cls(legs, [Case(**each) for each in index["cases"]])
        except (ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
            raise ReleaseError(f"cannot read its drive ({error}): update the runtime") from None
