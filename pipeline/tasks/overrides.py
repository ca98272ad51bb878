"""Stand-ins for doit's own commands, whose parsers would refuse our options before dodo.py is loaded.

pyproject.toml and the doit.cfg that `init` writes name one for each, as `pipeline.tasks.overrides:<command>`.
"""

import os
import sys
from typing import NoReturn

from doit.cmd_base import Command

from pipeline.commands.table import COMMANDS, OVERRIDDEN, UNUSED
from pipeline.tasks.handover import own_arguments


class Override(Command):  # type: ignore[misc]
    def parse_execute(self, in_args: list[str]) -> NoReturn:
        dodo = os.path.abspath(self.opt_vals.get("dodoFile") or "dodo.py")
        if not os.path.isfile(dodo):
            sys.exit(f"error: there is no {dodo}: run `modelkiln` instead of `doit`")
        os.chdir(self.opt_vals.get("cwdPath") or os.path.dirname(dodo))
        # A new process, so that the code is this checkout's even where another copy of it is installed.
        os.execv(sys.executable, [sys.executable, dodo, *own_arguments()])


def __getattr__(name: str) -> type[Override]:
    if name not in OVERRIDDEN:
        raise AttributeError(name)
    purpose = "not used here" if name in UNUSED else COMMANDS[name].purpose
    if name == max(OVERRIDDEN):  # `doit --help` lists only what is registered, so its last row brings the others
        others = [other for other in COMMANDS if other not in (*OVERRIDDEN, "run")]
        purpose += "".join(f"\n  doit {other:16}  {COMMANDS[other].purpose}" for other in others)
    return type(name, (Override,), {"name": name, "doc_purpose": purpose})
