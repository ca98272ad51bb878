"""Sums up the tracks of a replay: how far each model is from the drive, and where the models differ most."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from modelkiln_runtime.run.samples import Array
from stages.footage.picture import RATE
from stages.protocol.infer import Disagreement, Findings, Row
from stages.tools.infer.measures import DRIVING, LIKELY, Measure, Track

_HISTORY_FRAMES = 5 * RATE  # the longest history takes this long to fill
_LASTING_FRAMES = 11  # differences are averaged over half a second, so that one frame's noise is no moment
_APART_FRAMES = 3 * RATE
_MOST_DISAGREEMENTS = 6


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
        return min(_HISTORY_FRAMES, self.frames // 2) if self.measures is DRIVING else 0


def findings(tracks: Tracks, action_times: tuple[float, float]) -> Findings:
    """`action_times` says how much later the car follows a curvature, and an acceleration."""

    def row(track: Track) -> Row:
        # A qlog has some values on few frames. A lead has no distance while there is none.
        counts = [_known(track[name][tracks.first_judged :]).size for name in tracks.measures if name != "lead"]
        frames = min(filter(None, counts), default=0)
        if tracks.measures is not DRIVING:
            return Row(frames, _of_monitoring(track, tracks))
        is_sparse = 2 * frames < max(counts)  # its steering then comes in stairs
        return Row(
            frames, _of_driving(track, tracks, action_times) | ({"steering_jerk_ms3": None} if is_sparse else {})
        )

    models, own = {label: row(track) for label, track in tracks.models.items()}, row(tracks.cars_model)
    return Findings(tracks.frames, tracks.first_judged, models, own if own.frames else None, _disagreements(tracks))


def _of_driving(track: Track, tracks: Tracks, action_times: tuple[float, float]) -> dict[str, float | None]:
    start = tracks.first_judged

    def off(name: str, later_s: float = 0) -> Array:
        real = tracks.car[name][start + max(round(later_s * RATE), 0) :]
        return _known(np.abs(track[name][start : start + len(real)] - real))

    sideways, jerks = off("sideways"), _known(np.diff(track["steering"][start:]) * RATE)
    return {
        "sideways_m": _mean(sideways),
        "sideways_p95_m": float(np.percentile(sideways, 95)) if sideways.size else None,
        "forward_m": _mean(off("forward")),
        "speed_kmh": _mean(off("speed")),
        "steering_ms2": _mean(off("steering", action_times[0])),
        "acceleration_ms2": _mean(off("acceleration", action_times[1])),
        "steering_jerk_ms3": float(np.sqrt(np.mean(jerks**2))) if jerks.size else None,
        "lead_percent": _percent_likely(track["lead_odds"][start:]),
    }


def _of_monitoring(track: Track, tracks: Tracks) -> dict[str, float | None]:
    figures = {f"{name}_percent": _percent_likely(track[name]) for name in ("face", "eyes_closed", "phone")}
    for name in ("yaw", "pitch") if track is not tracks.cars_model else ():
        figures[f"{name}_degrees"] = _mean(_known(np.abs(track[name] - tracks.cars_model[name])))
    return figures


def _known(values: Array) -> Array:
    return np.asarray(values[np.isfinite(values)])


def _mean(values: Array) -> float | None:
    return float(values.mean()) if values.size else None


def _percent_likely(odds: Array) -> float | None:
    return _mean(100.0 * (_known(odds) > 100 * LIKELY))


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
        values = {label: _mean(_known(track[name][frame : frame + 1])) for label, track in tracks.models.items()}
        found.append(Disagreement(frame, frame / RATE, measure.title, measure.unit, values))
        gaps[name] /= 2
        for each in gaps.values():
            each[max(frame - _APART_FRAMES, 0) : frame + _APART_FRAMES] = 0
    return tuple(found)
