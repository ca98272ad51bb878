"""Lets child processes on idle cores work through a stage's list alongside it."""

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
from stages.protocol.machine import cores

T = TypeVar("T")
_MOST_CHILDREN = 12  # each ends up with its own copy of much of the stage's memory
_ITEMS_PER_CHILD = 4
_NICENESS = 10  # so that they yield to other steps


@contextmanager
def working_ahead(
    items: Sequence[T], work: Callable[[T], object], items_per_child: int = _ITEMS_PER_CHILD
) -> Iterator[Iterator[T]]:
    """Child processes call `work`, which must leave its result in a file. Their failures are ignored.

    So the stage must still handle every item. This yields them all, and those that a child has taken come last.
    """
    spare = cores() - 1 if sys.platform == "linux" else 0
    children = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as claims:
        try:
            with suppress(OSError):  # out of processes or memory
                for _ in range(min(spare, len(items) // items_per_child, _MOST_CHILDREN)):
                    children.append(os.fork() or _work_in_child(items, work, Path(claims)))
            yield _unclaimed_first(items, Path(claims))
        finally:
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            for pid in children:
                os.waitpid(pid, 0)


def _claim(claim: Path) -> bool:
    with suppress(FileExistsError):
        claim.mkdir()
        return True
    return False


def _unclaimed_first(items: Sequence[T], claims: Path) -> Iterator[T]:
    taken = []
    for index, item in enumerate(items):
        if _claim(claims / str(index)):
            yield item
        else:
            taken.append(item)
    yield from taken


def _work_in_child(items: Sequence[T], work: Callable[[T], object], claims: Path) -> NoReturn:
    try:
        gc.freeze()  # a child must not free the stage's memory on a device
        channel.connect(None)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # its compiler logs a fatal error when it is killed
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # an open pipe would hide the stage's end from the fork server
        os.nice(_NICENESS)
        for index, item in enumerate(items):
            if _claim(claims / str(index)):
                work(item)
    finally:
        os._exit(0)
