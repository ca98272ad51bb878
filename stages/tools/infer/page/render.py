"""Writes the page. Its template escapes all that it is given, and large files pass through in pieces."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln_runtime.run.samples import Array
from stages.footage.picture import RATE
from stages.protocol.infer import CARS_MODEL, KINDS, Findings
from stages.protocol.pages import templates
from stages.tools.infer.figures import Tracks, differences
from stages.tools.infer.measures import Track
from stages.tools.infer.page import overlay

_PIECE_BYTES = 3 << 18
_COLOURS = 6  # page.css has this many for models


@dataclass(frozen=True)
class Section:
    """One camera's video, with the models that looked at it."""

    kind: str
    tracks: Tracks
    findings: Findings
    size: tuple[int, int]  # the video's
    files: dict[str, Path]  # "video", and "overlay" with each frame's row for every one of `Tracks.all`

    @property
    def heading(self) -> str:
        return KINDS[self.kind]

    @cached_property
    def _drawn(self) -> list[tuple[int, Track, dict[str, Any]]]:
        """Each line's place in `Tracks.all`, its values and its look. The car's are left out if no log has them."""
        tracks = self.tracks
        looks: list[dict[str, Any]] = [
            {"label": label, "colour": f"model{index % _COLOURS}", "style": "dotted" * (index >= _COLOURS)}
            for index, label in enumerate(tracks.models)
        ]
        looks += [{"label": CARS_MODEL, "colour": "own", "style": "dotted"}]
        looks += [{"label": "what the car did", "colour": "car", "style": ""}]
        every = enumerate(zip(tracks.all, looks, strict=True))
        return [(at, track, look) for at, (track, look) in every if at < len(tracks.models) or track.known.any()]

    @property
    def lines(self) -> list[dict[str, Any]]:
        return [look for _, _, look in self._drawn]

    @cached_property
    def plots(self) -> list[dict[str, Any]]:
        plots = []
        for name, measure in self.tracks.measures.items():
            values = np.array([track[name] for _, track, _ in self._drawn])
            if measure.span and not np.isnan(values).all():
                judged = values[:, self.tracks.first_judged :]
                series = [None if np.isnan(each).all() else _listed(each, measure.digits + 2) for each in values]
                plot = {"title": measure.title, "unit": measure.unit, "hint": measure.hint, "digits": measure.digits}
                plots.append(plot | {"range": _range(judged, values, measure.span), "values": series})
        return plots

    @property
    def data(self) -> dict[str, Any]:
        """All that page.js needs."""
        tracks, gaps = self.tracks, np.max(list(differences(self.tracks).values()), axis=0)
        lines = [
            {"colour": look["colour"], "style": look["style"], "place": at, "isModel": at < len(tracks.models)}
            for at, _, look in self._drawn
        ]
        return {
            "rate": RATE,
            "frames": tracks.frames,
            "firstJudged": tracks.first_judged,
            "lines": lines,
            "plots": self.plots,
            "differences": _listed(gaps / max(gaps.max(), 1), 2),  # what no driver would notice stays low
            "overlay": overlay.LAYOUT | {"rows": len(tracks.all)},
        }


def _listed(values: Array, digits: int) -> list[float | None]:
    return list(np.where(np.isnan(values), np.array(None), values.round(digits)))


def _range(judged: Array, every: Array, least: tuple[float, float]) -> tuple[float, float]:
    """Leaves out the first frames, on which a model with no history may give anything."""
    values = every if np.isnan(judged).all() else judged
    low, high = min(float(np.nanmin(values)), least[0]), max(float(np.nanmax(values)), least[1])
    margin = 0.05 * (high - low) or 1.0
    return low - margin, high + margin


def write(
    path: Path, title: str, sections: Sequence[Section], remarks: Sequence[tuple[str, str]], notes: Sequence[str]
) -> None:
    from plotly.offline import get_plotlyjs  # Plotly is an extra

    page = templates(Path(__file__).parent).get_template("page.html")
    text = page.generate(
        title=title, sections=sections, remarks=remarks, notes=notes, pieces=_pieces, plotly=get_plotlyjs()
    )
    with path.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(text)


def _pieces(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield base64.b64encode(piece).decode()
