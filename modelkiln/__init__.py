"""The way in, for the `modelkiln` program and for a dodo.py.

Importing this imports nothing of `pipeline` or `stages`, for a project may have modules of its own by those names.
"""

import os
import sys
from collections.abc import Sequence
from types import FrameType

from modelkiln import packages

__all__ = ["hand_over", "main"]

# doit has commands of these names. See overrides.py.
OVERRIDDEN = (
    "run",
    "clean",
    "forget",
    "help",
    "info",
    "list",
    "tabcompletion",
    "ignore",
    "dumpdb",
    "reset-dep",
    "strace",
)
_PLACES = {"-f": 2, "--file": 2, "-d": 2, "--dir": 2, "-k": 1, "--seek-file": 1}  # and how many words each takes


def main(arguments: Sequence[str] | None = None, dodo: str | None = "dodo.py") -> int:
    """Runs a command line, by default the program's own, and returns the exit status."""
    packages.take_ours()
    from pipeline import cli

    return cli.main(arguments, dodo)


def hand_over() -> None:
    """Makes `doit` the same program as `modelkiln`. A dodo.py calls it anywhere, and may have tasks of its own."""
    if packages.users_code_is_running():  # modelkiln is the one that is reading the dodo.py
        return
    caller = sys._getframe(1)
    namespace = _imported_by_doit(caller)
    if namespace is None:  # as in `python dodo.py`
        sys.exit(main(dodo=caller.f_globals.get("__file__")))

    # The tasks below the call are not defined yet. doit asks for the module's names as soon as all of it has run.
    def take_over() -> None:
        del namespace["__dir__"]
        run_for_doit(str(namespace["__file__"]))

    namespace["__dir__"] = take_over


def run_for_doit(dodo: str) -> None:
    """Ends the process. doit has by now changed into the folder that its leading options name."""
    _, arguments = split_places(sys.argv[1:])
    if packages.is_another_checkout(os.path.dirname(dodo)):  # its code, and not the copy that is installed
        os.execv(sys.executable, [sys.executable, dodo, *arguments])
    sys.exit(main(arguments, dodo))


def split_places(words: list[str]) -> tuple[list[str], list[str]]:
    """doit's leading options, which say where the dodo.py is, and the rest of its command line."""
    count = 0
    while count < len(words) and (option := words[count].partition("="))[0] in _PLACES:
        count += 1 if option[1] else _PLACES[option[0]]
    return words[:count], words[count:]


def _imported_by_doit(frame: FrameType | None) -> dict[str, object] | None:
    """The namespace of the dodo.py that doit is importing, if it is."""
    module = None
    while frame:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("doit.loader", "get_module"):
            return module
        if frame.f_code.co_name == "<module>":
            module = frame.f_globals
        frame = frame.f_back
    return None
