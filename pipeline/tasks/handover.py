"""Makes `doit` the same program as `modelkiln`."""

import os
import sys
from typing import NoReturn

from doit.cmd_base import Command

from pipeline import cli

_PLACES = {"-f": 2, "--file": 2, "-d": 2, "--dir": 2, "-k": 1, "--seek-file": 1}  # and how many words each takes


def hand_over() -> NoReturn:
    """For a dodo.py to call. doit has by then changed into the folder that its leading options name."""
    arguments = sys.argv[1:]
    while arguments and (option := arguments[0].partition("="))[0] in _PLACES:
        arguments = arguments[1 if option[1] else _PLACES[option[0]] :]
    sys.exit(cli.main(arguments))


class Override(Command):  # type: ignore[misc]
    """Stands in for those of doit's commands whose parsers would refuse our options before dodo.py is loaded."""

    doc_purpose = "see `doit help`"

    def parse_execute(self, in_args: list[str]) -> NoReturn:
        # A new process, so that the code is this checkout's even where another copy of it is installed.
        os.execv(sys.executable, [sys.executable, "dodo.py", *sys.argv[1:]])
