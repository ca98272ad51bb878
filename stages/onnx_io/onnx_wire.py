"""Walks an ONNX file's protobuf encoding and seeks past the weights. Needs only the standard library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.protobuf import sized_field, varint
from stages.onnx_io.sniffing import HEAD_BYTES, wrong_content

MODEL_NAME = "model.onnx"  # in the folder that a fetch makes
_INLINE_BYTES = 1024
_MOST_DEPTH = 100  # protobuf's own limit
_MOST_TEXT_BYTES = 4096

# Wire types, then the field numbers of onnx.proto.
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_IR_VERSION, _GRAPH, _OPSET, _PROPERTY = 1, 7, 8, 14
_INITIALIZER = 5
_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 9, 13, 14
_KEY, _VALUE = 1, 2
_EXTERNAL = 1
_SIZED_MODEL_FIELDS = {2, 3, 4, 6, _GRAPH, _OPSET, _PROPERTY, 20, 25, 26}
_WAYS_TO_A_TENSOR = {
    "model": {_GRAPH: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", _INITIALIZER: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


class TruncatedError(KilnError):
    """The file begins as an ONNX model and ends too soon."""


class _Malformed(Exception):
    pass


class _Overrun(_Malformed):
    """A field reaches past the end of its message."""


@dataclass(frozen=True)
class _Field:
    number: int
    wire: int
    value: int  # a varint's value, or the length of a sized field
    start: int  # where its tag begins
    body: int
    end: int

    def holds(self, number: int) -> bool:
        return self.number == number and self.wire == _SIZED


def external_locations(file: BinaryIO, label: str | None = None) -> list[str]:
    """The files that hold the model's external data, relative to its folder. Errors call the model `label`."""
    return sorted(external_sizes(file, label))


def external_sizes(file: BinaryIO, label: str | None = None) -> dict[str, int]:
    """Each external file, with the number of bytes that the model is known to need of it."""
    label = label or str(getattr(file, "name", "the file"))
    if complaint := wrong_content(_read(file, 0, HEAD_BYTES)):
        raise KilnError(f"{label} {complaint}")
    sizes: dict[str, int] = {}
    with _model(file, label) as fields:
        for tensor in _tensors(file, fields, "model", 0):
            if (entries := _external_entries(file, tensor)) is not None:
                location = _inside_folder(entries.get("location", ""), label)
                end = int(entries.get("offset") or 0) + int(entries.get("length") or 0)
                sizes[location] = max(end, sizes.get(location, 0))
    return sizes


def skeleton(path: Path) -> bytes:
    """The serialized model, with each large initializer turned into an external reference into the same file."""
    with path.open("rb") as file, _model(file, str(path)) as fields:
        return b"".join(
            _graph_skeleton(file, field, path.name) if field.holds(_GRAPH) else _read(file, field.start, field.end)
            for field in fields
        )


def properties(path: Path) -> dict[str, str]:
    with path.open("rb") as file, _model(file, str(path)) as fields:
        return dict(_entry(file, field) for field in fields if field.holds(_PROPERTY))


@contextmanager
def _model(file: BinaryIO, label: str) -> Iterator[list[_Field]]:
    """Gives the model's own fields, and words whatever goes wrong in reading them or what they hold."""
    size = file.seek(0, os.SEEK_END)
    fields: list[_Field] = []
    cut_short = False
    try:
        for field in _fields(file, 0, size):
            fields.append(field)
    except _Malformed as error:
        following = _read(file, end := fields[-1].end if fields else 0, end + 1)[0]
        known = following & 7 == _VARINT or (following >> 3) in _SIZED_MODEL_FIELDS or following >= 0x80
        cut_short = isinstance(error, _Overrun) and known
        if not cut_short:
            fields = []
    if not any((field.number, field.wire) == (_IR_VERSION, _VARINT) for field in fields):
        raise KilnError(f"{label} is not an ONNX file")
    if cut_short or not all(any(field.holds(number) for field in fields) for number in (_GRAPH, _OPSET)):
        raise TruncatedError(f"{label} is truncated: the model goes on past its {size} bytes. Get the file again")
    try:
        yield fields
    except (_Malformed, ValueError) as error:
        raise KilnError(f"{label} is a damaged ONNX file: its graph cannot be read. Get the file again") from error


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        head = _read(file, position, min(end, position + 20))  # room for two varints
        tag, used = _read_varint(head, 0)
        number, wire, value = tag >> 3, tag & 7, 0
        if not number or wire not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise _Malformed
        if wire not in _FIXED_BYTES:
            value, used = _read_varint(head, used)
        body = position + used
        field = _Field(
            number, wire, value, position, body, body + (value if wire == _SIZED else _FIXED_BYTES.get(wire, 0))
        )
        if field.end > end:
            raise _Overrun
        yield field
        position = field.end


def _inner(file: BinaryIO, message: _Field) -> list[_Field]:
    return list(_fields(file, message.body, message.end))


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise _Overrun if len(data) < start + 10 else _Malformed


def _tensors(file: BinaryIO, fields: list[_Field], kind: str, depth: int) -> Iterator[list[_Field]]:
    if depth > _MOST_DEPTH:
        raise _Malformed
    if kind == "tensor":
        yield fields
        return
    for field in fields:
        if field.wire == _SIZED and (inner_kind := _WAYS_TO_A_TENSOR[kind].get(field.number)):
            yield from _tensors(file, _inner(file, field), inner_kind, depth + 1)


def _is_external(tensor: list[_Field]) -> bool:
    return any(field.number == _DATA_LOCATION and field.value == _EXTERNAL for field in tensor)


def _external_entries(file: BinaryIO, tensor: list[_Field]) -> dict[str, str] | None:
    if not _is_external(tensor):
        return None
    entries = [field for field in tensor if field.holds(_EXTERNAL_DATA)]
    if any(entry.value > _MOST_TEXT_BYTES for entry in entries):
        raise _Malformed
    return dict(_entry(file, entry) for entry in entries)


def _entry(file: BinaryIO, entry: _Field) -> tuple[str, str]:
    texts = {text.number: _read(file, text.body, text.end).decode() for text in _inner(file, entry)}
    return texts.get(_KEY, ""), texts.get(_VALUE, "")


def _inside_folder(location: str, label: str) -> str:
    path = PureWindowsPath(location)  # takes both kinds of slash, and drives
    if path.anchor or ".." in path.parts or not path.parts or "\0" in location:
        raise KilnError(
            f"{label} keeps external data at {location!r}, which is not a file inside its folder: "
            "save the model with its data beside it"
        )
    return str(PurePosixPath(location))


def _graph_skeleton(file: BinaryIO, graph: _Field, name: str) -> bytes:
    pieces = (
        _tensor_skeleton(file, field, name) if field.holds(_INITIALIZER) else _read(file, field.start, field.end)
        for field in _inner(file, graph)
    )
    return sized_field(_GRAPH, b"".join(pieces))


def _tensor_skeleton(file: BinaryIO, tensor: _Field, name: str) -> bytes:
    fields = _inner(file, tensor)
    raw = next((field for field in reversed(fields) if field.holds(_RAW_DATA)), None)
    if raw is None or raw.value <= _INLINE_BYTES or _is_external(fields):
        return _read(file, tensor.start, tensor.end)
    replaced = (_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION)
    pieces = [_read(file, field.start, field.end) for field in fields if field.number not in replaced]
    for key, value in {"location": name, "offset": str(raw.body), "length": str(raw.value)}.items():
        pieces.append(
            sized_field(_EXTERNAL_DATA, sized_field(_KEY, key.encode()) + sized_field(_VALUE, value.encode()))
        )
    pieces.append(varint(_DATA_LOCATION << 3 | _VARINT) + varint(_EXTERNAL))
    return sized_field(_INITIALIZER, b"".join(pieces))
