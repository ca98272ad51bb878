"""What is known of one frame of a drive. Units are metres, seconds and radians, with x forward, y right and z down."""

from dataclasses import dataclass, field
from typing import Any

from modelkiln_runtime.run.samples import Array
from stages.footage.cameras import Shot
from stages.protocol.footage import Overrides

SMOOTHING_S = 0.3  # modeld smooths the acceleration over this time, which delays it by as much


@dataclass(frozen=True)
class Conditions:
    """What modeld knew when it ran this frame. The defaults are what is assumed where no log says."""

    calibration: tuple[float, ...] = (0.0, 0.0, 0.0)  # roll, pitch and yaw
    speed: float = 0.0
    lateral_delay: float = 0.2
    longitudinal_delay: float = 0.15
    desire: int = 0  # 0 is none, and 3 and 4 are lane changes to the left and to the right
    right_hand_drive: bool = False

    @property
    def response_times(self) -> tuple[float, float]:
        """How long after a frame the car follows its curvature, and its acceleration. modeld adds 1.5 frames."""
        return self.lateral_delay + 0.075, self.longitudinal_delay + 0.075

    @property
    def action_times(self) -> tuple[float, float]:
        """How far ahead modeld reads the plan for curvature, and for acceleration: its `action_t`."""
        lateral, longitudinal = self.response_times
        return lateral, longitudinal + SMOOTHING_S


def flagged_conditions(overrides: Overrides) -> dict[str, Any]:
    """Returns those fields of Conditions that the user's flags give, so that all models and plots go by them."""
    found: dict[str, Any] = {}
    pairs = {name: values * (2 // len(values)) for name, values in overrides.inputs.items() if len(values) in (1, 2)}
    if pair := pairs.get("traffic_convention"):
        found["right_hand_drive"] = pair[1] > pair[0]
    if pair := pairs.get("lateral_control_params"):
        found["speed"], found["lateral_delay"] = pair
    if pair := pairs.get("action_t"):
        added = Conditions(lateral_delay=0, longitudinal_delay=0).action_times
        found["lateral_delay"], found["longitudinal_delay"] = pair[0] - added[0], pair[1] - added[1]
    if overrides.calibration is not None:
        found["calibration"] = tuple(overrides.calibration)
    return found


@dataclass(frozen=True)
class Motion:
    """What the car really did. A field is None where the log does not say."""

    speed: float | None = None
    acceleration: float | None = None
    curvature: float | None = None  # positive in a turn to the right, as a model's is
    path: Array | None = None  # (points, 2): x and y at the times of a plan's first points, as far as the log goes


@dataclass(frozen=True)
class Prediction:
    """What the car's own model said on this very frame. A qlog has it for few frames, and may lack any field."""

    path: Array | None = None  # (33, 3), at the times of a plan's points
    speed: float | None = None  # at the plan's first point
    curvature: float | None = None  # desired
    acceleration: float | None = None  # desired
    lead_distance: float | None = None
    lead_probability: float | None = None
    lane_change_left: float | None = None  # a probability
    lane_change_right: float | None = None


@dataclass(frozen=True)
class DriverState:
    """What the car's own driver monitoring said on this very frame. All but the orientation are probabilities."""

    wheel_on_right: float | None = None
    face: float | None = None  # this and the rest are about the driver's seat
    face_orientation: tuple[float, ...] | None = None  # pitch, yaw and roll
    left_blink: float | None = None
    right_blink: float | None = None


@dataclass(frozen=True)
class Moment:
    name: str  # a picture's file name, or "frame00012"
    shots: dict[str, Shot]  # by view, in the order that was asked for
    conditions: Conditions = field(default_factory=Conditions)
    motion: Motion = field(default_factory=Motion)
    prediction: Prediction = field(default_factory=Prediction)
    driver: DriverState = field(default_factory=DriverState)
    assumed: frozenset[str] = frozenset()  # the fields of `conditions` that neither a log nor a flag gave
