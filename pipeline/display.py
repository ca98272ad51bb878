"""A build as plain lines: one for each step that was not fresh, and a summary."""

import collections
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from pipeline.outcome import Outcome, State
from pipeline.paths import Paths
from pipeline.plan.step import Step

_PROGRESS_INTERVAL_S = 5


class Lines:
    def __init__(self, paths: Paths, stream: TextIO) -> None:
        self._paths, self._stream = paths, stream
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._last_word: dict[str, float] = {}
        self._skipped_models: Sequence[str] = ()

    def _say(self, text: str) -> None:
        with self._lock:
            print(text, file=self._stream, flush=True)

    def begin(self, steps: Sequence[Step], skipped_models: Sequence[str]) -> None:
        self._skipped_models = skipped_models

    def started(self, step: Step) -> None:
        self._last_word[step.name] = time.monotonic()

    def heard(self, step: Step, event: Mapping[str, Any]) -> None:
        if "note" in event:
            self._say(f"note     {step.name}: {event['note']}")
        elif time.monotonic() - self._last_word[step.name] > _PROGRESS_INTERVAL_S:
            self._last_word[step.name] = time.monotonic()
            done, total, unit = event["progress"]
            self._say(f"running  {step.name}  {done:,}{f' of {total:,}' if total else ''} {unit}")

    def finished(self, step: Step, outcome: Outcome) -> None:
        if outcome.state not in (State.FRESH, State.SKIPPED):
            took = f"  {outcome.seconds:.1f} s" if outcome.state is State.BUILT else ""
            self._say(f"{outcome.state:<8} {step.name}{took}")

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._say(f"warning: {text}")

    def end(self, outcomes: Mapping[str, Outcome]) -> None:
        counts = collections.Counter(outcome.state for outcome in outcomes.values())
        self._say(
            ", ".join(f"{counts[state]} {state}" for state in State if counts[state] or state is not State.SKIPPED)
        )
        if self._skipped_models:
            self._say(f"on demand, not built: {', '.join(self._skipped_models)} (name one, or add all=true)")
        good = (State.BUILT, State.FRESH)
        if any(name.startswith("release:") and outcome.state in good for name, outcome in outcomes.items()):
            self._say(f"releases are in {os.path.relpath(self._paths.release(''))}")
        for name, outcome in outcomes.items():
            if outcome.state is State.FAILED:
                self._say(
                    f"{name} failed: {outcome.cause}"
                    + (f"\n  log: {os.path.relpath(outcome.log)}" if outcome.log else "")
                )
