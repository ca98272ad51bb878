"""Writes and reads the four framings that forks put around a pickle. docs/releases.md has their layouts."""

import io
import os
import pickle
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Final, Literal, get_args

from .. import optional
from ..errors import KilnError, ReleaseError, WrongValues

Container = Literal["plain", "oob", "iq", "arena"]
NAMES = get_args(Container)
SPTG: Final = "sptg"  # sunnypilot's, which holds no pickled JIT. Only an export has it.
SPTG_MAGIC = b"SPTGPLN1"

PROTOCOL = 5
_IQ_MAGIC = b"IQEGPUOOB1"
_LENGTH = struct.Struct("<q")


def dump(value: Any, file: BinaryIO, container: str, pickler: type[pickle.Pickler] = pickle.Pickler) -> None:
    """Writes `value` front to back. `pickler` is subclassed, and its own hooks keep working."""
    _check_name(container)
    if container == "plain":
        pickler(file, PROTOCOL).dump(value)
        return
    from . import weights  # imports tinygrad

    opcodes = io.BytesIO()
    if container == "arena":
        placed = weights.pickle_for_arena(value, opcodes, pickler, PROTOCOL)
        _write_sized(file, opcodes.getbuffer())
        end = 0
        for offset, buffer in placed:
            file.write(bytes(offset - end))
            weights.write(buffer, file)
            end = offset + buffer.nbytes
        return
    deferred = weights.pickle_out_of_band(value, opcodes, pickler, PROTOCOL)
    if container == "iq":
        file.write(_IQ_MAGIC)
    _write_sized(file, opcodes.getbuffer())
    for item in deferred:
        if isinstance(item, memoryview):
            _write_sized(file, item)
        else:
            file.write(_LENGTH.pack(item.nbytes))
            weights.write(item, file)


def load(
    file: BinaryIO,
    container: str,
    device: str | None = None,
    buffer: Callable[..., Any] | None = None,
    reads_back: bool = False,
) -> Any:
    """Reads from the current position to the end. A pickle runs code, so check the file's hash first.

    An arena goes to `device`, or else to tinygrad's default one. In `oob` and `iq`, `buffer` makes each Buffer.
    With `reads_back`, all that is uploaded is compared with what the device then holds.
    """
    if container != SPTG:
        _check_name(container)
    try:
        return _load(file, container, device, buffer, reads_back)
    except WrongValues:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        name = f"{file.name}: " if isinstance(getattr(file, "name", None), str) else ""
        if isinstance(error, ReleaseError):
            raise ReleaseError(f"{name}cannot load this {container} file: {error}") from error
        raise ReleaseError(
            f"{name}cannot load this {container} file ({type(error).__name__}: {error}): it is truncated or damaged, "
            "or needs another tinygrad or device. Copy or build it again"
        ) from error


def _load(
    file: BinaryIO, container: str, device: str | None, buffer: Callable[..., Any] | None, reads_back: bool
) -> Any:
    if container == SPTG:
        with optional.required_for("this container"):
            from ..fast import sptg

            return sptg.load(file, reads_back=reads_back)
    start, end = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(start)
    from . import weights  # imports tinygrad

    make = weights.reading_back if reads_back else None
    if container == "plain":
        return _unpickle_all(weights.ReleasingUnpickler(file, iter(()), make), file)
    if container == "iq" and file.read(len(_IQ_MAGIC)) != _IQ_MAGIC:
        raise _damaged(f"it does not begin with {_IQ_MAGIC.decode()}")
    opcodes = io.BytesIO(file.read(_read_length(file, end, "the pickle")))
    if container == "arena":
        return _unpickle_all(weights.ArenaUnpickler(opcodes, file, end - file.tell(), device, reads_back), opcodes)
    extents = list(_extents(file, end))  # all the framing is checked before anything reaches the device
    buffers = (_read_buffer(file, *extent) for extent in extents)
    value = _unpickle_all(weights.ReleasingUnpickler(opcodes, buffers, buffer or make), opcodes)
    if next(buffers, None) is not None:
        raise _damaged("it holds more buffers than its pickle uses")
    return value


def _check_name(container: str) -> None:
    if container not in NAMES:
        raise KilnError(f"unknown container {container!r}: use one of {', '.join(NAMES)}")


def _write_sized(file: BinaryIO, data: memoryview) -> None:
    file.write(_LENGTH.pack(data.nbytes))
    file.write(data)


def _unpickle_all(unpickler: pickle.Unpickler, source: BinaryIO) -> Any:
    value = unpickler.load()
    if source.read(1):
        raise _damaged("bytes follow the end of its pickle")
    return value


def _read_length(file: BinaryIO, end: int, what: str) -> int:
    if len(field := file.read(_LENGTH.size)) < _LENGTH.size:
        raise _damaged(f"it ends within the length of {what}")
    length: int = _LENGTH.unpack(field)[0]
    if not 0 <= length <= end - file.tell():
        raise _damaged(f"{what} claims {length} bytes where {end - file.tell()} are left")
    return length


def _extents(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    while file.tell() < end:
        length = _read_length(file, end, "a buffer")
        yield file.tell(), length
        file.seek(length, os.SEEK_CUR)


def _read_buffer(file: Any, start: int, length: int) -> pickle.PickleBuffer:
    file.seek(start)
    if file.readinto(data := bytearray(length)) != length:
        raise _damaged("it shrank while it was being read")
    return pickle.PickleBuffer(data)


def _damaged(reason: str) -> ReleaseError:
    return ReleaseError(f"{reason}. It is truncated or damaged, or in another container: copy or build it again")
