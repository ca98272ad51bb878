"""The few fields of openpilot's Cap'n Proto messages that we read.

Names change between versions and forks, and a field's place never does. So each field is listed by its place, and the
schema that pycapnp compiles is made from this table, with fillers for the fields between.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError
from stages.protocol.extras import install_hint

_FLOATS = "List(Float32)"
_BYTES = {"UInt8": 1, "UInt16": 2, "UInt32": 4, "Float32": 4, "UInt64": 8}
# Each field has its type and its place: a number's first byte in the struct's data, or else the index of its pointer.
# Enums are read as numbers, since forks add values, and flags as the byte that holds them.
_STRUCTS: dict[str, dict[str, tuple[str, int]]] = {
    "Event": {"logMonoTime": ("UInt64", 0), "kind": ("UInt16", 8), "body": ("AnyPointer", 0)},
    "InitData": {"deviceType": ("UInt16", 0)},
    "CameraState": {"sensor": ("UInt16", 80)},
    "EncodeIndex": {
        "frameId": ("UInt32", 0),
        "segmentNum": ("UInt32", 12),
        "segmentId": ("UInt32", 16),
        "timestampEof": ("UInt64", 32),
    },
    "Calibration": {"rpyCalib": (_FLOATS, 4)},
    "CarState": {"vEgo": ("Float32", 0), "aEgo": ("Float32", 28)},
    "CarParams": {"steerActuatorDelay": ("Float32", 64), "longitudinalActuatorDelay": ("Float32", 100)},
    "ControlsState": {"desiredCurvature": ("Float32", 176)},
    "Delay": {"lateralDelay": ("Float32", 0)},
    "Monitoring": {"flags": ("UInt8", 0)},
    "LateralPlan": {"desire": ("UInt16", 22)},
    "Odometry": {"rot": (_FLOATS, 1)},
    "Pose": {"angularVelocityDevice": ("Vector", 3)},
    "Vector": {"z": ("Float32", 8), "flags": ("UInt8", 24)},
    "Location": {"angularVelocityCalibrated": ("Measurement", 12)},
    "Measurement": {"value": ("List(Float64)", 0), "flags": ("UInt8", 0)},
    "Model": {
        "frameId": ("UInt32", 0),
        "position": ("Points", 0),
        "velocity": ("Points", 2),
        "meta": ("Meta", 8),
        "leadsV3": ("List(Lead)", 12),
        "action": ("Action", 16),
    },
    "Points": {"x": (_FLOATS, 0), "y": (_FLOATS, 1), "z": (_FLOATS, 2)},
    "Meta": {"desireState": (_FLOATS, 1), "laneChangeState": ("UInt16", 18), "laneChangeDirection": ("UInt16", 20)},
    "Lead": {"prob": ("Float32", 0), "x": (_FLOATS, 1)},
    "Action": {"desiredCurvature": ("Float32", 0), "desiredAcceleration": ("Float32", 4)},
    "ModelSummary": {"frameId": ("UInt32", 0), "action": ("Action", 0), "meta": ("Change", 2), "path": ("Points", 3)},
    "Change": {"laneChangeState": ("UInt16", 0), "laneChangeDirection": ("UInt16", 2)},
    "DriverState": {
        "frameId": ("UInt32", 0),
        "wheelOnRightProb": ("Float32", 16),
        "leftDriverData": ("Seat", 1),
        "rightDriverData": ("Seat", 2),
    },
    "Seat": {
        "faceOrientation": (_FLOATS, 0),
        "faceProb": ("Float32", 0),
        "leftBlinkProb": ("Float32", 12),
        "rightBlinkProb": ("Float32", 16),
    },
}
# Each event's ordinal in openpilot's log.capnp, and its struct above.
_EVENTS = {
    "initData": (1, "InitData"),
    "roadCameraState": (2, "CameraState"),
    "controlsState": (7, "ControlsState"),
    "roadEncodeIdx": (15, "EncodeIndex"),
    "liveCalibration": (19, "Calibration"),
    "carState": (22, "CarState"),
    "cameraOdometry": (63, "Odometry"),
    "lateralPlan": (64, "LateralPlan"),
    "carParams": (69, "CarParams"),
    "firstDriverMonitoringState": (71, "Monitoring"),  # until 2026, when one with other fields took its name
    "liveLocationKalman": (72, "Location"),
    "modelV2": (75, "Model"),
    "driverEncodeIdx": (76, "EncodeIndex"),
    "wideRoadEncodeIdx": (77, "EncodeIndex"),
    "qRoadEncodeIdx": (90, "EncodeIndex"),
    "driverStateV2": (92, "DriverState"),
    "drivingModelData": (128, "ModelSummary"),
    "livePose": (129, "Pose"),
    "liveDelay": (146, "Delay"),
    "driverMonitoringState": (151, "Monitoring"),
}
# Each event's name and struct, by its `kind`. That counts the ordinals before it but 0 and 67, which are no events.
KINDS = {ordinal - 1 - (ordinal > 67): (name, struct) for name, (ordinal, struct) in _EVENTS.items()}


@functools.cache
def load() -> Any:
    """Returns the compiled schema, whose attributes are the structs."""
    try:
        import capnp
    except ModuleNotFoundError:
        raise KilnError(f"reading a segment's log needs pycapnp: {install_hint('footage')}") from None
    text = "@0xc7d1f0a95be3428d;\n" + "".join(_struct(name, fields) for name, fields in _STRUCTS.items())
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        Path(folder, "log.capnp").write_text(text, encoding="utf-8")
        return capnp.load(f"{folder}/log.capnp")


def _struct(name: str, fields: dict[str, tuple[str, int]]) -> str:
    members: list[tuple[str, str]] = []
    free = {"UInt8": 0, "AnyPointer": 0}  # the next place in the data, and among the pointers, by their fillers
    for field, (kind, place) in sorted(fields.items(), key=lambda item: item[1][1]):
        filler = "UInt8" if kind in _BYTES else "AnyPointer"
        members += [(f"other{filler}At{each}", filler) for each in range(free[filler], place)]
        members.append((field, kind))
        free[filler] = place + _BYTES.get(kind, 1)
    return f"struct {name} {{ {' '.join(f'{field} @{n} :{kind};' for n, (field, kind) in enumerate(members))} }}\n"
