"""`modelkiln graph`. Task names hold nothing that Mermaid or DOT would need escaped."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from pipeline.commands.table import Parser
from pipeline.display.as_json import print_json
from pipeline.explain.status import Status, survey
from pipeline.plan.plan import Plan
from pipeline.project import Project
from pipeline.variables import take_variables

Edges = Sequence[tuple[str, str]]
_FILLS = {
    Status.FAILED: "#f5a9a4",
    Status.STALE: "#ffd978",
    Status.WAITING: "#bfdcf7",
    Status.FRESH: "#b5e3b8",
    Status.ON_DEMAND: "#e4e4e4",
}


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("graph").with_tasks().with_json()
    parser.add_argument("--format", choices=("mermaid", "dot"), default="mermaid", help="(default: mermaid)")
    options = parser.parse_intermixed_args(arguments)
    with Project.here(variables) as project:
        selection = project.plan.select(options.tasks, variables.all)
        states = {name: each.state for name, each in survey(project, selection.steps).items()}
    edges = list(_direct_edges(project.plan, list(states)))
    if not options.tasks:
        states |= {f"release:{model}": Status.ON_DEMAND for model in selection.skipped}
    if options.json:
        print_json(steps=states, edges=edges)
    else:
        print(*(_dot if options.format == "dot" else _mermaid)(states, edges), sep="\n")
    return 0


def _direct_edges(plan: Plan, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Without those that a longer path implies: a release reads from nearly every step."""
    ancestors: dict[str, set[str]] = {}
    for name in names:
        implied = set().union(*(ancestors[need] for need in plan.needs[name]))
        ancestors[name] = implied.union(plan.needs[name])
        yield from ((need, name) for need in plan.needs[name] if need not in implied)


def _by_model(states: Mapping[str, Status]) -> Iterator[tuple[str, Iterator[str]]]:
    return itertools.groupby(states, lambda name: name.split(":")[1])


def _mermaid(states: Mapping[str, Status], edges: Edges) -> Iterator[str]:
    ids = {name: f"n{index}" for index, name in enumerate(states)}
    yield "flowchart LR"
    for index, (model, names) in enumerate(_by_model(states)):
        yield f'  subgraph m{index}["{model}"]'
        yield from (f'    {ids[name]}["{name}<br>{states[name]}"]:::{states[name].name.lower()}' for name in names)
        yield "  end"
    yield from (f"  {ids[need]} --> {ids[name]}" for need, name in edges)
    yield from (f"  classDef {state.name.lower()} fill:{fill},color:#000" for state, fill in _FILLS.items())


def _dot(states: Mapping[str, Status], edges: Edges) -> Iterator[str]:
    yield 'digraph modelkiln {\n  rankdir=LR\n  node [shape=box, style="filled,rounded", fontname=Helvetica]'
    for model, names in _by_model(states):
        yield f'  subgraph "cluster_{model}" {{\n    label="{model}"'
        for name in names:
            yield f'    "{name}" [label="{name}\\n{states[name]}", fillcolor="{_FILLS[states[name]]}"]'
        yield "  }"
    yield from (f'  "{need}" -> "{name}"' for need, name in edges)
    yield "}"
