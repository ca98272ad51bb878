"""Checks a document against the schema, and finds the line and the rule when it does not fit."""

import types
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.registry.document import Document, Where, quotable
from pipeline.text import suggest

T = TypeVar("T")
_PLAIN_RULES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def convert(document: Document, where: Where, value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        pass
    return msgspec.convert(_checked(document, where, value, kind), kind, strict=False)


def require(word: str, kind: Any, what: str) -> str:
    """Checks a word that will become part of a registry, such as a flag's value or a folder's name."""
    if not _fits(word, kind):
        raise KilnError(f"{what} must be {_rule(kind)}, but is {quotable(word)!r:.80}")
    return word


def _fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return False
    return True


def _alternatives(kind: Any) -> list[Any]:
    return list(get_args(kind)) if get_origin(kind) in (Union, types.UnionType) else [kind]


def _checked(document: Document, where: Where, value: Any, kind: Any) -> Any:
    """Raises for the innermost thing that is wrong. Otherwise returns the value without its empty keys."""
    if _fits(value, kind):
        return value
    for option in _alternatives(kind):
        is_entry = isinstance(option, type) and issubclass(option, msgspec.Struct)
        if is_entry and isinstance(value or {}, dict):
            return _entry(document, where, value or {}, option)
        if get_origin(option) is dict and isinstance(value, dict):
            key_kind, item_kind = get_args(option)
            return {
                _checked(document, (*where, key), key, key_kind): _checked(document, (*where, key), item, item_kind)
                for key, item in value.items()
            }
        inner = get_args(option)[0] if get_origin(option) is Annotated else option
        if get_origin(inner) is tuple and get_args(inner)[-1] is ... and isinstance(value, list) and value:
            return [_checked(document, (*where, i), item, get_args(inner)[0]) for i, item in enumerate(value)]
    raise _mismatch(document, where, value, kind)


def _entry(document: Document, where: Where, value: dict[str, Any], kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    for key in value:
        if key not in hints:
            hint = "put a space after the colon" if key.partition(":")[0] in hints else suggest(key, hints)
            raise document.error((*where, key), f"unknown key: {hint}")
    for field in msgspec.structs.fields(kind):
        if field.required and value.get(field.name) is None:
            raise document.error(where, f"`{field.name}` is missing")
    return {key: _checked(document, (*where, key), item, hints[key]) for key, item in value.items() if item is not None}


def _mismatch(document: Document, where: Where, value: Any, kind: Any) -> KilnError:
    options = [option for option in _alternatives(kind) if option is not type(None)]
    value = quotable(value) if isinstance(value, str) else value
    if isinstance(value, str) and get_origin(options[0]) is Literal:
        return document.error(where, f"there is no {value!r:.80}: {suggest(value, map(str, get_args(options[0])))}")
    words = {dict: "a mapping", list: "a list", type(None): "empty", bool: "a yes or no (quote it to make it text)"}
    found = words.get(type(value), f"{value!r:.80}")
    return document.error(where, f"must be {', or '.join(dict.fromkeys(map(_rule, options)))}, but is {found}")


def _rule(kind: Any) -> str:
    origin = get_origin(kind)
    if origin is Annotated:
        return str(get_args(kind)[1].description)
    if origin is Literal:
        return f"one of {', '.join(map(str, get_args(kind)))}"
    return "a list" if origin is tuple else _PLAIN_RULES.get(kind, "a mapping")
