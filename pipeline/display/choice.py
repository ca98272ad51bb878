"""Chooses the display, from `progress=` and from where the output goes."""

import os
from typing import TextIO

from modelkiln_runtime.errors import KilnError
from pipeline.display import terminal
from pipeline.display.lines import Lines
from pipeline.execute.outcome import Observer
from pipeline.project import Project
from pipeline.variables import Variables


def display_for(project: Project, stream: TextIO, jobs: int, force: bool = False) -> Observer:
    kind, span = project.variables.progress, progress_span(project.variables)
    if not span and (kind == "plain" or os.environ.get("CI") or not terminal.is_terminal(stream)):
        return Lines(project.paths, stream)
    # A plain run with nothing to do is spared these imports.
    from pipeline.display.events import Events
    from pipeline.display.live import Live
    from pipeline.display.progress import Estimate

    progress = Estimate(project, jobs, force)
    if span:
        return Events(project.paths, stream, progress, span)
    return Live(project.paths, stream, progress)


def progress_span(variables: Variables) -> tuple[float, float] | None:
    """Returns the range of the fraction in JSON progress, or None if the progress is for people."""
    if (text := variables.progress_range) is None:
        return (0.0, 1.0) if variables.progress == "json" else None
    if variables.progress == "plain":
        raise KilnError("progress_range is for JSON lines: use progress=json with it")
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        low = high = 0
    if not 0 <= low < high < float("inf"):
        raise KilnError(f"progress_range is a start and a larger end, as in 0.2:0.9, not {text!r}")
    return low, high
