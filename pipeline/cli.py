"""The `modelkiln` program."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

from modelkiln_runtime.errors import KilnError
from pipeline.commands.parser import CommandParser, enter_directory
from pipeline.commands.table import COMMANDS, DODO, FOR_USERS_TASKS
from pipeline.commands.users_tasks import find_dodo
from pipeline.variables import assignment, read_variables

FAILED, REFUSED, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None, dodo: str | None = DODO) -> int:
    """Runs a command line and returns its exit status. `dodo` is the file that may hold the user's own tasks."""
    gc.set_threshold(100_000)  # a plan is many small objects that stay alive, so collecting often is wasted
    atexit.register(gc.freeze)  # this spares the collector's last search, when Python exits
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so
            signal.signal(number, signal.default_int_handler)
    if sys.stdout is None:  # it was closed, as a daemon may leave it
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a character that cannot be printed must not fail a build
    try:
        given = list(sys.argv[1:] if arguments is None else arguments)
        words = enter_directory(given)
        if words == ["--version"]:
            return _print_versions()
        return _dispatch(words, dodo if words == given else DODO)
    except KilnError as error:
        print(f"error: {error}", file=sys.stderr)
        return REFUSED
    except BrokenPipeError:  # the reader of our output, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        print(f"error: {error.filename or 'the system'}: {error.strerror}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED


def _print_versions() -> int:
    from importlib import metadata  # it is slow to import

    for package in ("modelkiln", "tinygrad"):
        try:
            print(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            print(package, "is not installed")
    return 0


def _dispatch(words: list[str], dodo_file: str | None) -> int:
    first = next((word for word in words if "=" not in word), "")
    name = first if first in (*COMMANDS, *FOR_USERS_TASKS) else "run"
    if name == first:
        words.remove(name)
    elif {"-h", "--help"} & set(words):
        name, words = "help", []
    if name in FOR_USERS_TASKS:
        return _leave_to_doit(name, words, dodo_file)
    dodo = find_dodo(dodo_file, words, will_run=name == "run") if COMMANDS[name].load().takes_tasks else None
    task_words: list[str] = []
    if dodo:
        words, task_words = dodo.share_out(words) if name == "run" else (dodo.without_its_variables(words), [])
    if name == "run" and "--dry-run" in words:
        name, words = "dry-run", [word for word in words if word != "--dry-run"]
    parser = CommandParser(name)
    parser.set_defaults(dodo=dodo, task_words=task_words)
    return parser.run(words)


def _leave_to_doit(name: str, words: list[str], dodo_file: str | None) -> int:
    dodo = find_dodo(dodo_file, words)
    others = [word for word in words if not assignment(word)]
    if not dodo or not dodo.tasks or not all(word.startswith("-") or dodo.named_by(word) for word in others):
        raise KilnError(f"doit's `{name}` is only for the tasks of your dodo.py: {FOR_USERS_TASKS[name]}")
    from pipeline.tasks.users import UserTasks  # doit is slow to import

    return UserTasks(dodo, read_variables(dodo.without_its_variables(words))).execute(name, others)
