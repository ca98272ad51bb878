"""Makes one report of a command that runs its steps in several rounds, as it does after tuning.

A program that reads the report expects one document from doit's JSON reporter, or one `begin` and one `end` event.
"""

import contextlib
import dataclasses
import io
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

from pipeline.display.choice import progress_span
from pipeline.display.ending import output_stream
from pipeline.display.summary import Summary
from pipeline.execute.outcome import Outcome, State
from pipeline.project import Project


class Rounds:
    """What the rounds so far have done. Each of them reports to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.steps: int | None = None  # how many there are in all, if the first round has only some
        self.outcomes: dict[str, Outcome] = {}

    def add(self, outcomes: Mapping[str, Outcome]) -> None:
        """A step that one round made counts as made, though the next finds it fresh."""
        made = {name for name, outcome in self.outcomes.items() if outcome.state in (State.BUILT, State.RESTORED)}
        self.outcomes |= {
            name: each for name, each in outcomes.items() if name not in made or each.state is not State.FRESH
        }

    @property
    def status(self) -> int:
        return int(any(outcome.state in (State.FAILED, State.SKIPPED) for outcome in self.outcomes.values()))


@contextlib.contextmanager
def joined_report(project: Project, settings: Mapping[str, Any]) -> Iterator[Rounds]:
    reporter = settings.get("reporter", "console")
    with output_stream(settings.get("outfile", sys.stdout)) as stream:
        rounds = Rounds(stream)
        if reporter == "json":
            rounds.stream = documents = io.StringIO()
            try:
                yield rounds
            finally:
                stream.write(_joined_documents(documents.getvalue()))
        elif reporter == "console" and (span := progress_span(project.variables)):
            rounds.stream = events = _JoinedEvents(stream, rounds)
            try:
                yield rounds
            except BaseException:
                events.end(ok=False)
                raise
            summary = Summary.of(project.paths, rounds.outcomes, events.last_end.get("on_demand", ()))
            verdict = {"ok": False} if rounds.status else {"ok": True, "fraction": span[1]}
            events.end(**verdict, **dataclasses.asdict(summary))
        else:
            yield rounds


def _joined_documents(text: str) -> str:
    documents, tasks = [], dict[str, Any]()
    while text:
        document, end = json.JSONDecoder().raw_decode(text)
        documents.append(document)
        text = text[end:]
    for task in (task for document in documents for task in document["tasks"]):
        if (tasks.get(task["name"], task)["result"], task["result"]) != ("success", "up-to-date"):
            tasks[task["name"]] = task
    logs = {key: "".join(document[key] for document in documents) for key in ("out", "err")}
    return json.dumps({"tasks": list(tasks.values()), **logs}) if documents else ""


class _JoinedEvents(io.StringIO):
    """Passes each event on when it is flushed, but only the first `begin`, and no `end` until all rounds are over."""

    def __init__(self, stream: TextIO, rounds: Rounds) -> None:
        super().__init__()
        self._stream, self._rounds = stream, rounds
        self._fraction, self._has_begun = 0.0, False
        self.last_end: dict[str, Any] = {}

    def flush(self) -> None:
        lines = self.getvalue().splitlines()
        self.seek(0)
        self.truncate()
        for event in map(json.loads, lines):
            if event["event"] == "end":
                self.last_end = event
            elif event["event"] != "begin":
                self._print(event)
            elif not self._has_begun:
                self._has_begun = True
                self._print(event | {"steps": self._rounds.steps or event["steps"]})

    def end(self, **content: Any) -> None:
        if self.last_end:
            self._print(self.last_end | {"fraction": self._fraction} | content)

    def _print(self, event: dict[str, Any]) -> None:
        self._fraction = max(self._fraction, event["fraction"])
        print(json.dumps(event | {"fraction": self._fraction}), file=self._stream, flush=True)
