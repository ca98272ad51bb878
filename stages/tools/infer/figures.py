"""Sums up the tracks of a replay: how far each model is from the drive, and where the models differ most."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln_runtime.run.samples import Array
from stages.footage.picture import RATE
from stages.protocol.footage import HISTORY_FRAMES
from stages.protocol.infer import Disagreement, Findings, Row
from stages.tools.infer.measures import DRIVING, LIKELY, Measure, Track

_LASTING_FRAMES = 11  # differences are averaged over half a second, so that one frame's noise is no moment
_APART_FRAMES = 3 * RATE
_MOST_DISAGREEMENTS = 6
_SUMMARIES: dict[str, Callable[[Array], Any]] = {  # every other figure is a mean
    "sideways_p95_m": lambda distances: np.percentile(distances, 95),
    "steering_jerk_ms3": lambda jerks: np.sqrt(np.mean(jerks**2)),
}


@dataclass(frozen=True)
class Tracks:
    measures: Mapping[str, Measure]
    models: dict[str, Track]
    car: Track  # what it really did
    cars_model: Track

    @property
    def all(self) -> list[Track]:
        return [*self.models.values(), self.cars_model, self.car]

    @property
    def frames(self) -> int:
        return len(self.car.known)

    @property
    def first_judged(self) -> int:
        """Driver monitoring has no history. Of short footage, the second half is judged."""
        return min(HISTORY_FRAMES, self.frames // 2) if self.measures is DRIVING else 0


def findings(tracks: Tracks, response_times: tuple[float, float]) -> Findings:
    """`response_times` says how much later the car follows a curvature, and an acceleration."""

    def row(track: Track) -> Row:
        is_driving = tracks.measures is DRIVING
        by_frame = _of_driving(track, tracks, response_times) if is_driving else _of_monitoring(track, tracks)
        judged = {key: _known(values[tracks.first_judged :]) for key, values in by_frame.items()}
        figures = {
            key: float(_SUMMARIES.get(key, np.mean)(each)) if each.size else None for key, each in judged.items()
        }
        return Row(min((each.size for each in judged.values() if each.size), default=0), figures)

    models, own = {label: row(track) for label, track in tracks.models.items()}, row(tracks.cars_model)
    return Findings(tracks.frames, tracks.first_judged, models, own if own.frames else None, _disagreements(tracks))


def _of_driving(track: Track, tracks: Tracks, response_times: tuple[float, float]) -> dict[str, Array]:
    """Gives the value on each frame that each figure sums up."""

    def distance(name: str, later_s: float = 0) -> Array:
        real = tracks.car[name][max(round(later_s * RATE), 0) :]
        return np.asarray(np.abs(track[name][: len(real)] - real))

    # A qlog has the car's own model on few frames, and steering that is held between those would seem jerky.
    is_sparse = 0 < 2 * _known(track["forward"]).size < _known(track["steering"]).size
    return {
        "sideways_m": distance("sideways"),
        "sideways_p95_m": distance("sideways"),
        "forward_m": distance("forward"),
        "speed_kmh": distance("speed"),
        "steering_ms2": distance("steering", response_times[0]),
        "acceleration_ms2": distance("acceleration", response_times[1]),
        "steering_jerk_ms3": np.empty(0) if is_sparse else np.diff(track["steering"], prepend=np.nan) * RATE,
        "lead_percent": _likely(track["lead_odds"]),
    }


def _of_monitoring(track: Track, tracks: Tracks) -> dict[str, Array]:
    by_frame = {f"{name}_percent": _likely(track[name]) for name in ("face", "eyes_closed", "phone")}
    for name in ("yaw", "pitch") if track is not tracks.cars_model else ():
        by_frame[f"{name}_degrees"] = np.abs(track[name] - tracks.cars_model[name])
    return by_frame


def _known(values: Array) -> Array:
    return np.asarray(values[np.isfinite(values)])


def _likely(percent: Array) -> Array:
    """Gives 100 where the odds are over a half, 0 where they are not, and NaN where they are not known."""
    return np.asarray(100 * np.heaviside(percent - 100 * LIKELY, 0))


def differences(tracks: Tracks) -> dict[str, Array]:
    """Gives each measure's gap between the models on every frame, where 1 is what a driver would notice."""
    found, window = {}, np.ones(_LASTING_FRAMES) / _LASTING_FRAMES
    for name, measure in tracks.measures.items():
        if measure.noticeable:
            values = np.array([track[name] for track in tracks.models.values()])
            gaps = np.nan_to_num(np.fmax.reduce(values) - np.fmin.reduce(values)) / measure.noticeable
            gaps[: tracks.first_judged] = 0
            lasting = np.convolve(gaps, window)[_LASTING_FRAMES // 2 :][: len(gaps)]
            found[name] = np.minimum(lasting, gaps)  # so that the chosen frame itself shows the difference
    return found


def _disagreements(tracks: Tracks) -> tuple[Disagreement, ...]:
    """Takes the largest gaps in turn. A measure counts half as much after each, so that one does not fill the list."""
    gaps = differences(tracks)
    found: list[Disagreement] = []
    while len(found) < _MOST_DISAGREEMENTS and gaps[name := max(gaps, key=lambda name: gaps[name].max())].any():
        frame, measure = int(gaps[name].argmax()), tracks.measures[name]
        there = {label: float(track[name][frame]) for label, track in tracks.models.items()}
        values = {label: None if np.isnan(value) else value for label, value in there.items()}
        found.append(Disagreement(frame, frame / RATE, measure.title, measure.unit, values))
        gaps[name] /= 2
        for each in gaps.values():
            each[max(frame - _APART_FRAMES, 0) : frame + _APART_FRAMES] = 0
    return tuple(found)
