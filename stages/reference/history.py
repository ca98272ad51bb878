"""A driving model's history with no queues: every past value is kept, and the model's inputs are picked by age."""

import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.run.samples import Array

_IMAGES = {"img": "road", "input_imgs": "road", "big_img": "wide", "big_input_imgs": "wide"}
_DESIRES = ("desire_pulse", "desire")


class History:
    """Every past frame's values, by series. Age 0 is the current frame, and all before the first frame is zero."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], frame_skip: int, split: bool) -> None:
        self._shapes, self._skip, self._split = shapes, frame_skip, split
        self.past: dict[str, list[Array]] = {"road": [], "wide": [], "pulse": [], "features": []}

    @classmethod
    def of(cls, wiring: Wiring) -> Self:
        """Makes an empty history. It does not use the wiring's queues, because its job is to check them."""
        shapes = {name: spec.shape for name, spec in wiring.inputs.items()}
        return cls(shapes, wiring.frame_skip, split="vision" in wiring.interfaces)

    def copy(self) -> Self:
        other = type(self)(self._shapes, self._skip, self._split)
        other.past = {series: [*values] for series, values in self.past.items()}
        return other

    def _at(self, series: str, age: int, size: int) -> Array:
        past = self.past[series]
        return past[-1 - age].reshape(size) if 0 <= age < len(past) else np.zeros(size, np.uint8)

    def series_of(self, name: str) -> str | None:
        """The series from which an input is made, if from any."""
        if name in _DESIRES and len(self._shapes[name]) == 3:
            return "pulse"
        return "features" if name in ("features_buffer", "initial_state") else _IMAGES.get(name)

    def inputs(self, slip: Mapping[str, int] | None = None) -> dict[str, Array]:
        """What the model gets now, once this frame has been added to every series.

        `slip` makes a series that many frames too old, as a faulty queue would.
        """
        inputs = {}
        for name, shape in self._shapes.items():
            if series := self.series_of(name):
                late = (slip or {}).get(series, 0)
                size = math.prod(self._row_shape(name))
                groups = [[self._at(series, age + late, size) for age in ages] for ages in self._ages(name, series)]
                inputs[name] = np.stack([np.max(group, axis=0) for group in groups]).reshape(shape)
        return inputs

    def _row_shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of one row of an input. Features are kept flat, however many axes the model gives them."""
        shape = self._shapes[name]
        return (6, *shape[2:]) if name in _IMAGES else (1, math.prod(shape[2:] or shape))

    def _ages(self, name: str, series: str) -> list[list[int]]:
        """Returns the ages behind each row of an input, oldest row first. The row is the maximum over those ages."""
        if name == "initial_state":
            return [[1]]
        count = self._shapes[name][1] // 6 if name in _IMAGES else self._shapes[name][1]
        newest = self._skip if series == "features" and not self._split else 0
        span = self._skip if series == "pulse" else 1
        return [[newest + row * self._skip + i for i in range(span)] for row in reversed(range(count))]

    def queue(self, name: str) -> Array:
        """The rows that a consumer's queue for this input holds between two frames."""
        if (series := self.series_of(name)) is None:
            raise ValueError(f"{name} has no history")
        oldest = max(self._ages(name, series)[0])
        # A model that feeds itself has yet to see the newest row, so that row is one frame older when it does.
        rows = oldest if series == "features" and not self._split else oldest + 1
        size = math.prod(row_shape := self._row_shape(name))
        return np.stack([self._at(series, age, size) for age in reversed(range(rows))]).reshape(rows, *row_shape)
