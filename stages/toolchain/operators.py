"""The ONNX operators of the target's tinygrad.

Its table of operators has no public name, so it is recognised by what it holds: a function for ONNX's `Conv`.
Where no such table is found, nodes go to the compile unchecked, and `Contiguous` becomes `Identity`.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln_runtime.format.protobuf import sized_field
from modelkiln_runtime.run.onnx_reader import onnx

_STANDARD = "ai.onnx"  # the domain that a file may also leave empty
_OP_TYPE, _DOC_STRING = 4, 6  # fields of a node in onnx.proto
_TAKES_ANYTHING = inspect.signature(lambda *inputs, **attributes: None)


def _contiguous(value: Tensor) -> Tensor:
    return value.contiguous()


def _in_float32(norm: Any) -> Any:
    """Up to 0.11.0 it hands its input as it is to `Tensor.layernorm`, whose square overflows float16 from 256 on."""

    @functools.wraps(norm)
    def widened(x: Tensor, *others: Any, **attributes: Any) -> Any:
        result, *statistics = norm(x.float() if x.dtype == dtypes.half else x, *others, **attributes)
        return result.cast(x.dtype), *statistics

    return widened


@functools.cache
def _table() -> dict[str, Any] | None:
    for value in vars(onnx).values():
        if isinstance(value, dict) and callable(value.get("Conv")):
            value["Contiguous"] = _contiguous
            if inspect.isfunction(norm := value.get("LayerNormalization")) and "layernorm" in norm.__code__.co_names:
                value["LayerNormalization"] = _in_float32(norm)
            return value
    return None


@functools.cache
def _domains() -> set[str]:
    """The reader lists those that it knows in an enumeration."""
    listed = ({member.value for member in kind} for kind in vars(onnx).values() if isinstance(kind, enum.EnumType))  # type: ignore[var-annotated]
    return next((values for values in listed if _STANDARD in values), {_STANDARD, "com.microsoft"})


def mend() -> None:
    """Gives an OnnxRunner the operators that a compile has, where they differ from tinygrad's own."""
    _table()


def readable(graph: bytes) -> bytes:
    """Makes sure that tinygrad can run the `Contiguous` nodes of a prepared ONNX file, and gives the file to read."""
    if _table():
        return graph
    # An empty comment makes up for the shorter name, so that no enclosing message changes its length.
    identity = sized_field(_OP_TYPE, b"Identity") + sized_field(_DOC_STRING, b"")
    return graph.replace(sized_field(_OP_TYPE, b"Contiguous"), identity)


@functools.cache
def signature(operator: str, domain: str, version: int) -> inspect.Signature | None:
    """The signature of the function that takes a node's inputs by position and its attributes by name, if any."""
    if not _table():
        return _TAKES_ANYTHING
    return inspect.signature(found) if (found := function(operator, domain, version)) else None


def function(operator: str, domain: str, version: int) -> Any:
    """That function itself. It is None where no table is found."""
    if not (table := _table()) or (domain := domain or _STANDARD) not in _domains():
        return None
    if isinstance(found := table.get(operator), dict):  # one function for each operator set that changed it
        by_version = {since: each for (own, since), each in found.items() if own.value == domain and since <= version}
        return by_version.get(max(by_version, default=None))
    return found


@contextmanager
def preceded_by(action: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, an OnnxRunner calls `action` before each node."""
    plain = dict(table := _table() or {})
    table.update(_preceded(plain, action))
    try:
        yield
    finally:
        table.update(plain)


def _preceded(entry: Any, action: Callable[[], None]) -> Any:
    if isinstance(entry, dict):
        return {key: _preceded(each, action) for key, each in entry.items()}

    def operator(*inputs: Any, **attributes: Any) -> Any:
        action()
        return entry(*inputs, **attributes)

    return operator
