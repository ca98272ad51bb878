"""The report's table, for a CI job's summary."""

import re
from collections.abc import Iterable, Sequence

from pipeline.releases.report.rows import HEADINGS, ModelRow


def render(target: str, models: Sequence[ModelRow]) -> str:
    lines = [f"### modelkiln: {_text(target)}", "", _row(HEADINGS), "|---|---|---|--:|--:|--:|--:|"]
    for model in models:
        name = model.name + (" (synthetic)" if model.synthetic else "")
        rows = [(unit.name, *unit.cells()) for unit in model.units] or [("no release", "", "", "", "")]
        lines += [_row((name, model.state, *row)) for row in rows]
    remarks = [f"- **{_text(model.name)}**: {_text(remark)}" for model in models for remark in _remarks(model)]
    return "\n".join([*lines, *(["", *remarks] if remarks else []), ""])


def _remarks(model: ModelRow) -> list[str]:
    is_covered = all(each.is_whole for each in model.coverage.values())
    return model.problems + ([] if is_covered else model.coverage_lines())


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """Escapes Markdown. An underscore inside a word means nothing there, so it is left alone to keep names readable."""
    return re.sub(r"[\\`*~\[\]<>|&$@#!]|(?<!\w)_|_(?![^\W_])|:(?=//)", r"\\\g<0>", " ".join(text.split()))
