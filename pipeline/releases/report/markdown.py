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
    problems = [f"- **{_text(model.name)}**: {_text(problem)}" for model in models for problem in model.problems]
    return "\n".join([*lines, *(["", *problems] if problems else []), ""])


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """Escapes Markdown. An underscore inside a word means nothing there, so it is left alone to keep names readable."""
    return re.sub(r"[\\`*~\[\]<>|&$@#!]|(?<!\w)_|_(?![^\W_])|:(?=//)", r"\\\g<0>", " ".join(text.split()))
