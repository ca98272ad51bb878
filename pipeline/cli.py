"""The `modelkiln` program."""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from modelkiln_runtime.errors import KilnError
from pipeline.commands.table import COMMANDS, UNUSED

FAILED, REFUSED, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    gc.set_threshold(100_000)  # a plan is many small objects, and next to none of them are garbage
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, signal.default_int_handler)
    if sys.stdout is None:  # it was closed, as a daemon may leave it
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # no name or arrow is worth failing a build for
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except KilnError as error:
        print(f"error: {error}", file=sys.stderr)
        return REFUSED
    except BrokenPipeError:  # whoever read the output has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        print(f"error: {error.filename or 'the system'}: {error.strerror}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED


def _dispatch(arguments: list[str]) -> int:
    first = next((argument for argument in arguments if "=" not in argument), "")
    if first in UNUSED:
        raise KilnError(f"modelkiln has no use for doit's `{first}`: {UNUSED[first]}")
    name = first if first in COMMANDS else "run"
    if name == first:
        arguments.remove(name)
    if name == "run" and {"-h", "--help"} & set(arguments):
        name, arguments = "help", []
    if name == "run" and "--dry-run" in arguments:
        name, arguments = "dry-run", [argument for argument in arguments if argument != "--dry-run"]
    module, function = COMMANDS[name].module.split(":")
    return int(getattr(importlib.import_module(f"pipeline.{module}"), function)(arguments))
