"""Reads the user's dodo.py: its own tasks, its configuration, and the words of a command line that are meant for it."""

import argparse
import contextlib
import fnmatch
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from doit import doit_cmd
from doit.cmd_base import ModuleTaskLoader
from doit.cmd_run import Run
from doit.cmdparse import CmdOption, CmdParseError
from doit.exceptions import InvalidCommand, InvalidDodoFile, InvalidTask
from doit.task import Task

from modelkiln import packages
from modelkiln_runtime.errors import KilnError
from pipeline.tasks.loader import params_of
from pipeline.variables import MEANINGS, assignment


class _Variables(dict[str, str]):
    """Serves doit's `get_var`, and notes what it was asked for."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(filter(None, map(assignment, words)))
        self.asked: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return super().get(name, default)


class Dodo:
    def __init__(self, path: Path, words: Sequence[str], commands: Collection[str], will_run: bool) -> None:
        """`words` are the command line's. No task may have the name of one of `commands`."""
        self._path = path
        self._variables = doit_cmd._CMDLINE_VARS = _Variables(words)
        self.config = doit_cmd.DoitMain().config  # it comes from doit.cfg and pyproject.toml
        with self.running(), contextlib.redirect_stdout(sys.stderr):  # what it prints must not spoil a command's JSON
            loader = ModuleTaskLoader(_imported(path) or _import(path))
            loader.config, loader.cmd_names = self.config, commands
            self.doit_config: dict[str, Any] = loader.load_doit_config()
            arguments = [word for word in words if will_run and word and not assignment(word)]
            made = loader.load_tasks(argparse.Namespace(execute_tasks=will_run), arguments)
        self.tasks: dict[str, Task] = {task.name: task for task in made}
        self.makers = {target: task.name for task in made for target in task.targets}
        self._delayed = [task for task in made if task.loader]
        if len(made) > len(self.tasks):
            twice = next(task.name for task in made if task is not self.tasks[task.name])
            raise KilnError(f"{path.name} has two tasks called {twice}: rename one")

    @classmethod
    def find(cls, name: str, words: Sequence[str], commands: Collection[str], will_run: bool = False) -> Self | None:
        """Returns None unless the file hands over. Any other dodo.py has nothing to do with us, and is never run."""
        path = Path(name).absolute()
        if path.is_file() and (_imported(path) or b"hand_over" in path.read_bytes()):
            return cls(path, words, commands, will_run)
        return None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds all that may call the user's code."""
        try:
            with packages.users_code(str(self._path.parent)):
                yield
        except (CmdParseError, InvalidCommand, InvalidDodoFile, InvalidTask) as error:
            text = re.sub(r" \(parsing options: .*", "", " ".join(str(error).split()))
            raise KilnError(f"{self._path.name}: {text}") from None

    def settings(self) -> dict[str, Any]:
        """The settings of doit's `run`, as its configuration files and DOIT_CONFIG leave them."""
        with self.running():
            return {**params_of(Run, {}, self.config), **self.doit_config}

    def default_tasks(self) -> list[str]:
        return list(self.doit_config.get("default_tasks") or ())

    def print_help(self, name: str) -> None:
        task = self.tasks[name]
        options = (CmdOption(option) for option in (*task.creator_params, *task.params))
        print(f"{name}  {task.doc}", *(line for option in options for line in option.help_doc()), sep="\n")

    def named_by(self, word: str) -> list[str]:
        """What doit can make of a word among the user's tasks: a name, a target, or the matches of a pattern."""
        if "*" in word:
            return fnmatch.filter(self.tasks, word)
        if word in self.tasks:
            return [word]
        if word in self.makers:
            return [self.makers[word]]
        return [word] if any(_may_create(task, word) for task in self._delayed) else []

    def share_out(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """The words for our parser, and those after a task with arguments: as in doit, all of them are its own."""
        remaining = self.without_its_variables(words)
        for index, word in enumerate(remaining, 1):
            if (task := self.tasks.get(word)) and (task.params or task.creator_params or task.pos_arg):
                after = remaining[index:]
                return [*remaining[:index], *filter(assignment, after)], [
                    each for each in after if not assignment(each)
                ]
        return remaining, []

    def without_its_variables(self, words: Sequence[str]) -> list[str]:
        return [word for word in words if not self._is_its_variable(word)]

    def _is_its_variable(self, word: str) -> bool:
        """Whether dodo.py has asked for the variable, or spells its name for an action that asks later."""
        if not (variable := assignment(word)) or (name := variable[0]) in MEANINGS:
            return False
        return name in self._variables.asked or bool(re.search(f"['\"]{name}['\"]".encode(), self._path.read_bytes()))


def _may_create(task: Task, word: str) -> bool:
    """Whether a task under doit's `create_after` may turn out to make this task or file."""
    pattern = task.loader.target_regex
    return word.startswith(f"{task.name}:") or bool(pattern and re.match(pattern, word))


def _imported(path: Path) -> ModuleType | None:
    """The file's module, if doit has run it already."""
    module = sys.modules.get(path.stem)
    file = getattr(module, "__file__", None)
    return module if file and os.path.realpath(file) == os.path.realpath(path) else None


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_loader(path.stem, SourceFileLoader(path.stem, str(path)))
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
