"""Looks up in a log what held at one frame."""

from typing import Any

import numpy as np

from modelkiln_runtime.format.quantities import PLAN_SECONDS
from stages.footage.log import Log, Series, Stamp
from stages.footage.moment import DriverState, Motion, Prediction
from stages.footage.picture import RATE, Note

HORIZON_S = PLAN_SECONDS[-1]  # how far the log is read ahead of a frame

# The series that may give each field of Conditions, the best first.
_SOURCES = {
    "calibration": ("calibration",),
    "speed": ("speed",),
    "lateral_delay": ("lateral_delay", "fixed_lateral_delay"),
    "longitudinal_delay": ("longitudinal_delay",),
    "right_hand_drive": ("firstDriverMonitoringState", "driverMonitoringState"),
}
_YAW_RATES = ("livePose", "liveLocationKalman", "cameraOdometry")  # the first two have the gyroscope in them
# Even a qlog has a value this near to every frame. Where there is none, the log was cut or has a hole.
_NEAR_S = 0.5
_EXPECTED_WITHIN_S = {"calibration": 2, "speed": _NEAR_S}
_SLOWEST = 1.0  # below this speed, a yaw rate says little about curvature
_STEPS = np.arange(round(HORIZON_S * RATE) + 1) / RATE


def conditions(log: Log, stamp: Stamp, note: Note) -> dict[str, Any]:
    """Returns those fields of Conditions that the log has: the last value of each before the frame, as modeld takes."""
    found = {}
    for name, sources in _SOURCES.items():
        if series := _first_of(log, sources):
            found[name] = series.latest(stamp.seconds, series.values[0])
            if name in _EXPECTED_WITHIN_S and not series.has_near(stamp.seconds, _EXPECTED_WITHIN_S[name]):
                which, taken = ("first", "after") if stamp.seconds < series.keys[0] else ("later", "before")
                note(f"the log has no {name} for some {which} frames: assuming the one {taken} them")
    if "speed" in found:
        found["speed"] = max(found["speed"], 0.0)
    if planned := log.by_time["desire"]:
        found["desire"] = planned.latest(stamp.seconds, 0)
    elif decided := log.by_frame["desire"]:  # modeld decides it after one frame, for the next
        found["desire"] = decided.latest(stamp.frame_id - 1, 0)
    return found


def motion(log: Log, stamp: Stamp) -> Motion:
    """The path follows from the speed and the yaw rate, on flat ground."""
    speeds, yaw_rates, times = log.by_time["speed"], _first_of(log, _YAW_RATES), stamp.seconds + _STEPS
    if not speeds.has_near(stamp.seconds, _NEAR_S):
        return Motion()
    speed, accelerations = speeds.between(times), log.by_time["acceleration"]
    acceleration = float(accelerations.between(times[:1])[0]) if accelerations else None
    if not yaw_rates.has_near(stamp.seconds, _NEAR_S):
        return Motion(float(speed[0]), acceleration)
    yaw_rate = yaw_rates.between(times)
    place = _integral(speed * np.exp(1j * _integral(yaw_rate)))
    end = min(each.unbroken_until(times[0], times[-1], 2 * _NEAR_S) for each in (speeds, yaw_rates))
    logged_s = max(end - stamp.seconds, 0)
    points = np.interp([each for each in PLAN_SECONDS if each <= logged_s], _STEPS, place)
    curvature = float(yaw_rate[0] / speed[0]) if speed[0] > _SLOWEST else None
    return Motion(float(speed[0]), acceleration, curvature, np.stack([points.real, points.imag], 1))


def prediction(log: Log, stamp: Stamp) -> Prediction:
    summary, whole = (log.by_frame[event].exactly(stamp.frame_id, {}) for event in ("drivingModelData", "modelV2"))
    found = summary | whole
    # Until 0.9.5 a planner derived the curvature from the model's path, and only the controls logged it.
    if log.by_time["desire"] and (desired := log.by_time["desired_curvature"]).has_near(stamp.seconds, _NEAR_S):
        found.setdefault("curvature", desired.latest(stamp.seconds + 1 / RATE))
    return Prediction(**found)


def driver(log: Log, stamp: Stamp, right_hand_drive: bool) -> DriverState:
    seats: list[DriverState] | None = log.by_frame["driver"].exactly(stamp.frame_id)
    return seats[right_hand_drive] if seats else DriverState()


def _first_of(log: Log, names: tuple[str, ...]) -> Series:
    return next((log.by_time[name] for name in names if log.by_time[name]), Series())


def _integral(rates: Any) -> Any:
    return np.concatenate([[0], np.cumsum(rates[1:] + rates[:-1]) / (2 * RATE)])
