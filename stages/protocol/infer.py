"""The queries of `infer`: each model replays the footage, and then one process shows what they all gave."""

from dataclasses import dataclass
from pathlib import Path

from stages.protocol.footage import Overrides
from stages.protocol.params import File, Out, Query

KINDS = {"driving": "Driving", "monitoring": "Driver monitoring"}
_OPEN_LOOP = (
    "A replay is open loop: each model sees the road from where the car really was, and nothing that it asks for moves "
    "the car."
)
_DISTANCES = (
    "So these figures show how far a model is from this drive, and not how well it would drive. They favour whichever "
    "model was driving."
)
CARS_MODEL = "the car's own model"


@dataclass(frozen=True)
class Replayable:
    """A release, or one export among other files."""

    folder: File
    export_manifest: str = ""  # the name of that export's manifest in the folder

    @property
    def path(self) -> Path:
        return self.folder.path / self.export_manifest


@dataclass(frozen=True)
class MakeTape(Query[tuple[str, ...]]):
    """Decodes the footage for a device that cannot, and returns its notes."""

    stage = "tools.infer.taping"

    release: Replayable
    footage: File
    overrides: Overrides
    tape: Out[File]


@dataclass(frozen=True)
class Replay(Query[tuple[str, ...]]):
    """Steps one model through all of the footage, and returns its notes."""

    stage = "tools.infer.replay"

    release: Replayable
    footage: File
    overrides: Overrides
    is_tape: bool  # whether `footage` is what MakeTape wrote
    outputs: Out[File]


@dataclass(frozen=True)
class Replayed:
    label: str  # what the user called it
    release: Replayable
    outputs: File  # what Replay wrote
    remarks: tuple[str, ...]  # what a reader of its figures must know, such as that it is stale
    results: Out[File]  # the folder for its own files


@dataclass(frozen=True)
class Figure:
    title: str
    unit: str
    digits: int
    meaning: str

    def text(self, value: float | None) -> str:
        return "\u2013" if value is None else f"{value:.{self.digits}f} {self.unit}"


_MEAN = "The mean distance between"
FIGURES = {
    "sideways_m": Figure("Sideways", "m", 2, f"{_MEAN} the plan and the car's real place 2 s later, across the road"),
    "sideways_p95_m": Figure("Sideways, 95%", "m", 2, "That distance is smaller than this on 95% of the frames"),
    "forward_m": Figure("Forward", "m", 1, f"{_MEAN} those two along the road"),
    "speed_kmh": Figure("Speed", "km/h", 1, f"{_MEAN} the plan's first speed and the car's"),
    "steering_ms2": Figure(
        "Steering", "m/s\u00b2", 2, f"{_MEAN} the sideways acceleration that it asks for and the car's, after the delay"
    ),
    "acceleration_ms2": Figure(
        "Acceleration", "m/s\u00b2", 2, f"{_MEAN} the acceleration that it asks for and the car's, after the delay"
    ),
    "steering_jerk_ms3": Figure(
        "Steering jerk", "m/s\u00b3", 2, "How fast its steering changes, as a root mean square"
    ),
    "lead_percent": Figure("Sees a lead", "%", 0, "The share of frames with a lead at odds over a half"),
    "face_percent": Figure("Sees a face", "%", 0, "The share of frames with a face at odds over a half"),
    "eyes_closed_percent": Figure("Eyes closed", "%", 0, "The same for closed eyes"),
    "phone_percent": Figure("Phone", "%", 0, "The same for a phone in use"),
    "yaw_degrees": Figure("Yaw", "\u00b0", 1, f"{_MEAN} the face's yaw and what the car's own model gave"),
    "pitch_degrees": Figure("Pitch", "\u00b0", 1, "The same for its pitch"),
}


@dataclass(frozen=True)
class Row:
    frames: int  # the fewest judged frames on which any of its figures rests
    figures: dict[str, float | None]  # by the keys of FIGURES; None where the log or the model does not say


@dataclass(frozen=True)
class Disagreement:
    """A moment at which the models differ much."""

    frame: int
    seconds: float
    what: str
    unit: str
    values: dict[str, float | None]  # by model

    @property
    def clock(self) -> str:
        minutes, tenths = divmod(int(self.seconds * 10 + 0.01), 600)
        return f"{minutes}:{tenths / 10:04.1f}"

    def text(self, model: str) -> str:
        """Gives as many decimals as it takes to tell the models apart."""
        known = [each for each in self.values.values() if each is not None]
        decimals = next((count for count in range(1, 8) if max(known) - min(known) >= 3 * 10**-count), 8)
        return "none" if (value := self.values[model]) is None else f"{value:z.{decimals}f} {self.unit}"


@dataclass(frozen=True)
class Findings:
    """What the models of one kind, driving or driver monitoring, made of the footage."""

    frames: int
    first_judged_frame: int  # the models' histories fill before it
    models: dict[str, Row]
    cars_model: Row | None
    disagreements: tuple[Disagreement, ...]  # the largest first

    @property
    def rows(self) -> list[tuple[str, Row]]:
        return [*self.models.items(), *([(CARS_MODEL, self.cars_model)] if self.cars_model else [])]

    @property
    def caveat(self) -> str:
        if not any("sideways_m" in row.figures for row in self.models.values()):
            return "A replay is open loop: no model's alert reached the driver, and nothing here says who is right."
        if "sideways_m" not in self.columns:
            said = f"{_OPEN_LOOP} No plan could be held against a recorded path, which takes a segment with its log."
        else:
            said = f"{_OPEN_LOOP} {_DISTANCES}"
        filling = f" The first {self.first_judged_frame} frames fill the models' histories, and do not count."
        return said + filling * bool(self.first_judged_frame)

    @property
    def columns(self) -> dict[str, Figure]:
        """The figures that any row has."""
        return {key: each for key, each in FIGURES.items() if any(r.figures.get(key) is not None for _, r in self.rows)}


@dataclass(frozen=True)
class Shown:
    kinds: dict[str, Findings]  # by the keys of KINDS
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Show(Query[Shown]):
    """Writes each model's files, and the page if one is asked for."""

    stage = "tools.infer.show"

    footage: File
    title: str
    overrides: Overrides
    models: tuple[Replayed, ...]
    notes: tuple[str, ...]  # those of the replays
    page: Out[File | None] = None
