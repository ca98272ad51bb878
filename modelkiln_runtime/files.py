"""Hashing, locking and sealing files, and putting them in place whole or not at all. Standard library only."""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import hmac
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

StrPath = str | os.PathLike[str]
_AT_FDCWD, _EXCHANGE = -100, 2  # the flag has the same value on Linux and on macOS
_FICLONE = 0x40049409


def file_sha256(path: StrPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def signature(status: os.stat_result) -> tuple[int, ...]:
    """Differs after any write. It includes the change time, which no `cp -p`, tar or `touch` can set back."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def reflink(source: StrPath, new: StrPath) -> bool:
    """Makes a copy that shares the source's blocks until either is written to, if the file system can."""
    if sys.platform == "darwin":
        return not ctypes.CDLL(None).clonefile(os.fsencode(source), os.fsencode(new), 0)
    with open(source, "rb") as original, open(new, "xb") as file, contextlib.suppress(OSError):
        fcntl.ioctl(file, _FICLONE, original.fileno())
        return True
    os.unlink(new)
    return False


def copy(source: StrPath, new: StrPath) -> None:
    """Makes a file of its own, which anyone may edit. It refuses to write into one that exists, which may be a link."""
    if not reflink(source, new):
        shutil.copyfile(source, new)


@contextmanager
def replacing(path: StrPath) -> Iterator[str]:
    """Gives a temporary name to write to, and renames it to `path` unless the block raises."""
    temporary = os.path.join(_made_folder_of(path), f".{os.urandom(16).hex()}.tmp")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        remove(temporary)


def write_atomically(path: StrPath, data: bytes) -> None:
    with replacing(path) as temporary, open(temporary, "wb") as file:
        file.write(data)


@contextmanager
def replacing_durably(path: StrPath) -> Iterator[str]:
    """Replaces a file that cannot simply be made again. The result outlasts a power cut, and a link to it stays."""
    if os.path.exists(path) and not os.path.isfile(path):  # such as a pipe or a device
        raise FileExistsError(errno.EEXIST, "It is not a plain file", os.fspath(path))
    with replacing(real := os.path.realpath(path)) as temporary:
        yield temporary
        sync(temporary)
    sync(os.path.dirname(real))


def write_durably(path: StrPath, data: bytes) -> None:
    with replacing_durably(path) as temporary, open(temporary, "wb") as file:
        file.write(data)


def sync(path: StrPath) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a folder that one may write to and not list
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # these mean that the file system cannot sync
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: StrPath) -> None:
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            sync_tree(entry.path)
        elif entry.is_file(follow_symlinks=False):
            sync(entry.path)
    sync(folder)


def _made_folder_of(path: StrPath) -> str:
    os.makedirs(folder := os.path.dirname(path) or ".", exist_ok=True)
    return folder


def place(new: str, path: str) -> None:
    """Renames `new` to `path`. What was there is gone, or is left at or beside `new` for the caller to remove."""
    _made_folder_of(path)
    if os.path.lexists(path) and (os.path.isdir(path) or os.path.isdir(new)):
        if _exchange(new, path):
            return
        os.rename(path, f"{new}.old")  # on such a file system, there is an instant with neither
    try:
        os.replace(new, path)
    except BaseException:
        if os.path.lexists(f"{new}.old") and not os.path.lexists(path):
            os.rename(f"{new}.old", path)
        raise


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
def locked(path: StrPath, on_wait: Callable[[], None] = lambda: None, shared: bool = False) -> Iterator[None]:
    """A lock between processes and threads, which the system releases when its holder dies."""
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    _made_folder_of(path)
    while True:
        with open(path, "ab") as file:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(file, kind)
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


class BrokenSeal(Exception):
    """The record is damaged, or was made under another name."""


class NotSigned(BrokenSeal):
    """The record is whole, but not signed with the reader's key."""


def seal(name: str, body: bytes, key: bytes | None = None) -> bytes:
    """Puts a line before `body`: the checksum of it and of its name, and the signature of that checksum."""
    checksum = _checksum(name, body)
    return b"%s %s\n%s" % (checksum, _sign(checksum, key) if key else b"unsigned", body)


def unseal(name: str, record: bytes, key: bytes | None = None) -> bytes:
    line, _, body = record.partition(b"\n")
    checksum, _, signed = line.partition(b" ")
    if checksum != _checksum(name, body):
        raise BrokenSeal(name)
    if key and not hmac.compare_digest(signed, _sign(checksum, key)):
        raise NotSigned(name)
    return body


def write_sealed(path: StrPath, name: str, body: bytes) -> None:
    write_atomically(path, seal(name, body))


def read_sealed(path: StrPath, name: str) -> bytes | None:
    """Gives None for a file that is missing or damaged, or that has another name or format."""
    with contextlib.suppress(OSError, BrokenSeal), open(path, "rb") as file:
        return unseal(name, file.read())
    return None


def _checksum(name: str, body: bytes) -> bytes:
    (digest := hashlib.sha256(f"{name}\n".encode())).update(body)
    return digest.hexdigest().encode()


def _sign(checksum: bytes, key: bytes) -> bytes:
    return hmac.new(key, checksum, "sha256").hexdigest().encode()
