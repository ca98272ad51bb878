"""Locks between processes and threads, which the system releases when their holder dies.

This is `flock` itself, because importing filelock takes a good part of a run with nothing to do.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def locked(path: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
