"""A build as plain lines: one for each step that was not fresh, and a summary."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TextIO

from pipeline.display import terminal
from pipeline.display.summary import Summary
from pipeline.execute.outcome import Outcome, State
from pipeline.plan.paths import Paths
from pipeline.plan.step import Step
from pipeline.text import amount, duration, some_of
from stages.protocol.messages import Note, Update

_PROGRESS_INTERVAL_S = 5


class Lines:
    def __init__(self, paths: Paths, stream: TextIO) -> None:
        self._paths, self._stream = paths, stream
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._last_word: dict[str, float] = {}
        self._skipped_models: Sequence[str] = ()

    def _write(self, line: str) -> None:
        with self._lock:
            print(line, file=self._stream, flush=True)

    def _say(self, word: str, text: str) -> None:
        self._write(f"{terminal.paint(word.ljust(8), word, self._stream)} {terminal.inert(text)}")

    def begin(self, steps: Sequence[Step], skipped_models: Sequence[str]) -> None:
        self._skipped_models = skipped_models

    def started(self, step: Step) -> None:
        self._last_word[step.name] = time.monotonic()

    def on_update(self, step: Step, update: Update) -> None:
        if isinstance(update, Note):
            self._say("note", f"{step.name}: {update.text}")
        elif time.monotonic() - self._last_word.get(step.name, 0) > _PROGRESS_INTERVAL_S:
            self._last_word[step.name] = time.monotonic()
            self._say("running", f"{step.name}  {amount(update)}")

    def finished(self, step: Step, outcome: Outcome) -> None:
        if outcome.state not in (State.FRESH, State.SKIPPED):
            took = f"  {duration(outcome.seconds)}" if outcome.state is State.BUILT else ""
            self._say(outcome.state, step.name + took)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._write(f"{terminal.paint('warning:', 'warning', self._stream)} {terminal.inert(text)}")

    def end(self, outcomes: Mapping[str, Outcome]) -> None:
        summary = Summary.of(self._paths, outcomes, self._skipped_models)
        shown = {state: count for state, count in summary.counts.items() if count or state is not State.SKIPPED}
        self._write(", ".join(f"{count} {state}" for state, count in shown.items()))
        if summary.on_demand:
            names = some_of(summary.on_demand, 8)
            self._write(
                terminal.wrapped(f"on demand, not built: {names} (name one, or add all=true)", "", self._stream)
            )
        if len(folders := list(summary.releases.values())) == 1:
            self._write(f"the release is in {folders[0]}")
        elif folders:
            self._write(f"releases are in {os.path.dirname(folders[0])}")
        for failure in summary.failures:
            text = terminal.wrapped(f"{failure.task} failed: {failure.cause}", "", self._stream)
            self._write(terminal.paint(text, "failed", self._stream))
            if failure.log:
                self._write(f"  log: {failure.log}")
