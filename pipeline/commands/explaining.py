"""The commands that say what a build would do, and why: status, why, dry-run and graph."""

import collections
import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pipeline.cache import settings
from pipeline.commands.parser import ALL_VARIABLES, JSON, CommandArgument, Options, UsageError, command, flag, tasks
from pipeline.commands.targets import ChosenTargets
from pipeline.commands.users_tasks import chosen_steps, chosen_words, users_tasks
from pipeline.display import terminal
from pipeline.display.as_json import print_json
from pipeline.display.lines import Lines
from pipeline.display.terminal import paint, wrapped
from pipeline.explain.forecast import Action, Finder, forecast, wall_seconds
from pipeline.explain.status import Status, StepStatus, survey, worst
from pipeline.plan.plan import Plan
from pipeline.project import Project
from pipeline.text import counted, duration, some_of
from stages.protocol.machine import cores

Row = Mapping[str, Status]  # by kind of step
_SHORT = {Status.WAITING: "wait", Status.FAILED: "fail"}
_SHORT_WIDTH = 6


@command(tasks(), JSON, flag("--check", help="exit with 1 unless every step is fresh"), variables=ALL_VARIABLES)
def status(options: Options) -> int:
    with ChosenTargets(options.variables) as targets:
        fresh = [_status(options, targets, *each) for each in targets.each(chosen_steps(options, options.tasks))]
    return int(options.check and not all(fresh))


def _status(options: Options, targets: ChosenTargets, project: Project, words: Sequence[str]) -> bool:
    """Shows one target, and returns whether all of it is fresh."""
    selection, target = project.plan.select(words, options.variables.all), project.target.name
    statuses = survey(project, selection.steps)
    cells: dict[str, dict[str, list[Status]]] = {}
    for name, status in statuses.items():
        step = project.plan.steps[name]
        cells.setdefault(step.model, {}).setdefault(step.kind, []).append(status.state)
    rows = {model: {kind: worst(states) for kind, states in row.items()} for model, row in cells.items()}
    counts = collections.Counter(status.state for status in statuses.values())
    fresh = counts.keys() <= {Status.FRESH}
    if options.json:
        targets.answer(project, target=target, fresh=fresh, models=rows, on_demand=selection.skipped, steps=statuses)
    else:
        print(*_table(target, rows, selection.skipped), sep="\n")
        tally = ", ".join(f"{counts[state]} {state}" for state in Status if counts[state])
        advice = f" ({options.variables.command('why')} gives the causes)" if counts[Status.STALE] else ""
        print(f"steps: {tally or 'none'}{advice}")
        print_causes({name: each for name, each in statuses.items() if each.state is Status.FAILED})
    return fresh


def _kinds(rows: Iterable[Row]) -> list[str]:
    """Returns the table's columns in the plan's order, though not every model has every kind of step."""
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
    if narrow := first + sum(widths) - 2 > terminal.width():  # the headings then alternate between two lines
        widths = [_SHORT_WIDTH] * len(kinds)
        first = max(len(corner) + 1, min(first - 1, terminal.width() - sum(widths) - 1))
        yield " " * (first + _SHORT_WIDTH) + "".join(kind.ljust(2 * _SHORT_WIDTH) for kind in kinds[1::2]).rstrip()
        yield corner.ljust(first) + "".join(kind.ljust(2 * _SHORT_WIDTH) for kind in kinds[::2]).rstrip()
    else:
        yield (corner.ljust(first) + "".join(map(str.ljust, kinds, widths))).rstrip()
    for model, row in rows.items():
        line = _row_name(model, first)
        for kind, width in zip(kinds, widths, strict=True):
            state = row.get(kind)
            text = "-" if state is None else _SHORT.get(state, state) if narrow else state
            line += terminal.paint(text, state or "") + " " * (width - len(text))
        yield line.rstrip()
    for model in on_demand:
        yield _row_name(model, first) + terminal.paint(Status.ON_DEMAND, Status.ON_DEMAND)


def _row_name(model: str, width: int) -> str:
    """A name that is too long for its column gets a line of its own."""
    return model.ljust(width) if len(model) < width else f"{model}\n{' ' * width}"


@command(tasks(), JSON, variables=ALL_VARIABLES)
def why(options: Options) -> int:
    users = users_tasks(options, options.tasks)
    if users and len(options.tasks) == 1 and options.tasks[0] in options.dodo.tasks and not options.json:
        users.execute("info", options.tasks, {})
        return 0
    with ChosenTargets(options.variables) as targets:
        for project, words in targets.each(chosen_steps(options, options.tasks), headings=not options.json):
            _why(options, targets, project, words)
    return 0


def _why(options: Options, targets: ChosenTargets, project: Project, words: Sequence[str]) -> None:
    statuses = survey(project, project.plan.select(words, options.variables.all).steps)
    state = worst([Status.FRESH, *(each.state for each in statuses.values())])
    if options.json:
        not_fresh = {name: each for name, each in statuses.items() if each.state is not Status.FRESH}
        targets.answer(project, state=state, steps=not_fresh)
        return
    print(f"{' '.join(options.tasks) or 'release'}: {paint(state, state)}")
    print_causes(statuses)
    if waiting := sum(each.state is Status.WAITING for each in statuses.values()):
        print(f"  {counted(waiting, 'more step waits', 'more steps wait')} for the above")


def print_causes(statuses: Mapping[str, StepStatus]) -> None:
    """Prints each root cause once, with the steps that it affects."""
    touched = collections.defaultdict(list)
    for name, status in statuses.items():
        for cause in status.causes:
            touched[cause].append(name)
    for cause, names in touched.items():
        first = statuses[names[0]]
        print(paint(wrapped(cause, "  "), first.state))
        print(wrapped(some_of(names), "      "))
        if first.log:
            print(f"      log: {first.log}")


_MOST_MODELS_BY_STEP = 5  # a dry run of more models gives each one line
_LABELS = {Action.RUN: "would run", Action.RESTORE: "would restore", Action.MAYBE: "may run"}


@command(
    tasks(),
    JSON,
    CommandArgument("-n", "--process", type=int, metavar="N", help="estimate for N steps at once"),
    flag("-a", "--always-execute", help="as if no step were fresh or cached"),
    flag("-c", "--continue", help="accepted, so that any build can be tried"),
    variables=ALL_VARIABLES,
)
def dry_run(options: Options) -> int:
    if (jobs := options.process or cores()) < 0:
        raise UsageError("-n takes the number of steps to run at once")
    with ChosenTargets(options.variables) as targets:
        for project, words in targets.each(chosen_steps(options, chosen_words(options)), headings=not options.json):
            _dry_run(options, targets, project, words, jobs)
    return 0


def _dry_run(options: Options, targets: ChosenTargets, project: Project, words: Sequence[str], jobs: int) -> None:
    selection = project.plan.select(words, options.variables.all)
    steps = project.plan.with_needs(selection.steps)
    with _remote(project) as remote:
        expected = forecast(project, steps, options.always_execute, remote)
    untimed, fresh = sum(each.seconds is None for each in expected.values()), len(steps) - len(expected)
    seconds = wall_seconds(project, expected, jobs)
    if options.json:
        targets.answer(
            project, steps=expected, fresh=fresh, seconds=seconds, untimed=untimed, on_demand=selection.skipped
        )
        return
    by_model = collections.defaultdict[str, collections.Counter[Action]](collections.Counter)
    for name, each in expected.items():
        by_model[project.plan.steps[name].model][each.action] += 1
    if len(by_model) > _MOST_MODELS_BY_STEP:
        for model, own in by_model.items():
            print(f"{model}: {', '.join(f'{_LABELS[action]} {count}' for action, count in own.items())}")
        print("to see a model's steps, name it, as in release:" + next(iter(by_model)))
    else:
        for name, each in expected.items():
            took = f"  {duration(each.seconds)}" if each.seconds else ""
            print(f"{paint(_LABELS[each.action].ljust(13), each.action)} {name}{took}")
    counts = collections.Counter(each.action for each in expected.values())
    maybe = f", {counts[Action.MAYBE]} more if their inputs change" if counts[Action.MAYBE] else ""
    print(f"{counts[Action.RUN]} to run{maybe}, {counts[Action.RESTORE]} to restore, {fresh} fresh")
    if seconds:
        rest = f", and {counted(untimed, 'step')} with no earlier timing" if untimed else ""
        print(f"about {duration(seconds)} with -n {jobs}{rest}")
    elif untimed:
        print("no estimate: no such step has been timed for this target yet")
    if selection.skipped:
        print(wrapped(f"on demand, left out: {some_of(selection.skipped, 8)}"))


@contextlib.contextmanager
def _remote(project: Project) -> Iterator[Finder | None]:
    if not (chosen := settings.read(project.registry)):
        yield None
        return
    from pipeline.cache.remote import RemoteCache  # fsspec is slow to import

    remote = RemoteCache(chosen, Lines(project.paths, sys.stderr).warn)
    with contextlib.closing(remote.files):
        yield remote.find


Edges = Sequence[tuple[str, str]]
_FILLS = {
    Status.FAILED: "#f5a9a4",
    Status.STALE: "#ffd978",
    Status.WAITING: "#bfdcf7",
    Status.FRESH: "#b5e3b8",
    Status.ON_DEMAND: "#e4e4e4",
}


@command(
    tasks(),
    JSON,
    CommandArgument("--format", choices=("mermaid", "dot"), default="mermaid", help="(default: mermaid)"),
    variables=ALL_VARIABLES,
)
def graph(options: Options) -> int:
    with ChosenTargets(options.variables) as targets:
        project = targets.only(words := chosen_steps(options, options.tasks))
        selection = project.plan.select(words, options.variables.all)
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
    """Yields the dependencies that no longer path implies.

    The rest would be clutter, since a release reads from nearly every step.
    """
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
