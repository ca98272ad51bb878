"""Stand-ins for doit's own commands, whose parsers would refuse our options before dodo.py is loaded.

pyproject.toml and the doit.cfg that `init` writes name one for each, as `modelkiln.overrides:<command>`.
"""

import sys
from typing import Any

from doit.cmd_base import Command
from doit.exceptions import InvalidDodoFile

import modelkiln
from modelkiln import OVERRIDDEN, packages


class _Purpose:
    """A command's line in `doit --help`, looked up only when that is printed."""

    def __get__(self, instance: object, owner: type["Override"]) -> str:
        packages.take_ours()
        from pipeline.commands.table import COMMANDS

        purpose = COMMANDS[owner.name].purpose if owner.name in COMMANDS else "only for the tasks of dodo.py"
        if owner.name == max(OVERRIDDEN):  # doit lists only what is registered, so its last row brings the others
            others = {name: row for name, row in COMMANDS.items() if name not in OVERRIDDEN}
            purpose += "".join(f"\n  doit {name:16}  {row.purpose}" for name, row in others.items())
        return purpose


class Override(Command):  # type: ignore[misc]
    name: str
    doc_purpose = _Purpose()

    def __init__(self, task_loader: Any, **settings: Any) -> None:
        super().__init__(**settings)
        self._loader, self.cmd_options = task_loader, task_loader.cmd_options

    def parse_execute(self, in_args: list[str]) -> None:
        places, others = modelkiln.split_places(sys.argv[1:])
        if not places and any(word.startswith("-C") for word in others):  # the dodo.py here is not the one meant
            sys.exit(modelkiln.main(others))
        try:
            self._loader.setup(self.cmdparser.parse(places)[0])  # doit finds the dodo.py, which hands over
        except InvalidDodoFile:
            sys.exit("error: there is no dodo.py: name one with -f, or run `modelkiln` instead of `doit`")
        sys.exit("error: dodo.py does not call hand_over(): add that, or take modelkiln's commands out of doit.cfg")


def __getattr__(name: str) -> type[Override]:
    if name not in OVERRIDDEN:
        raise AttributeError(name)
    return type(name, (Override,), {"name": name})
