"""Adds models to the text of a registry. All that is there stays byte for byte, which no YAML writer promises."""

import codecs
import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from modelkiln_runtime.errors import KilnError
from pipeline.registry.document import Document, needs_quotes
from pipeline.registry.load import resolve

Span = list[Any]  # the events of one key or value


def with_models(path: Path, entries: dict[str, dict[str, Any]]) -> bytes:
    """Returns the file's content with these models added, after checking that nothing else in it has changed."""
    old, entries = path.read_bytes(), {name: _on_one_line_each(entry) for name, entry in entries.items()}
    try:
        text = old.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise KilnError(f"{path.name} is not UTF-8 text: save it as UTF-8") from None
    before, added = Document(path, old).data, Document(path, _dump(entries).encode()).data
    new = codecs.BOM_UTF8 * old.startswith(codecs.BOM_UTF8) + _inserted(text, entries).encode()
    try:
        after = Document(path, new)
    except KilnError:
        after = None
    if not after or after.data != before | {"models": (before.get("models") or {}) | added}:
        raise KilnError(f"cannot extend `models` as {path.name} writes it. Add this by hand:\n{_dump(entries)}")
    resolve(after)
    return new


def _inserted(text: str, model: dict[str, Any]) -> str:
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)
    newline = match[0] if (match := re.search(r"\r\n|\r|\n", text)) else "\n"
    starts = [0, *itertools.accumulate(map(len, lines))]

    def offset(mark: Any) -> int:
        return int(starts[mark.line] + mark.column)

    root: Span = list(yaml.parse(text, yaml.CSafeLoader))[2:-2]
    children, margin = _children(root), root[0].start_mark.column
    index = next((at for at in range(0, len(children), 2) if children[at][0].value == "models"), None)
    if index is None:
        return _as_block(lines, root[-1].start_mark, {"models": model}, margin, 2, newline)
    value, following = children[index + 1], [*children[index + 2 :], root[-1:]][0][0].start_mark
    if entries := _children(value):
        if value[0].flow_style:
            end = offset(entries[-1][-1].end_mark)
            return f"{text[:end]}, {_dump(model, flow=True).strip()[1:-1]}{text[end:]}"
        indent = entries[0][0].start_mark.column
        return _as_block(lines, following, model, indent, indent - margin, newline)
    start, end = value[0].start_mark, value[-1].end_mark  # the block replaces this empty value: `{}`, `null` or nothing
    lines[start.line] = lines[start.line][: start.column].rstrip(" ") + lines[start.line][end.column :]
    return _as_block(lines, following, model, margin + 2, 2, newline)


def _children(span: Span) -> list[Span]:
    children: list[Span] = []
    depth = 0
    for event in span[1:-1]:
        if not depth:
            children.append([])
        children[-1].append(event)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
    return children


def _as_block(lines: list[str], following: Any, value: Any, indent: int, step: int, newline: str) -> str:
    """Puts `value` above the mark `following`, and above the blank lines and outer comments that lead up to it."""
    at = min(following.line, len(lines))
    while at and (not (line := lines[at - 1]).strip() or line[:indent].lstrip().startswith("#")):
        at -= 1
    head = "".join(lines[:at])
    block = "".join(" " * indent + line + newline for line in _dump(value, step).splitlines())
    return head + newline * (not head.endswith(("\r", "\n"))) + block + "".join(lines[at:])


class _OneLine(dict[str, Any]):
    """A mapping that is written in braces."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> Any:
        if isinstance(data, _OneLine):
            return self.represent_mapping("tag:yaml.org,2002:map", data.items(), flow_style=True)
        if isinstance(data, list):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        if isinstance(data, str) and (needs_quotes(data) or not data.isprintable()):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def _on_one_line_each(entry: dict[str, Any]) -> dict[str, Any]:
    """Each key of an entry takes one line, but for an `onnx` of components, where each of those does."""
    lines = {key: _OneLine(value) if isinstance(value, dict) else value for key, value in entry.items()}
    if isinstance(onnx := entry.get("onnx"), dict) and "ref" not in onnx:
        lines["onnx"] = _on_one_line_each(onnx)
    return lines


def _dump(value: Any, step: int = 2, flow: bool = False) -> str:
    return yaml.dump(
        value, None, _Dumper, indent=step, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=2**30
    )
