"""Reads a log file as a stream of events, in bz2, zstd or plain."""

import bz2
import contextlib
import io
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError
from stages.footage import schema
from stages.footage.picture import Note
from stages.protocol.extras import install_hint

_MOST_PARTS, _MOST_BYTES = 512, 64 << 20  # a message that claims more is damage


def read(path: Path, take: Callable[[str, float, Any], None], note: Note) -> bool:
    """Calls `take` with the name, seconds and body of each event in our schema, and returns whether the log is whole.

    A body lives only during that call.
    """
    structs, is_whole = schema.load(), False
    from capnp import KjException

    try:
        for message in _messages(path):
            is_whole = True
            try:
                with structs.Event.from_bytes(message) as event:
                    if known := schema.KINDS.get(event.kind):
                        take(known[0], event.logMonoTime / 1e9, event.body.as_struct(getattr(structs, known[1])))
            except KjException:  # a fork may have given the number of a later event to one of its own
                note(f"skipping messages in {path.name} that are not laid out as openpilot's are")
    except EOFError:
        note(f"{path} ends within a message, or is damaged there: using what comes before")
        return False
    if not is_whole:
        note(f"{path} holds no whole message")
    return is_whole


def _messages(path: Path) -> Iterator[bytes]:
    """A message begins with the number of its parts, less one, and each part's length in words of 8 bytes."""

    def exactly(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError
        return data

    with _opened(path) as stream:
        while first := stream.read(8):
            if len(first) < 8 or (parts := struct.unpack_from("<I", first)[0] + 1) > _MOST_PARTS:
                raise EOFError
            header = first + exactly(parts // 2 * 8)
            if not 0 < (size := 8 * sum(struct.unpack_from(f"<{parts}I", header, 4))) <= _MOST_BYTES:
                raise EOFError
            yield header + exactly(size)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """Goes by the file's first bytes, since logs get renamed. Raises EOFError where it cannot be unpacked."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise KilnError(f"{path} cannot be read ({error.strerror}): check its permissions") from None
    stream: io.BufferedIOBase = file
    damage: type[Exception] = OSError
    with file:
        if file.peek(4).startswith(b"\x28\xb5\x2f\xfd"):
            try:
                import zstandard
            except ModuleNotFoundError:
                raise KilnError(f"reading {path.name} needs zstandard: {install_hint('footage')}") from None
            reader: Any = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
            stream, damage = io.BufferedReader(reader), zstandard.ZstdError
        elif file.peek(3).startswith(b"BZh"):
            stream = bz2.BZ2File(file)
        try:
            yield stream
        except damage:
            raise EOFError from None
