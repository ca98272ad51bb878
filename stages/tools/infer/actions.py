"""Derives the curvature and the acceleration that would steer and brake from a model's outputs, as modeld does."""

import math
from collections.abc import Mapping

import numpy as np

from modelkiln_runtime.format.quantities import PLAN_SECONDS
from modelkiln_runtime.run.samples import Array
from stages.footage.moment import SMOOTHING_S
from stages.footage.picture import RATE
from stages.forks.starpilot import behavior

SPEED, _ACCELERATION, _YAW, _YAW_RATE = 3, 6, 11, 14  # columns of a plan
_TIMES = np.array(PLAN_SECONDS)
_LEAST_SPEED, _STANDING = 1.0, 0.3  # in m/s: curvature divides by at least the first, and is held below the second
_STEADY_S = 0.3  # a plan is noisy before this time, so modeld draws a straight line to it
_SMOOTHING = 1 - math.exp(-1 / RATE / SMOOTHING_S)  # how much of a change in acceleration passes in one frame


def means(outputs: Mapping[str, Array], name: str) -> Array | None:
    """Returns a slice without its batch side. One of an unusual width has no deviations, and no known meaning."""
    return outputs[name][0] if f"{name}_stds" in outputs else None


class Actions:
    """Follows one model from frame to frame. A value is NaN if the model has no output that gives it."""

    def __init__(self, behavior_version: str | None) -> None:
        self._version = behavior_version
        self._curvature = self._acceleration = 0.0

    def next(self, outputs: Mapping[str, Array], speed: float, times: tuple[float, float]) -> tuple[float, float]:
        """`times` says how far ahead the plan is read for the curvature, and for the acceleration."""
        curvature, acceleration = self._wanted(outputs, max(speed, _LEAST_SPEED), *times)
        if speed > _STANDING or math.isnan(curvature):
            self._curvature = curvature
        self._acceleration += _SMOOTHING * (acceleration - self._acceleration)
        return self._curvature, self._acceleration

    def _wanted(self, outputs: Mapping[str, Array], speed: float, lateral: float, ahead: float) -> tuple[float, float]:
        ignored = behavior.ignored_slices(self._version)
        action, desired, plan = (
            None if name in ignored else means(outputs, name) for name in ("action", "desired_curvature", "plan")
        )
        if action is not None:
            return float(action[0]) / (behavior.ACTION_DIVISORS.get(self._version) or speed**2), float(action[1])
        curvature = acceleration = math.nan
        if plan is not None:
            # Each is the value that, reached evenly from the present one, brings the car to the plan at that time.
            curvature = float(2 * _mean_rate(plan[:, _YAW], 0, lateral) - plan[0, _YAW_RATE]) / speed
            acceleration = float(2 * _mean_rate(plan[:, SPEED], plan[0, SPEED], ahead) - plan[0, _ACCELERATION])
        return curvature if desired is None else float(desired[0]), acceleration


def _mean_rate(column: Array, start: float, seconds: float) -> float:
    seconds = max(seconds, _STEADY_S)
    return float(np.interp(seconds, _TIMES, column) - start) / seconds
