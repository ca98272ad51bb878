"""The user's own tasks, which plain doit runs, with its own database, reporter and options.

To doit, each of our names is a task that starts a build in a new process. So a build keeps its own scheduling and
display, comes at its turn among the user's tasks, and shares no module, lock or output stream with them.
"""

import fnmatch
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from doit.action import BaseAction
from doit.doit_cmd import DoitMain
from doit.exceptions import TaskFailed
from doit.task import Task

from modelkiln import packages
from modelkiln_runtime.errors import KilnError
from pipeline.plan.plan import Plan, merged
from pipeline.project import projects
from pipeline.registry.load import NAME, load
from pipeline.tasks.dodo import Dodo
from pipeline.tasks.loader import Loader, params_of
from pipeline.variables import Variables

# The build runs this very copy of the code, and does not read the dodo.py.
_BUILD = "import sys; sys.path.insert(0, sys.argv[1]); import modelkiln; del sys.path[0]; "
_BUILD += "sys.exit(modelkiln.main(sys.argv[2:], dodo=None))"
_COMMANDS = {command.get_name(): command for command in DoitMain.DOIT_CMDS}


class UserTasks:
    def __init__(self, dodo: Dodo, variables: Variables) -> None:
        self._dodo, self._variables, self._folder = dodo, variables, os.getcwd()
        plans = []
        for project in projects(load(Path.cwd()), variables) if os.path.exists(NAME) else ():  # a task may write it
            with project:
                plans.append(project.plan)
        self._plan = merged(plans or [Plan({}, {}, frozenset())])
        self._names = dict.fromkeys([*self._plan.groups(), *self._plan.steps])
        if taken := next((name for name in dodo.tasks if name in self._names), None):
            raise KilnError(f"dodo.py has a task {taken}, and so has modelkiln: rename yours")
        steps = [step for plan in plans for step in plan.steps.values() if not step.on_request]
        makers = {path: step.name for step in steps for path in step.outputs.values()}
        self._needs = {name: list(self._needs_of(task, makers)) for name, task in dodo.tasks.items()}

    def divide(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """The user's tasks that these words name, and the words that name ours."""
        names = list(self._expanded(words))
        return [name for name in names if self._is_users(name)], [name for name in names if not self._is_users(name)]

    def ours_behind(self, words: Sequence[str]) -> list[str]:
        """Those of our names that are among these words, or that the user's tasks among them need."""
        seen, waiting = {}, [(name, "") for name in self._expanded(words)]
        for name, needed_by in waiting:  # the loop adds to this list
            if name not in seen:
                seen[name] = needed_by
                task = self._dodo.tasks.get(name)
                waiting += [(need, name) for need in (*self._needs[name], *task.setup_tasks)] if task else []
        ours = {name: needed_by for name, needed_by in seen.items() if not self._is_users(name)}
        for name, needed_by in ours.items():
            if name not in self._names and os.path.exists(NAME):
                self._check(name, needed_by)
        return list(ours)

    def run(self, words: Sequence[str], task_words: Sequence[str], settings: Mapping[str, Any]) -> int:
        """`task_words` follow the last of `words`, and go to doit as they are."""
        self.ours_behind(words)  # a misspelt name stops the run before anything has been done
        chosen = self._dodo.settings() | dict(settings)
        flags = [f"-n{chosen['num_process']}", *["-c"] * chosen["continue"], *["-a"] * chosen["always"]]
        flags += ["-s"] * chosen["single"]
        as_json = self._variables.progress == "json" or self._variables.progress_range is not None
        if as_json and "outfile" not in settings:  # those lines have the standard output to themselves
            settings = {**settings, "outfile": sys.stderr}
        builds = _Builds([*flags, *_as_words(self._variables)], self._folder, quiet=chosen["reporter"] == "json")
        if not (kept := self._within_shard(words)):
            return 0
        selection = [*self._joined(kept, builds), *(task_words if kept[-1] == words[-1] else ())]
        return min(self._execute("run", selection, settings, builds), 1)  # doit's 2 would mean a refused command

    def execute(self, name: str, arguments: Sequence[str], settings: Mapping[str, Any] | None = None) -> int:
        """Runs any other command of doit's. Without `settings`, doit reads its options from the arguments."""
        return self._execute(name, arguments, settings, _Builds(_as_words(self._variables), self._folder))

    def _execute(self, name: str, words: Sequence[str], settings: Mapping[str, Any] | None, builds: "_Builds") -> int:
        for task in self._dodo.tasks.values():
            task.task_dep, task.wild_dep = self._joined(self._needs[task.name], builds), []
        for ours in self._names:  # for `setup`, and for the tasks that `create_after` has yet to make
            builds.task_for([ours])
        loader = Loader([*self._dodo.tasks.values(), *builds.tasks.values()], self._dodo.doit_config)
        with self._dodo.running():
            command = _COMMANDS[name](task_loader=loader, config=self._dodo.config, bin_name="doit")
            if settings is None:
                return int(command.parse_execute(list(words)) or 0)
            return int(command.execute(params_of(command, settings, self._dodo.config), list(words)) or 0)

    def _within_shard(self, words: Sequence[str]) -> list[str]:
        """Puts its needs in place of each task that needs a model of another shard, which this run will not build."""
        if not (shard := self._plan.shard):
            return list(words)
        whole, kept, seen, waiting = replace(self._plan, shard=None), [], set(), [*self._expanded(words)]
        while waiting:
            if (name := waiting.pop(0)) in seen:
                continue
            seen.add(name)
            ours = self.ours_behind([name]) if name in self._dodo.tasks else []
            steps = whole.select(ours, self._variables.all).steps if ours else []
            if lacking := next((step.model for step in steps if not shard.has(step.model)), None):
                print(f"skipped {name}: it needs {lacking}, which is in another shard", file=sys.stderr)
                waiting[:0] = self._needs[name]
            else:
                kept.append(name)
        return kept

    def _needs_of(self, task: Task, makers: Mapping[str, str]) -> Iterator[str]:
        yield from self._expanded([*task.task_dep, *task.wild_dep])
        for file in sorted(task.file_dep):  # a file of ours is brought up to date first, as any task's target is
            path = Path(os.path.abspath(file))
            yield from (makers[place] for place in map(str, (path, *path.parents)) if place in makers)
            yield from [self._dodo.makers[file]] if file in self._dodo.makers else []

    def _is_users(self, name: str) -> bool:
        return "*" not in name and bool(self._dodo.named_by(name))

    def _expanded(self, words: Sequence[str]) -> Iterator[str]:
        """A pattern stays one for our side, which knows what is on demand."""
        for word in words:
            named = self._dodo.named_by(word)
            if not named or ("*" in word and fnmatch.filter(self._names, word)):
                yield word
            yield from named

    def _joined(self, words: Sequence[str], builds: "_Builds") -> list[str]:
        """Our names that stand side by side become one build, so that their steps run in parallel."""
        joined: list[str] = []
        for is_users, group in itertools.groupby(dict.fromkeys(self._expanded(words)), self._is_users):
            names = list(group)
            joined += names if is_users else [builds.task_for(names)]
        return joined

    def _check(self, name: str, needed_by: str) -> None:
        try:
            self._plan.select([name], self._variables.all)
        except KilnError as error:
            raise KilnError(f"dodo.py: {needed_by} needs {name}, but {error}" if needed_by else str(error)) from None


class _Builds:
    """Makes the tasks that stand for our names."""

    def __init__(self, options: Sequence[str], folder: str, quiet: bool = False) -> None:
        self._command = [sys.executable, "-P", "-c", _BUILD, packages.ROOT, "run", *options]
        self._folder, self._quiet = folder, quiet
        self.tasks: dict[str, Task] = {}

    def task_for(self, names: Sequence[str]) -> str:
        title = " ".join(names)
        if (name := title.replace("*", "...")) not in self.tasks:  # doit would expand the pattern
            action = _BuildAction([*self._command, *names], self._folder, self._quiet)
            self.tasks[name] = Task(name, [action], title=lambda task: title)
        return name


class _BuildAction(BaseAction):  # type: ignore[misc]
    out = err = result = None

    def __init__(self, command: list[str], folder: str, quiet: bool) -> None:
        self._command, self._folder, self._quiet = command, folder, quiet
        self.values: dict[str, Any] = {}

    def execute(self, out: object = None, err: object = None) -> TaskFailed | None:
        sys.stdout.flush()
        with subprocess.Popen(self._command, cwd=self._folder, stdout=sys.__stderr__ if self._quiet else None) as build:
            try:
                status = build.wait()
            except KeyboardInterrupt:
                build.terminate()
                build.wait()
                raise
        return TaskFailed("the build failed: its cause is above") if status else None


def _as_words(variables: Variables) -> list[str]:
    values = msgspec.structs.asdict(variables).items()
    return [f"{name}={value}" for name, value in values if value != getattr(Variables(), name)]
