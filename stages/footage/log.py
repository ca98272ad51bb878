"""Collects the values that a drive's logs hold, each as a series over time or over frames."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval

from modelkiln_runtime.format.quantities import PLAN_SECONDS
from modelkiln_runtime.run.samples import Array
from stages.footage import events
from stages.footage.cameras import COMMA_FOUR, COMMA_THREE, COMMA_TWO
from stages.footage.moment import DriverState
from stages.footage.picture import RATE, Note, Size
from stages.protocol.segments import LOGS, Segment

_SENSORS = {1: COMMA_THREE, 2: COMMA_THREE, 3: COMMA_FOUR}  # ar0231, ox03c10 and os04c10
_DEVICES = {1: COMMA_TWO, 4: COMMA_THREE, 6: COMMA_THREE, 7: COMMA_FOUR}  # neo, tici, tizi and mici
_RHD_BITS = {"firstDriverMonitoringState": 2, "driverMonitoringState": 3}
_INDEXES = {  # the events that list each video's frames. Old logs have none for the small copy.
    "fcamera.hevc": ("roadEncodeIdx",),
    "qcamera.ts": ("qRoadEncodeIdx", "roadEncodeIdx"),
    "ecamera.hevc": ("wideRoadEncodeIdx",),
    "dcamera.hevc": ("driverEncodeIdx",),
}
_LONGEST_DELAY_S = 2  # anything else is a fork's own event under the same number
_OTHER_DELAYS_S = 0.2  # modeld added this to the steering actuator's delay, before it learnt the whole


@dataclass
class Series:
    """Values in the order of their keys, which are seconds since the device started, or else frames' ids."""

    keys: list[float] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.keys)

    def add(self, key: float, value: Any) -> None:
        place = bisect.bisect(self.keys, key)  # a log is only roughly in order
        self.keys.insert(place, key)
        self.values.insert(place, value)

    def latest(self, key: float, default: Any = None) -> Any:
        return self.values[place - 1] if (place := bisect.bisect(self.keys, key)) else default

    def exactly(self, key: float, default: Any = None) -> Any:
        place = bisect.bisect(self.keys, key)
        return self.values[place - 1] if place and self.keys[place - 1] == key else default

    def has_near(self, key: float, margin: float) -> bool:
        return any(abs(each - key) <= margin for each in self.keys[self._around(key, key)])

    def between(self, keys: Array) -> Array:
        """Interpolates at keys that are in order."""
        near = self._around(keys[0], keys[-1])
        return np.asarray(np.interp(keys, self.keys[near], self.values[near]))

    def unbroken_until(self, first: float, last: float, longest_gap: float) -> float:
        """Follows the keys from `first` to `last`, and returns the one before the first longer gap, or their end."""
        keys = self.keys[self._around(first, last)]
        return keys[(np.diff(keys, append=math.inf) > longest_gap).argmax()]

    def _around(self, first: float, last: float) -> slice:
        """Returns the places of the keys from `first` to `last`, with one more on each side."""
        return slice(max(bisect.bisect(self.keys, first) - 1, 0), bisect.bisect(self.keys, last) + 1)

    def forget_before(self, key: float) -> None:
        """Keeps the last value before the key, which still holds."""
        count = max(bisect.bisect(self.keys, key) - 1, 0)
        del self.keys[:count], self.values[:count]


@dataclass(frozen=True)
class Stamp:
    """When a frame was taken."""

    frame_id: int
    seconds: float  # when the sensor had given all of it


@dataclass(frozen=True)
class FrameIndex:
    """The stamps of a video's frames, by their places in it."""

    stamps: Series

    def __getitem__(self, place: int) -> Stamp:
        """A frame that the log does not list is counted from the nearest one before it, or else from the first."""
        at = max(bisect.bisect(self.stamps.keys, place) - 1, 0)
        stamp, later = self.stamps.values[at], place - int(self.stamps.keys[at])
        return Stamp(stamp.frame_id + later, stamp.seconds + later / RATE)

    def ends_within(self, place: int, seconds: float) -> bool:
        return place + seconds * RATE >= self.stamps.keys[-1]


class Log:
    """The logs of consecutive segments, as one."""

    def __init__(self, note: Note, camera: Size | None = None) -> None:
        self._note = note
        self.by_time, self.by_frame = defaultdict[str, Series](Series), defaultdict[str, Series](Series)
        self._sensor: Size | None = None
        self._device = camera
        self._indexes: dict[str, dict[int, Series]] = {}  # of the file that is being read: by event, then by segment

    @property
    def camera(self) -> Size | None:
        """The size of the device's cameras, which tells their lenses."""
        return self._sensor or self._device

    def read(self, segment: Segment) -> dict[str, FrameIndex]:
        """Adds a segment's log, and returns its index of each video. A qlog fills in for an rlog that is cut."""
        self._indexes = defaultdict(lambda: defaultdict(Series))
        for name in LOGS:
            if path := segment.files.get(name):
                if name.startswith("qlog"):
                    self._note("a qlog has only some messages: holding each value until the next. An rlog has them all")
                if events.read(path, self._take, self._note):
                    break
        # A log may also list a few frames of the segments beside it.
        own = {event: max(by_segment.values(), key=len) for event, by_segment in self._indexes.items()}
        listed = {video: [own[event] for event in names if event in own] for video, names in _INDEXES.items()}
        return {video: FrameIndex(found[0]) for video, found in listed.items() if found}

    def forget_before(self, stamp: Stamp) -> None:
        for all_series, key in ((self.by_time, stamp.seconds), (self.by_frame, stamp.frame_id - 1)):
            for series in all_series.values():
                series.forget_before(key)

    def _take(self, event: str, seconds: float, body: Any) -> None:
        def add(name: str, value: Any, is_there: bool = True) -> None:
            if is_there and all(map(math.isfinite, value if isinstance(value, tuple) else (value,))):
                self.by_time[name].add(seconds, value)

        match event:
            case "carState":
                add("speed", body.vEgo)
                add("acceleration", body.aEgo)
            case "controlsState":
                add("desired_curvature", body.desiredCurvature, bool(body.desiredCurvature))
            case "initData":
                self._device = _DEVICES.get(body.deviceType)
            case "roadCameraState":
                self._sensor = _SENSORS.get(body.sensor)
            case "liveCalibration":
                add("calibration", tuple(body.rpyCalib), len(body.rpyCalib) == 3)
            case "liveDelay":
                add("lateral_delay", body.lateralDelay, 0.001 < body.lateralDelay < _LONGEST_DELAY_S)
            case "carParams":
                add("fixed_lateral_delay", body.steerActuatorDelay + _OTHER_DELAYS_S)
                add("longitudinal_delay", body.longitudinalActuatorDelay, body.longitudinalActuatorDelay > 0)
            case "firstDriverMonitoringState" | "driverMonitoringState":
                add(event, bool(body.flags >> _RHD_BITS[event] & 1))
            case "lateralPlan":
                add("desire", body.desire)
            case "livePose":
                add(event, body.angularVelocityDevice.z, body.angularVelocityDevice.flags & 1)
            case "liveLocationKalman" if len((rates := body.angularVelocityCalibrated).value) == 3:
                add(event, rates.value[2], rates.flags & 1)
            case "cameraOdometry" if len(body.rot) == 3:
                add(event, body.rot[2])
            case "modelV2" | "drivingModelData":
                self.by_frame["desire"].add(body.frameId, _desire(body.meta))
                self.by_frame[event].add(body.frameId, _said(body) if event == "modelV2" else _summary(body))
            case "driverStateV2":
                seats = [_seat(body.wheelOnRightProb, each) for each in (body.leftDriverData, body.rightDriverData)]
                self.by_frame["driver"].add(body.frameId, seats)
            case _ if event.endswith("EncodeIdx"):
                stamp = Stamp(body.frameId, body.timestampEof / 1e9 or seconds)  # the oldest logs have no such time
                self._indexes[event][body.segmentNum].add(body.segmentId, stamp)


def _desire(meta: Any) -> int:
    """A lane change is desired while it starts (2) and finishes (3), to the left (1) or the right (2)."""
    return {1: 3, 2: 4}.get(meta.laneChangeDirection, 0) if meta.laneChangeState in (2, 3) else 0


def _action(action: Any) -> dict[str, Any]:
    """A field that the log's version lacks reads as exactly 0, which a model's own output never is."""
    found = {"curvature": action.desiredCurvature, "acceleration": action.desiredAcceleration}
    return {name: value for name, value in found.items() if value}


def _said(model: Any) -> dict[str, Any]:
    """Returns those fields of a Prediction that a modelV2 has."""
    found = _action(model.action)
    axes, speeds = [list(getattr(model.position, axis)) for axis in "xyz"], model.velocity.x
    if all(len(each) == len(PLAN_SECONDS) for each in (*axes, speeds)):
        found |= {"path": np.array(axes, np.float32).T, "speed": speeds[0]}
    if len(model.leadsV3) and len((lead := model.leadsV3[0]).x):
        found |= {"lead_distance": lead.x[0], "lead_probability": lead.prob}
    if len(odds := model.meta.desireState) > 4:
        found |= {"lane_change_left": odds[3], "lane_change_right": odds[4]}
    return found


def _summary(model: Any) -> dict[str, Any]:
    """A drivingModelData has the path as polynomials in time."""
    axes = [list(getattr(model.path, axis)) for axis in "xyz"]
    path = {"path": np.stack([polyval(PLAN_SECONDS, each) for each in axes], 1)} if all(axes) else {}
    return _action(model.action) | path


def _seat(wheel_on_right: float, seat: Any) -> DriverState:
    orientation = tuple(seat.faceOrientation) or None
    return DriverState(wheel_on_right, seat.faceProb, orientation, seat.leftBlinkProb, seat.rightBlinkProb)
