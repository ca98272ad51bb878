"""Putting files and folders in place, whole or not at all."""

import contextlib
import ctypes
import os
import shutil
import sys
import uuid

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
