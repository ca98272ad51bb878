"""The values that are followed over time, in a driver's units: a model's, the car's, and those of the car's own model.

A value that is not known on a frame is NaN.
"""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from modelkiln_runtime.format.quantities import PLAN_SECONDS
from modelkiln_runtime.run.samples import Array
from stages.footage.moment import Moment
from stages.tools.infer.actions import SPEED, Actions, means

Values = dict[str, float | None]  # by measure, in metres, seconds and radians, and odds from 0 to 1

LIKELY = 0.5  # the odds above which a model counts as seeing something
_AHEAD_S = 2.0
_LANE_CHANGE_LEFT, _LANE_CHANGE_RIGHT = 3, 4  # among the desires


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    factor: float  # from the unit of Values to this one
    noticeable: float | None  # a difference between models that a driver would notice, if this measure is searched
    span: tuple[float, float] | None = None  # what its plot shows at the least, if it has one
    digits: int = 0
    hint: str = ""


def _odds(title: str, is_plotted: bool = True) -> Measure:
    return Measure(title, "%", 100, 30, (0, 100) if is_plotted else None)


def _angle(title: str) -> Measure:
    return Measure(title, "\u00b0", math.degrees(1), 10, (-10, 10), 1)


DRIVING = {
    "curvature": Measure("Curvature", "1/km", 1000, None, (-1, 1), 2, "right is up"),
    "acceleration": Measure("Acceleration", "m/s\u00b2", 1, 0.4, (-0.5, 0.5), 2),
    "speed": Measure("Speed", "km/h", 3.6, 8, (math.inf, -math.inf), 1),
    "lead": Measure("Distance to the lead", "m", 1, 10, (0, 20), 1),
    "lane_change_left": _odds("Lane change to the left"),
    "lane_change_right": _odds("Lane change to the right"),
    # The same curvature is felt far more at speed, so steering is compared as the acceleration that it gives.
    "steering": Measure("Steering to the right", "m/s\u00b2", 1, 0.4),
    "sideways": Measure("Path to the right, 2 s ahead", "m", 1, 0.6),
    "forward": Measure("Path forward, 2 s ahead", "m", 1, None),
    "lead_odds": _odds("Odds of a lead", is_plotted=False),
}
MONITORING = {
    "face": _odds("Face"),
    "yaw": _angle("Yaw of the face"),
    "pitch": _angle("Pitch of the face"),
    "eyes_closed": _odds("Eyes closed"),
    "phone": _odds("Phone in use"),
    "wheel_on_right": _odds("Wheel on the right"),
}


class Track:
    """One model's values, or the car's, on every frame so far."""

    def __init__(self, measures: Mapping[str, Measure]) -> None:
        self._measures, self._columns = measures, {name: array("f") for name in measures}

    def append(self, values: Values) -> None:
        for name, column in self._columns.items():
            value = values.get(name)
            column.append(math.nan if value is None else value * self._measures[name].factor)

    def __getitem__(self, name: str) -> Array:
        values = np.array(self._columns[name], float)
        return np.where(np.isfinite(values), values, np.nan)

    @property
    def known(self) -> Array:
        """Whether each frame has any value."""
        return np.asarray(np.isfinite([self[name] for name in self._columns]).any(axis=0))


def of_driving_model(outputs: Mapping[str, Array], moment: Moment, actions: Actions) -> Values:
    plan, lead, pose = (means(outputs, name) for name in ("plan", "lead", "pose"))
    planned_speed = None if plan is None else float(plan[0, SPEED])
    speed = moment.conditions.speed
    if "speed" in moment.assumed:  # without a log, the model's own estimate is the best that there is
        speed = (planned_speed or 0.0) if pose is None else float(pose[0])
    curvature, acceleration = actions.next(outputs, speed, moment.conditions.action_times)
    values = _driving(planned_speed, curvature, acceleration, plan, speed)
    values |= _lead(None if lead is None else float(lead[0, 0, 0]), _value(outputs, "lead_prob"))
    if np.shape(desires := outputs.get("desire_state", ())) == (1, 8):
        left, right = np.take(desires, (_LANE_CHANGE_LEFT, _LANE_CHANGE_RIGHT)).tolist()
        values |= {"lane_change_left": left, "lane_change_right": right}
    return values


def of_car(moment: Moment) -> Values:
    motion = moment.motion
    return _driving(motion.speed, motion.curvature, motion.acceleration, motion.path, motion.speed)


def of_cars_driving_model(moment: Moment) -> Values:
    said = moment.prediction
    values = _driving(said.speed, said.curvature, said.acceleration, said.path, moment.motion.speed)
    values |= {"lane_change_left": said.lane_change_left, "lane_change_right": said.lane_change_right}
    return values | _lead(said.lead_distance, said.lead_probability)


def _driving(
    speed: float | None, curvature: float | None, acceleration: float | None, path: Array | None, real: float | None
) -> Values:
    """`real` is the speed at which the curvature would be driven."""
    values = {"speed": speed, "curvature": curvature, "acceleration": acceleration}
    if curvature is not None and real is not None:
        values["steering"] = curvature * real**2
    if path is not None and len(path) and (times := PLAN_SECONDS[: len(path)])[-1] >= _AHEAD_S:
        values["forward"], values["sideways"] = (float(np.interp(_AHEAD_S, times, path[:, axis])) for axis in (0, 1))
    return values


def _lead(distance: float | None, odds: float | None) -> Values:
    return {"lead": distance if odds is None or odds > LIKELY else None, "lead_odds": odds}


def of_monitoring_model(outputs: Mapping[str, Array], moment: Moment) -> Values:
    wheel_on_right, is_right = _value(outputs, "wheel_on_right"), moment.conditions.right_hand_drive
    if "right_hand_drive" in moment.assumed and wheel_on_right is not None:
        is_right = wheel_on_right > LIKELY
    seat = "rhd" if is_right else "lhd"
    face, phone, *blinks = (
        _value(outputs, f"{name}_prob_{seat}") for name in ("face", "using_phone", "left_blink", "right_blink")
    )
    described = means(outputs, f"face_descs_{seat}")
    values = _face(face, None if described is None else tuple(described.tolist()), *blinks)
    return values | {"phone": phone, "wheel_on_right": wheel_on_right}


def of_cars_monitoring_model(moment: Moment) -> Values:
    said = moment.driver
    values = _face(said.face, said.face_orientation, said.left_blink, said.right_blink)
    return values | {"wheel_on_right": said.wheel_on_right}


def _face(odds: float | None, orientation: tuple[float, ...] | None, *blinks: float | None) -> Values:
    known = [each for each in blinks if each is not None]
    values = {"face": odds, "eyes_closed": sum(known) / len(known) if known else None}
    return values | dict(zip(("pitch", "yaw"), orientation or (), strict=False))


def _value(outputs: Mapping[str, Array], name: str) -> float | None:
    return float(outputs[name].flat[0]) if name in outputs else None
