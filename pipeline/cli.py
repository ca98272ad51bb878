"""The `modelkiln` program."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

from modelkiln_runtime.errors import KilnError
from pipeline.commands.parser import Parser, enter_directory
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
        return _dispatch(enter_directory(sys.argv[1:] if arguments is None else arguments))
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


def _dispatch(words: list[str]) -> int:
    first = next((word for word in words if "=" not in word), "")
    if first in UNUSED:
        raise KilnError(f"modelkiln has no use for doit's `{first}`: {UNUSED[first]}")
    name = first if first in COMMANDS else "run"
    if name == first:
        words.remove(name)
    elif {"-h", "--help"} & set(words):
        name, words = "help", []
    if name == "run" and "--dry-run" in words:
        name, words = "dry-run", [word for word in words if word != "--dry-run"]
    return Parser(name).run(words)
