"""Has other cores work through a list from its end, while a stage works through it from the start."""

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
_MOST_FORKS = 4  # each comes to hold its own copy of much of the stage's memory
_ITEMS_FOR_A_FORK = 8
_NICENESS = 10  # so that they yield to other steps


@contextmanager
def working_ahead(items: Sequence[T], work: Callable[[T], object]) -> Iterator[None]:
    """Forks call `work`, which must leave its result in a file. Nobody waits for them, and their failures are lost."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    forks = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as claims:
        try:
            with suppress(OSError):  # out of processes or memory
                for _ in range(min(cores - 1, len(items) // _ITEMS_FOR_A_FORK, _MOST_FORKS)):
                    forks.append(os.fork() or _work_backwards(items, work, Path(claims)))
            yield
        finally:
            for pid in forks:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _work_backwards(items: Sequence[T], work: Callable[[T], object], claims: Path) -> NoReturn:
    try:
        channel.connect(None)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the worker learns of the stage's end from a pipe that closes
        os.nice(_NICENESS)
        for index in reversed(range(len(items))):
            with suppress(FileExistsError):
                (claims / str(index)).mkdir()
                work(items[index])
    finally:
        os._exit(0)
