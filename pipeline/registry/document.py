"""YAML as plain data that remembers its lines.

Numbers stay text until the schema says what they are: YAML would read the id 010 as 8, and a hash of digits as a float.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from modelkiln_runtime.errors import KilnError
from stages.protocol.urls import public

MAX_BYTES = 4 << 20
MAX_VALUES = 500_000  # with every alias written out
MAX_DEPTH = 20
_NO_BREAK_SPACE = "\u00a0"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+([eE][-+]?[0-9]{1,3})?)?")
_WORDS = {
    "": None,
    "~": None,
    "null": None,
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
}

Where = Sequence[str | int]


class Document:
    def __init__(self, path: Path, text: bytes | None = None) -> None:
        """`text` stands in for the file's own content."""
        self.path = path
        self._lines: dict[int, dict[Any, int]] = {}  # by the id of a mapping or list, then by key
        self._unquoted: set[tuple[int, Any]] = set()  # the id of a mapping or list, and a key
        self._kept: list[Any] = []  # the containers are kept alive, so that no id is used twice
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0
        if text is None:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise self._error_at(1, f"the file is larger than {MAX_BYTES >> 20} MiB")
        try:
            self.data = self._document(yaml.parse(text, yaml.CSafeLoader))
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text[: error.position].count(b"\n") + 1
            raise self._error_at(line, f"this is not UTF-8 text ({error.reason}): save the file as UTF-8") from None

    def error(self, where: Where, text: str) -> KilnError:
        """Returns an error that names the line of the deepest part of `where` that the file has."""
        line, value = 1, self.data
        for key in where:
            if key not in (lines := self._lines.get(id(value), {})):
                break
            line, value = lines[key], value[key]
        path = ".".join(quotable(key)[:80] for key in where if isinstance(key, str))
        return self._error_at(line, f"{path}: {text}" if path else text)

    def at(self, *keys: str) -> dict[str, Any]:
        """Returns the mapping that these keys lead to, or an empty one."""
        return _inside(self.data, *keys)

    def type_extra(self, entry: Any) -> None:
        """No schema tells which values of a model's `catalog.extra` are numbers, so those without quotes become so."""
        if extra := _inside(entry, "catalog", "extra"):
            entry["catalog"]["extra"] = self._with_numbers(extra)

    def _with_numbers(self, value: Any) -> Any:
        def item(key: Any) -> Any:
            is_number = (id(value), key) in self._unquoted and _NUMBER.fullmatch(str(value[key]))
            return json.loads(value[key]) if is_number else self._with_numbers(value[key])

        if isinstance(value, dict):
            return {key: item(key) for key in value}
        return [*map(item, range(len(value)))] if isinstance(value, list) else value

    def _note_quoting(self, container: Any, key: Any, event: Any) -> None:
        if isinstance(event, yaml.ScalarEvent) and not event.style and not event.tag:
            self._unquoted.add((id(container), key))

    def _error_at(self, line: int, text: str) -> KilnError:
        return KilnError(f"{self.path.name}:{line}: {text}")

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: bytes) -> KilnError:
        index = error.problem_mark.line if error.problem_mark else 0
        problem = f"{error.problem} {error.context or ''}".strip()
        if error.context_mark and error.context_mark.line != index:
            problem += f" that starts on line {error.context_mark.line + 1}"
        return self._error_at(index + 1, f"this is not valid YAML ({problem}){_hint(text, index)}")

    def _document(self, events: Iterator[Any]) -> Any:
        data = None
        for event in events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, events, 0)) is not None:
                if data is not None:
                    raise self._error_at(_line(event), "a second document starts here: remove the `---` above")
                data = value
        return data

    def _value(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        before = self._count
        self._count += 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _WORDS.get(event.value.lower(), event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error_at(_line(event), f"*{event.anchor} names no anchor that is complete above it")
            value, size = self._anchors[event.anchor]
            self._count += size
        elif depth > MAX_DEPTH:
            raise self._error_at(_line(event), f"this is nested more than {MAX_DEPTH} deep")
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(events, depth)
        else:
            value = self._list(events, depth)
        if self._count > MAX_VALUES:
            raise self._error_at(_line(event), f"with its aliases written out, the file has over {MAX_VALUES} values")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = (value, self._count - before)
        return value

    def _lines_of(self, container: Any) -> dict[Any, int]:
        self._kept.append(container)
        return self._lines.setdefault(id(container), {})

    def _list(self, events: Iterator[Any], depth: int) -> list[Any]:
        items: list[Any] = []
        lines = self._lines_of(items)
        while not isinstance(event := next(events), yaml.SequenceEndEvent):
            lines[len(items)] = _line(event)
            self._note_quoting(items, len(items), event)
            items.append(self._value(event, events, depth + 1))
        return items

    def _mapping(self, events: Iterator[Any], depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        lines, merged = self._lines_of(mapping), []
        while not isinstance(event := next(events), yaml.MappingEndEvent):
            key = self._value(event, events, depth + 1)
            key = event.value if isinstance(event, yaml.ScalarEvent) else key  # a model may be called `off`
            if not isinstance(key, str):
                raise self._error_at(_line(event), "a key must be a plain name")
            self._note_quoting(mapping, key, first := next(events))
            value = self._value(first, events, depth + 1)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(source, dict) for source in merged):
                    raise self._error_at(_line(event), "`<<` merges a mapping, or a list of mappings")
            elif key in mapping:
                raise self._error_at(
                    _line(event), f"{quotable(key)} is given twice, first on line {lines[key]}: keep one"
                )
            else:
                mapping[key], lines[key] = value, _line(event)
        for source in merged:
            for key in (key for key in source if key not in mapping):
                mapping[key], lines[key] = source[key], self._lines[id(source)][key]
                if (id(source), key) in self._unquoted:
                    self._unquoted.add((id(mapping), key))
        return mapping


def _inside(value: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def needs_quotes(text: str) -> bool:
    """Whether a Document could take the text for something else, if it had no quotes."""
    return text.lower() in _WORDS or bool(_NUMBER.fullmatch(text))


def _hint(text: bytes, index: int) -> str:
    """Returns advice on a typical pasting mistake.

    YAML may report the line after it, so that line's predecessor is searched too.
    """
    lines = text.decode(errors="replace").split("\n")
    line = "".join(lines[index : index + 1])
    if "\t" in line.removesuffix(line.lstrip()):
        return ": indent with spaces, not tabs"
    if line.startswith("```"):
        return ": remove the ``` lines around it"
    for number, near in enumerate(lines[: index + 1], 1):
        if number >= index and _NO_BREAK_SPACE in near:
            return f": line {number} has a no-break space, so type its spaces again"
    return ""


def quotable(text: str) -> str:
    """Makes text safe to show in an error: a URL that was typed in the wrong place may hold credentials."""
    return public(text) if "://" in text or "@" in text else text


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
