"""Chooses the display, from `progress=` and from where the output goes."""

import os
from typing import TextIO

from modelkiln_runtime.errors import KilnError
from pipeline.display import terminal
from pipeline.display.lines import Lines
from pipeline.execute.outcome import Observer
from pipeline.project import Project


def display_for(project: Project, stream: TextIO, jobs: int, force: bool = False) -> Observer:
    kind, span = project.variables.progress, project.variables.progress_range
    if span is not None and kind == "plain":
        raise KilnError("progress_range is for JSON lines: use progress=json with it")
    as_json = kind == "json" or span is not None
    if not as_json and (kind == "plain" or os.environ.get("CI") or not terminal.is_terminal(stream)):
        return Lines(project.paths, stream)
    # A plain run with nothing to do is spared these imports.
    from pipeline.display.events import Events
    from pipeline.display.live import Live
    from pipeline.display.progress import Estimate

    progress = Estimate(project, jobs, force)
    if as_json:
        return Events(project.paths, stream, progress, (0.0, 1.0) if span is None else _span(span))
    return Live(project.paths, stream, progress)


def _span(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        low = high = 0
    if not 0 <= low < high < float("inf"):
        raise KilnError(f"progress_range is a start and a larger end, as in 0.2:0.9, not {text!r}")
    return low, high
