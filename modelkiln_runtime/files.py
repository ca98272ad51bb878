"""Hashing files, locking them, and putting them in place whole or not at all. It needs only the standard library."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def file_sha256(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_AT_FDCWD, _EXCHANGE = -100, 2  # the flag has the same value on Linux and on macOS


def write_atomically(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        remove(temporary)


def place(new: str, path: str) -> None:
    """Renames `new` to `path`. What was there is gone, or is left at or beside `new` for the caller to remove."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.lexists(path) and (os.path.isdir(path) or os.path.isdir(new)):
        if _exchange(new, path):
            return
        os.rename(path, f"{new}.old")  # on such a file system, there is an instant with neither
    os.replace(new, path)


def _exchange(first: str, second: str) -> bool:
    libc, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if sys.platform == "darwin":
        return not libc.renamex_np(*names, _EXCHANGE)
    return hasattr(libc, "renameat2") and not libc.renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _EXCHANGE)


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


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
