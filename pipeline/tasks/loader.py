"""Steps as doit's tasks."""

import getopt
from collections.abc import Callable, Sequence
from typing import Any

from doit.action import BaseAction
from doit.cmd_base import TaskLoader2
from doit.cmdparse import CmdParseError
from doit.exceptions import TaskFailed
from doit.task import Task

from modelkiln_runtime.errors import KilnError
from pipeline.execute.outcome import Outcome, State
from pipeline.plan.step import Step
from pipeline.text import suggest

# No file_dep anywhere and no database on disk: doit's own check misses too much, and forgets a run that is killed.
NO_DATABASE = {"backend": "sqlite3", "dep_file": ":memory:"}


class Loader(TaskLoader2):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tasks: list[Task] = []

    def load_doit_config(self) -> dict[str, Any]:
        return NO_DATABASE

    def load_tasks(self, cmd: object, pos_args: object) -> list[Task]:
        return self.tasks


class StepAction(BaseAction):  # type: ignore[misc]
    """doit's Python actions swap `sys.stdout`, which corrupts it under threads."""

    out = err = result = None

    def __init__(self, step: Step, update: Callable[[Step], Outcome]) -> None:
        self._step, self._update = step, update
        self.values: dict[str, Any] = {}

    def execute(self, out: object = None, err: object = None) -> TaskFailed | None:
        outcome = self._update(self._step)
        return TaskFailed(outcome.cause or "not run") if outcome.state in (State.FAILED, State.SKIPPED) else None


def parse(command: Any, arguments: Sequence[str]) -> tuple[Any, list[str]]:
    """As the doit command's own parser does, but options may also follow task names."""
    parser = command.cmdparser
    try:
        options, names = getopt.gnu_getopt(list(arguments), parser.get_short(), parser.get_long())
        params, _ = parser.parse([word for pair in options for word in pair if word])
    except (getopt.GetoptError, CmdParseError) as error:
        unknown = getattr(error, "opt", None) if "not recognized" in str(error) else None
        hint = (
            suggest(f"--{unknown}", (f"--{name.rstrip('=')}" for name in parser.get_long()))
            if unknown
            else "see --help"
        )
        raise KilnError(f"{' '.join(str(error).split())}: {hint}") from None
    return params, names
