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
    while True:
        with open(path, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:  # or it was tidied away meanwhile, and another may hold a new one
                yield
                return


@contextmanager
def if_free(path: str) -> Iterator[None]:
    """Holds a lock so that its file may be removed. Raises OSError if it is taken or gone."""
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.fstat(file.fileno()).st_nlink:
            raise FileNotFoundError(path)
        yield
