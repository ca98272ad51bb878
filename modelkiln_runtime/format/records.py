"""Frozen dataclasses to JSON and back. The runtime may not depend on a schema library."""

import dataclasses
import functools
import json
import types
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")
_hints = functools.cache(get_type_hints)


def decode(kind: type[T], data: Any) -> T:
    """Raises ValueError where the data has another shape. Unknown keys are skipped: a later version may add some."""
    return cast(T, _decode(kind, data, kind.__name__))


def read(kind: type[T], path: Path) -> T:
    return decode(kind, json.loads(path.read_bytes()))


def encode(record: Any) -> bytes:
    return json.dumps(record, default=dataclasses.asdict, indent=1).encode() + b"\n"


def write(path: Path, record: Any) -> None:
    path.write_bytes(encode(record))


def _decode(kind: Any, data: Any, where: str) -> Any:
    origin, parameters = get_origin(kind), get_args(kind)
    if origin is types.UnionType:  # always `X | None`
        return None if data is None else _decode(parameters[0], data, where)
    if origin is dict and isinstance(data, dict):
        return {key: _decode(parameters[1], value, f"{where}.{key}") for key, value in data.items()}
    if origin is tuple and isinstance(data, list | tuple):
        kinds = parameters[:1] * len(data) if parameters[-1] is ... else parameters
        if len(kinds) == len(data):
            return tuple(_decode(item_kind, item, where) for item_kind, item in zip(kinds, data, strict=True))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints = _hints(kind)
        try:
            return kind(**{key: _decode(hints[key], data[key], f"{where}.{key}") for key in hints if key in data})
        except TypeError as error:
            raise ValueError(f"{where} is incomplete: {error}") from None
    if kind is Any or type(data) is kind or (kind is float and type(data) is int):
        return data
    raise ValueError(f"{where} cannot be {data!r:.40}")
