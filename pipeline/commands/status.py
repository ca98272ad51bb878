"""`modelkiln status`"""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pipeline.commands.table import Parser
from pipeline.commands.why import print_causes
from pipeline.display import terminal
from pipeline.display.as_json import print_json
from pipeline.explain.status import Status, survey, worst
from pipeline.project import Project
from pipeline.variables import take_variables

Row = Mapping[str, Status]  # by kind of step
_SHORT = {Status.WAITING: "wait", Status.FAILED: "fail"}
_SHORT_WIDTH = 6


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("status").with_tasks().with_json()
    parser.add_argument("--check", action="store_true", help="exit with 1 unless every step is fresh")
    options = parser.parse_intermixed_args(arguments)
    with Project.here(variables) as project:
        selection = project.plan.select(options.tasks, variables.all)
        statuses = survey(project, selection.steps)
    cells: dict[str, dict[str, list[Status]]] = {}
    for name, status in statuses.items():
        step = project.plan.steps[name]
        cells.setdefault(step.model, {}).setdefault(step.kind, []).append(status.state)
    rows = {model: {kind: worst(states) for kind, states in row.items()} for model, row in cells.items()}
    counts = collections.Counter(status.state for status in statuses.values())
    fresh = counts.keys() <= {Status.FRESH}
    if options.json:
        print_json(target=project.target.name, fresh=fresh, models=rows, on_demand=selection.skipped, steps=statuses)
    else:
        print(*_table(project.target.name, rows, selection.skipped), sep="\n")
        tally = ", ".join(f"{counts[state]} {state}" for state in Status if counts[state])
        print(f"steps: {tally or 'none'}" + (" (`modelkiln why` gives the causes)" if counts[Status.STALE] else ""))
        print_causes({name: each for name, each in statuses.items() if each.state is Status.FAILED})
    return int(options.check and not fresh)


def _kinds(rows: Iterable[Row]) -> list[str]:
    """In the order of the plan, though not every model has every kind."""
    kinds: list[str] = []
    for row in rows:
        place = 0
        for kind in row:
            if kind not in kinds:
                kinds.insert(place, kind)
            place = kinds.index(kind) + 1
    return kinds


def _table(target: str, rows: Mapping[str, Row], on_demand: Sequence[str]) -> Iterator[str]:
    kinds, corner = _kinds(rows.values()), f"[{target}]"
    first = max(map(len, [corner, *rows, *on_demand])) + 2
    widths = [max(len(kind), *(len(row.get(kind, "")) for row in rows.values())) + 2 for kind in kinds]
    if narrow := first + sum(widths) - 2 > terminal.width():  # the headings then take turns on two lines
        widths = [_SHORT_WIDTH] * len(kinds)
        yield " " * (first + _SHORT_WIDTH) + "".join(kind.ljust(2 * _SHORT_WIDTH) for kind in kinds[1::2]).rstrip()
        yield corner.ljust(first) + "".join(kind.ljust(2 * _SHORT_WIDTH) for kind in kinds[::2]).rstrip()
    else:
        yield (corner.ljust(first) + "".join(map(str.ljust, kinds, widths))).rstrip()
    for model, row in rows.items():
        line = model.ljust(first)
        for kind, width in zip(kinds, widths, strict=True):
            state = row.get(kind)
            text = "-" if state is None else _SHORT.get(state, state) if narrow else state
            line += terminal.paint(text, state or "") + " " * (width - len(text))
        yield line.rstrip()
    for model in on_demand:
        yield model.ljust(first) + terminal.paint(Status.ON_DEMAND, Status.ON_DEMAND)
