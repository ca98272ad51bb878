"""Has other cores help a stage through a list."""

import gc
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn, TypeVar

from stages.process.channel import channel

T = TypeVar("T")
_MOST_FORKS = 12  # each comes to hold its own copy of much of the stage's memory
_ITEMS_FOR_A_FORK = 4
_NICENESS = 10  # so that they yield to other steps


@contextmanager
def working_ahead(
    items: Sequence[T], work: Callable[[T], object], for_a_fork: int = _ITEMS_FOR_A_FORK
) -> Iterator[Iterator[T]]:
    """Forks call `work`, which must leave its result in a file. Nobody waits for them, and their failures are lost.

    So the stage must still see to every item. It is given them, with those that a fork has taken last.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    forks = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as claims:
        try:
            with suppress(OSError):  # out of processes or memory
                for _ in range(min(cores - 1, len(items) // for_a_fork, _MOST_FORKS)):
                    forks.append(os.fork() or _help(items, work, Path(claims)))
            yield _untaken_first(items, Path(claims))
        finally:
            for pid in forks:
                os.kill(pid, signal.SIGKILL)
            for pid in forks:
                os.waitpid(pid, 0)


def _take(claim: Path) -> bool:
    with suppress(FileExistsError):
        claim.mkdir()
        return True
    return False


def _untaken_first(items: Sequence[T], claims: Path) -> Iterator[T]:
    taken = []
    for index, item in enumerate(items):
        if _take(claims / str(index)):
            yield item
        else:
            taken.append(item)
    yield from taken


def _help(items: Sequence[T], work: Callable[[T], object], claims: Path) -> NoReturn:
    try:
        gc.freeze()  # what the stage holds on a device is not for a fork to free
        channel.connect(None)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # or its compiler would log a fatal error once it is killed
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the worker learns of the stage's end from a pipe that closes
        os.nice(_NICENESS)
        for index, item in enumerate(items):
            if _take(claims / str(index)):
                work(item)
    finally:
        os._exit(0)
