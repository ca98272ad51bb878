"""The report's tables, for a CI job's summary."""

from collections.abc import Sequence

from pipeline.releases.report.rows import FRAME_HEADINGS, HEADINGS, ModelRow
from pipeline.text import markdown_row, markdown_text


def render(target: str, models: Sequence[ModelRow]) -> str:
    lines = [f"### modelkiln: {markdown_text(target)}", ""]
    if frames := [markdown_row((model.name, *frame.cells())) for model in models for frame in model.frames]:
        lines += [markdown_row(FRAME_HEADINGS), "|---|---|--:|--:|--:|--:|", *frames, ""]
    lines += [markdown_row(HEADINGS), "|---|---|---|--:|--:|--:|--:|"]
    for model in models:
        name = model.name + (" (synthetic)" if model.synthetic else "")
        rows = [(unit.name, *unit.cells()) for unit in model.units] or [("no release", "", "", "", "")]
        lines += [markdown_row((name, model.state, *row)) for row in rows]
    remarks = [
        f"- **{markdown_text(model.name)}**: {markdown_text(remark)}" for model in models for remark in _remarks(model)
    ]
    return "\n".join([*lines, *(["", *remarks] if remarks else []), ""])


def _remarks(model: ModelRow) -> list[str]:
    is_covered = all(each.is_whole for each in model.coverage.values())
    return model.problems + ([] if is_covered else model.coverage_lines())
