"""Where a model puts the path, the lines and the lead: points in metres forward, right and down from the camera."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from modelkiln_runtime.format.quantities import LINE_METRES
from modelkiln_runtime.run.samples import Array
from stages.tools.infer.actions import means
from stages.tools.infer.measures import LIKELY

_CAMERA_HEIGHT, _HALF_CAR, _NEAREST = 1.22, 0.9, 1.0  # metres
_SIDES = np.array([(0, -_HALF_CAR, _CAMERA_HEIGHT), (0, _HALF_CAR, _CAMERA_HEIGHT)])  # from a camera to its wheels
_LINE_DISTANCES = np.array(LINE_METRES)


@dataclass(frozen=True)
class Scene:
    """A part that is not known is empty."""

    path: Array = field(default_factory=lambda: np.empty((0, 3)))  # that of the camera
    lanes: Sequence[Array] = ()
    lane_odds: Array = field(default_factory=lambda: np.ones(4))
    edges: Sequence[Array] = ()
    lead: Array = field(default_factory=lambda: np.empty((0, 3)))  # its two rear corners, on the road

    @classmethod
    def of_outputs(cls, outputs: Mapping[str, Array]) -> Self:
        plan, lead = means(outputs, "plan"), means(outputs, "lead")
        path, corners = np.empty((0, 3)) if plan is None else plan[:, :3], np.empty((0, 3))
        if lead is not None and outputs.get("lead_prob", np.ones(1)).flat[0] > LIKELY:
            ahead, right = lead[0, 0, :2]
            corners = _SIDES + np.array([ahead, right, np.interp(ahead, path[:, 0], path[:, 2]) if len(path) else 0])
        odds = outputs.get("lane_lines_prob", np.ones(0)).ravel()[1::2]  # each line has two: absent, then present
        odds = np.nan_to_num(odds) if len(odds) == 4 else np.ones(4)
        return cls(path, _lines(outputs, "lane_lines"), odds, _lines(outputs, "road_edges"), corners)

    @classmethod
    def of_path(cls, path: Array | None) -> Self:
        """A path that has no heights is taken to be flat."""
        if path is None or path.shape[1] == 3:
            return cls() if path is None else cls(path)
        return cls(np.column_stack([path, np.zeros(len(path))]))

    @property
    def band(self) -> list[Array]:
        """The path's left and right edges on the road, a car's width apart."""
        return [self.path + side for side in _SIDES]


def _lines(outputs: Mapping[str, Array], name: str) -> list[Array]:
    lines = means(outputs, name)
    return [] if lines is None else [np.column_stack([_LINE_DISTANCES, line]) for line in lines]


def projected(points: Array, projection: Array) -> Array:
    """Gives each point's pixel, or NaN for one that is not in front of the camera."""
    seen = np.where(np.isfinite(points), points, np.nan) @ projection.T
    return np.asarray(seen[:, :2] / np.where(seen[:, 2:] > _NEAREST, seen[:, 2:], np.nan))
