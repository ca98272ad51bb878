"""A build as JSON lines, for another program's own display."""

import dataclasses
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from pipeline.display.progress import Estimate
from pipeline.display.summary import Summary
from pipeline.execute.outcome import Outcome, State
from pipeline.plan.paths import Paths
from pipeline.plan.step import Step
from stages.protocol.messages import Note, Update

FORMAT_VERSION = 1


class Events:
    """Every line has a fraction within `span`. It never falls, and reaches the end only when all went well."""

    def __init__(self, paths: Paths, stream: TextIO, progress: Estimate, span: tuple[float, float]) -> None:
        self._paths, self._stream, self._progress, self._span = paths, stream, progress, span
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._skipped_models: Sequence[str] = ()
        self._ended = False

    def _emit(self, event: str, **content: Any) -> None:
        with self._lock:
            if self._ended:  # a step that was cancelled may still send an update
                return
            self._ended, (low, high) = event == "end", self._span
            fraction = high if content.get("ok") else max(low, round(low + (high - low) * self._progress.fraction(), 6))
            line = {"version": FORMAT_VERSION, "event": event, "fraction": min(fraction, high), **content}
            print(json.dumps(line), file=self._stream, flush=True)

    def _emit_about(self, step: Step, event: str, **content: Any) -> None:
        left = self._progress.seconds_left()
        self._emit(event, task=step.name, seconds_left=left and round(left, 1), **content)

    def begin(self, steps: Sequence[Step], skipped_models: Sequence[str]) -> None:
        self._skipped_models = skipped_models
        self._progress.begin(steps)
        self._emit("begin", target=self._paths.target, steps=len(steps))

    def started(self, step: Step) -> None:
        self._progress.started(step)
        self._emit_about(step, "started")

    def on_update(self, step: Step, update: Update) -> None:
        if isinstance(update, Note):
            self._emit_about(step, "note", text=update.text)
        else:
            self._progress.counted(step, update)
            self._emit_about(step, "progress", **dataclasses.asdict(update))

    def finished(self, step: Step, outcome: Outcome) -> None:
        self._progress.finished(step, outcome)
        if outcome.state not in (State.FRESH, State.SKIPPED):
            seconds = round(outcome.seconds, 3) if outcome.state is State.BUILT else 0
            self._emit_about(step, "finished", state=outcome.state, seconds=seconds)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._emit("warning", text=text)

    def end(self, outcomes: Mapping[str, Outcome]) -> None:
        summary = Summary.of(self._paths, outcomes, self._skipped_models)
        ok = not summary.counts[State.FAILED] and not summary.counts[State.SKIPPED]
        self._emit("end", ok=ok, **dataclasses.asdict(summary))
