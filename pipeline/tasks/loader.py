"""Steps as doit's tasks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from doit.action import BaseAction
from doit.cmd_base import TaskLoader2
from doit.cmdparse import CmdOption, CmdParse
from doit.exceptions import TaskFailed
from doit.task import Task

from pipeline.execute.outcome import Outcome, State
from pipeline.plan.step import Step

# Steps have no file_dep and no database on disk: doit's own check misses too much, and forgets a run that is killed.
NO_DATABASE = {"backend": "sqlite3", "dep_file": ":memory:"}


class Loader(TaskLoader2):  # type: ignore[misc]
    def __init__(self, tasks: Sequence[Task] = (), config: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.tasks, self._config = list(tasks), dict(config or {})

    def load_doit_config(self) -> dict[str, Any]:
        return self._config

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


def params_of(command: Any, settings: Mapping[str, Any], config: Mapping[str, Any] | None = None) -> Any:
    """What one of doit's commands is executed with: these settings, then those of its files, then its defaults.

    It needs only the command's class. To make an instance, doit searches every installed package for plugins.
    """
    parser = CmdParse([CmdOption(option) for option in (*command.base_options, *command.cmd_options)])
    for section in ("GLOBAL", command.get_name()):
        parser.overwrite_defaults((config or {}).get(section, {}))
    params, _ = parser.parse([])
    for name, value in settings.items():
        params[name] = value  # not update(): doit notes what was set, and lets no configuration override it
    return params
