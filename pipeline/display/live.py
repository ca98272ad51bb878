"""A build on a terminal: the plain lines, and below them a row for each running step and the time left."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TextIO

from pipeline.display.lines import Lines
from pipeline.display.progress import Estimate
from pipeline.execute.outcome import Outcome
from pipeline.plan.paths import Paths
from pipeline.plan.step import Step
from pipeline.text import amount, duration
from stages.protocol.messages import Note, Update

if TYPE_CHECKING:
    from pipeline.display.panel import Panel


class Live(Lines):
    def __init__(self, paths: Paths, stream: TextIO, progress: Estimate) -> None:
        super().__init__(paths, stream)
        self._progress = progress
        self._panel: Panel | None = None
        self._ended = False

    def _write(self, line: str) -> None:
        with self._lock:
            (self._panel.write_above if self._panel else super()._write)(line)

    def begin(self, steps: Sequence[Step], skipped_models: Sequence[str]) -> None:
        super().begin(steps, skipped_models)
        self._progress.begin(steps)

    def started(self, step: Step) -> None:
        from pipeline.display.panel import Panel  # rich is slow to import

        self._progress.started(step)
        with self._lock:
            if not self._panel and not self._ended:
                self._panel = Panel(self._stream, self._rows, self._overall)

    def on_update(self, step: Step, update: Update) -> None:
        if isinstance(update, Note):
            super().on_update(step, update)
        else:
            self._progress.counted(step, update)

    def finished(self, step: Step, outcome: Outcome) -> None:
        self._progress.finished(step, outcome)
        super().finished(step, outcome)

    def end(self, outcomes: Mapping[str, Outcome]) -> None:
        with self._lock:
            if self._panel:
                self._panel.close()
            self._panel, self._ended = None, True
        super().end(outcomes)

    def _rows(self) -> list[tuple[str, str, str]]:
        return [
            (name, amount(each.count) if each.count else "", duration(time.monotonic() - each.since))
            for name, each in self._progress.running().items()
        ]

    def _overall(self) -> tuple[float, str]:
        fraction, left, (done, total) = self._progress.fraction(), self._progress.seconds_left(), self._progress.steps()
        estimate = "" if left is None else f", about {duration(left) if left >= 10 else f'{left + 0.5:.0f} s'} left"
        return fraction, f"{fraction:4.0%}  {done} of {total} steps{estimate}"
