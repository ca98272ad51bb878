"""`modelkiln why`, which doit calls `info`."""

import collections
from collections.abc import Mapping, Sequence

from pipeline.commands.table import Parser
from pipeline.display.as_json import print_json
from pipeline.display.terminal import paint, wrapped
from pipeline.explain.status import Status, StepStatus, survey, worst
from pipeline.project import Project
from pipeline.text import counted, some_of
from pipeline.variables import take_variables


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    options = Parser("why").with_tasks().with_json().parse_intermixed_args(arguments)
    with Project.here(variables) as project:
        statuses = survey(project, project.plan.select(options.tasks, variables.all).steps)
    state = worst([Status.FRESH, *(each.state for each in statuses.values())])
    if options.json:
        print_json(state=state, steps={name: each for name, each in statuses.items() if each.state is not Status.FRESH})
        return 0
    print(f"{' '.join(options.tasks) or 'release'}: {paint(state, state)}")
    print_causes(statuses)
    if waiting := sum(each.state is Status.WAITING for each in statuses.values()):
        print(f"  {counted(waiting, 'more step waits', 'more steps wait')} for the above")
    return 0


def print_causes(statuses: Mapping[str, StepStatus]) -> None:
    """Each root cause once, with the steps that it touches."""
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
