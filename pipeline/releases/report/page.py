"""The report as one HTML file, with no script and nothing to fetch. The template escapes all that it is given."""

import base64
import datetime
import io
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from pipeline.display.timeline import Span, Timeline
from pipeline.execute.outcome import State
from pipeline.releases.report.inspection import Inspected
from pipeline.releases.report.rows import FRAME_HEADINGS, HEADINGS, ModelRow
from pipeline.text import duration, milliseconds, value
from stages.protocol.inspection import Picture, View
from stages.protocol.pages import templates

_DECADES = 6  # the error plot spans this many powers of ten, and its right edge is the tolerance


def render(target: str, models: Sequence[ModelRow], inspected: Inspected, timeline: Timeline | None) -> str:
    environment = templates(Path(__file__).parent)
    environment.filters |= {"ms": milliseconds, "duration": duration, "short": value}
    environment.filters |= {"on_log_scale": _on_log_scale, "jpeg": _jpeg, "date": _date}
    spans = timeline.spans if timeline else []
    return environment.get_template("page.html").render(
        title=target,
        headings=HEADINGS,
        frame_headings=FRAME_HEADINGS,
        models=models,
        inspected=inspected,
        warps=_distinct_warps(inspected),
        timeline=timeline,
        lanes=_lanes([span for span in spans if span.state is not State.RESTORED]),
        kinds=list(dict.fromkeys(span.task.partition(":")[0] for span in spans)),
    )


def _distinct_warps(inspected: Inspected) -> dict[tuple[str, tuple[View, ...]], list[str]]:
    """Returns each distinct warp, with the models that ship it."""
    warps: dict[tuple[str, tuple[View, ...]], list[str]] = {}
    for model, units in inspected.items():
        for unit, findings in units.items():
            if findings.views:
                warps.setdefault((unit, findings.views), []).append(model)
    return warps


def _lanes(spans: Sequence[Span]) -> list[list[Span]]:
    """Puts the steps in as few rows as hold them without overlap."""
    lanes: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: span.start):
        if (lane := next((lane for lane in lanes if lane[-1].end <= span.start), None)) is None:
            lanes.append(lane := [])
        lane.append(span)
    return lanes


def _on_log_scale(share: float) -> float:
    return max(0.0, 1 + math.log10(share) / _DECADES) if share > 0 else 0.0


def _jpeg(picture: Picture, outline: Sequence[tuple[float, float]] = ()) -> str:
    image = Image.frombytes("YCbCr", (picture.width, picture.height), base64.b64decode(picture.pixels)).convert("RGB")
    if outline:
        ImageDraw.Draw(image).polygon(list(outline), outline="yellow", width=2)
    image.save(encoded := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _date(time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%Y-%m-%d %H:%M} UTC"
