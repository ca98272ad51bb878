"""Makes `doit` the same program as `modelkiln`."""

import sys
from typing import NoReturn

from pipeline import cli

_PLACES = {"-f": 2, "--file": 2, "-d": 2, "--dir": 2, "-k": 1, "--seek-file": 1}  # and how many words each takes


def hand_over() -> NoReturn:
    """For a dodo.py to call. doit has by then changed into the folder that its leading options name."""
    sys.exit(cli.main(own_arguments()))


def own_arguments() -> list[str]:
    arguments = sys.argv[1:]
    while arguments and (option := arguments[0].partition("="))[0] in _PLACES:
        arguments = arguments[1 if option[1] else _PLACES[option[0]] :]
    return arguments
