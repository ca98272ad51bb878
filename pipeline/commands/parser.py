"""How a command declares its arguments, and the one parser that reads them. Help and completion read them too."""

import argparse
import itertools
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from modelkiln_runtime.errors import KilnError
from pipeline.commands.table import COMMANDS
from pipeline.text import suggest
from pipeline.variables import MEANINGS, assignment, read_variables

Options = argparse.Namespace  # a command's arguments by name, its `variables`, and if it takes tasks, the `dodo`


class UsageError(KilnError):
    """The arguments make no sense together. The parser adds a pointer to the command's help."""


class CommandArgument:
    """Takes what argparse's `add_argument` takes."""

    def __init__(self, *names: str, **settings: Any) -> None:
        self.names, self.settings = names, settings


def flag(*names: str, help: str, **settings: Any) -> CommandArgument:
    return CommandArgument(*names, action="store_true", help=help, **settings)


def tasks(default: str = "every release") -> CommandArgument:
    return CommandArgument("tasks", nargs="*", metavar="TASK", help=f"tasks, groups or patterns (default: {default})")


JSON = flag("--json", help="print JSON")
DIRECTORY = CommandArgument("-C", metavar="DIR", help="run as if started there")  # see enter_directory
ALL_VARIABLES = tuple(MEANINGS)


@dataclass(frozen=True)
class Command:
    run: Callable[[Options], int]  # returns the exit status
    arguments: tuple[CommandArgument, ...]
    variables: Collection[str]  # if this is empty, a word such as `a=b` is an ordinary argument
    takes_any_flag: bool  # if so, undeclared flags are collected in `options.undeclared`

    @property
    def takes_tasks(self) -> bool:
        return any(argument.names == ("tasks",) for argument in self.arguments)

    @property
    def flags(self) -> list[str]:
        """The flags that the command's help shows."""
        shown = [each for each in (*self.arguments, DIRECTORY) if each.settings.get("help") != argparse.SUPPRESS]
        return [*(name for each in shown for name in each.names if name.startswith("-")), "-h", "--help"]

    def awaiting(self, word: str) -> CommandArgument | None:
        """Returns the option that this word names, if that option takes the next word as its value."""
        named = (each for each in self.arguments if word.startswith("-") and word in each.names)
        return next((each for each in named if each.settings.get("action") not in ("store_true", "store_false")), None)


def command(
    *arguments: CommandArgument, variables: Collection[str] = (), takes_any_flag: bool = False
) -> Callable[[Callable[[Options], int]], Command]:
    """Makes a function a command. It also needs a row in table.py."""
    return lambda run: Command(run, arguments, variables, takes_any_flag)


def enter_directory(words: Sequence[str]) -> list[str]:
    """Follows each `-C DIR`, before anything else is read from the folder. Returns the other words."""
    others, remaining = [], iter(words)
    for word in remaining:
        if word == "--":
            others += [word, *remaining]
        elif not word.startswith("-C"):
            others.append(word)
        elif not (folder := word[2:] or next(remaining, "")):
            raise KilnError("-C takes a folder")
        else:
            try:
                os.chdir(folder)
            except OSError as error:
                raise KilnError(f"cannot run in {folder}: {error.strerror}") from None
            os.environ["PWD"] = os.getcwd()
    return others


class CommandParser(argparse.ArgumentParser):
    def __init__(self, name: str) -> None:
        row = COMMANDS[name]
        self.command: Command = row.load()
        taken = f"variables: {' '.join(f'{each}=' for each in self.command.variables)}\n"
        super().__init__(
            f"modelkiln {name}",
            description=row.purpose,
            epilog=f"{taken if self.command.variables else ''}example: modelkiln {row.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=not self.command.takes_any_flag,
        )
        for argument in (*self.command.arguments, DIRECTORY):
            self.add_argument(*argument.names, **argument.settings)

    def run(self, words: Sequence[str]) -> int:
        try:
            return self.command.run(self.options(words))
        except UsageError as error:
            raise KilnError(f"{error}: see `{self.prog} --help`") from None

    def options(self, words: Sequence[str]) -> Options:
        """Flags, variables and other arguments may come in any order."""
        assignments: list[str] = []
        others: list[str] = []
        for earlier, word in itertools.pairwise(["", *words]):
            (assignments if self._is_variable(word) and not self.command.awaiting(earlier) else others).append(word)
        # The second would drop a "--".
        parse = self.parse_known_args if "--" in others else self.parse_known_intermixed_args
        options, undeclared = parse(others)
        if undeclared and not self.command.takes_any_flag:
            word = next((word for word in undeclared if word.startswith("-")), undeclared[0])
            if unknown := re.match(r"--[^\s=]+", word):
                raise KilnError(f"there is no option {unknown[0]}: {suggest(unknown[0], self.command.flags)}")
            self.error(f"unrecognized argument {word}")
        options.variables, options.undeclared = read_variables(assignments, self.command.variables), undeclared
        return options

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def _is_variable(self, word: str) -> bool:
        if not self.command.variables or not assignment(word):
            return False
        return self.command.takes_tasks or not os.path.exists(word)  # a picture may be called frame=1.png
