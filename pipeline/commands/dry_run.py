"""`modelkiln dry-run`"""

import collections
import contextlib
import sys
from collections.abc import Iterator, Sequence

from pipeline.cache import settings
from pipeline.commands.table import Parser
from pipeline.display.as_json import print_json
from pipeline.display.lines import Lines
from pipeline.display.terminal import paint, wrapped
from pipeline.execute.scheduling import cores
from pipeline.explain.forecast import Action, Finder, forecast, wall_seconds
from pipeline.project import Project
from pipeline.text import counted, duration, some_of
from pipeline.variables import take_variables

_LABELS = {Action.RUN: "would run", Action.RESTORE: "would restore", Action.MAYBE: "may run"}


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("dry-run").with_tasks().with_json()
    parser.add_argument("-n", "--process", type=int, metavar="N", help="estimate for N steps at once")
    parser.add_argument("-a", "--always-execute", action="store_true", help="as if no step were fresh or cached")
    parser.add_argument("-c", "--continue", action="store_true", help="accepted, so that any build can be tried")
    options = parser.parse_intermixed_args(arguments)
    if (jobs := options.process or cores()) < 0:
        parser.error("-n takes the number of steps to run at once")
    with Project.here(variables) as project:
        selection = project.plan.select(options.tasks, variables.all)
        steps = project.plan.with_needs(selection.steps)
        with _remote(project) as remote:
            expected = forecast(project, steps, options.always_execute, remote)
    untimed, fresh = sum(each.seconds is None for each in expected.values()), len(steps) - len(expected)
    seconds = wall_seconds(project, expected, jobs)
    if options.json:
        print_json(steps=expected, fresh=fresh, seconds=seconds, untimed=untimed, on_demand=selection.skipped)
        return 0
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
    return 0


@contextlib.contextmanager
def _remote(project: Project) -> Iterator[Finder | None]:
    if not (chosen := settings.read(project.registry)):
        yield None
        return
    from pipeline.cache.remote import RemoteCache  # fsspec is slow to import

    remote = RemoteCache(chosen, Lines(project.paths, sys.stderr).warn)
    with contextlib.closing(remote.files):
        yield remote.find
