"""Lets commands find and run the user's own doit tasks. doit is imported only if there is a dodo.py."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from modelkiln_runtime.errors import KilnError
from pipeline.commands.parser import Options
from pipeline.commands.table import COMMANDS, FOR_USERS_TASKS

if TYPE_CHECKING:
    from pipeline.tasks.dodo import Dodo
    from pipeline.tasks.users import UserTasks


def find_dodo(file: str | None, words: Sequence[str], will_run: bool = False) -> "Dodo | None":
    if not file or not os.path.isfile(file):
        return None
    from pipeline.tasks.dodo import Dodo

    return Dodo.find(file, words, (*COMMANDS, *FOR_USERS_TASKS), will_run)


def users_tasks(options: Options, words: Sequence[str]) -> "UserTasks | None":
    """Returns the user's tasks, or None if no word names one of them."""
    if not options.dodo or not any(map(options.dodo.named_by, words)):
        return None
    from pipeline.tasks.users import UserTasks

    return UserTasks(options.dodo, options.variables)


def chosen_words(options: Options) -> list[str]:
    """The tasks on the command line, or else the `default_tasks` of the dodo.py."""
    return list(options.tasks or (options.dodo.default_tasks() if options.dodo else ()))


def chosen_steps(options: Options, words: Sequence[str]) -> list[str]:
    """Replaces each of the user's tasks with the steps that it needs, for a command that knows only steps."""
    if not (users := users_tasks(options, words)):
        return list(words)
    if not (ours := users.ours_behind(words)):
        raise KilnError(f"{words[0]} is a task of your dodo.py that needs no step: see `modelkiln info {words[0]}`")
    return ours
