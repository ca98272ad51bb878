"""Keeps what later explains a build: its timeline, and the files of the tinygrad that it used."""

import contextlib
import time
from collections.abc import Mapping, Sequence

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import write_atomically
from pipeline.execute.outcome import Observer, Outcome, State
from pipeline.explain import tinygrads
from pipeline.plan.paths import Paths
from pipeline.plan.step import Step
from pipeline.project import Project
from stages.protocol.messages import Update
from stages.protocol.params import Uses

FORMAT_VERSION = 1


class Span(msgspec.Struct, frozen=True):
    task: str
    state: State
    start: float  # seconds into the build
    end: float


class Timeline(msgspec.Struct, frozen=True):
    version: int
    began: float  # Unix time
    spans: list[Span]


def read_timeline(paths: Paths) -> Timeline | None:
    """Gives the timeline of the last build that did anything."""
    try:
        with open(paths.timeline, "rb") as file:
            timeline = msgspec.json.decode(file.read(), type=Timeline)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return timeline if timeline.version == FORMAT_VERSION else None


class Recorder:
    """Passes everything on to the display."""

    def __init__(self, project: Project, display: Observer) -> None:
        self._project, self._display = project, display
        self._began, self._zero = time.time(), time.monotonic()
        self._starts: dict[str, float] = {}
        self._spans: list[Span] = []
        self._knows_tinygrad = False

    def begin(self, steps: Sequence[Step], skipped_models: Sequence[str]) -> None:
        self._began, self._zero = time.time(), time.monotonic()
        self._display.begin(steps, skipped_models)

    def started(self, step: Step) -> None:
        self._starts[step.name] = time.monotonic() - self._zero
        self._display.started(step)

    def on_update(self, step: Step, update: Update) -> None:
        self._display.on_update(step, update)

    def finished(self, step: Step, outcome: Outcome) -> None:
        if outcome.state not in (State.FRESH, State.SKIPPED):
            now = time.monotonic() - self._zero
            start = self._starts.get(step.name, now)
            end = (
                min(now, start + outcome.seconds) if outcome.state is State.BUILT else now
            )  # its core was free by then
            self._spans.append(Span(step.name, outcome.state, start, end))
            if not self._knows_tinygrad and step.params.uses in (Uses.TINYGRAD, Uses.DEVICE):
                self._knows_tinygrad = True
                with contextlib.suppress(OSError, KilnError):  # a build needs neither record
                    tinygrads.remember(self._project.paths, self._project.toolchains.tinygrad_files())
        self._display.finished(step, outcome)

    def warn(self, text: str) -> None:
        self._display.warn(text)

    def end(self, outcomes: Mapping[str, Outcome]) -> None:
        if self._spans:
            timeline = Timeline(FORMAT_VERSION, self._began, list(self._spans))
            with contextlib.suppress(OSError):
                write_atomically(self._project.paths.timeline, msgspec.json.encode(timeline))
        self._display.end(outcomes)
