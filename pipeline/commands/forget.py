"""`modelkiln forget`"""

import sys
from collections.abc import Sequence

from pipeline.commands.table import Parser
from pipeline.display.as_json import print_json
from pipeline.display.lines import Lines
from pipeline.execute.build import exclusive
from pipeline.project import Project
from pipeline.state import receipts
from pipeline.variables import take_variables


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    options = Parser("forget").with_tasks("all").with_json().parse_intermixed_args(arguments)
    with Project.here(variables) as project, exclusive(project, Lines(project.paths, sys.stderr)):
        names = [step.name for step in project.plan.select(options.tasks or ["*"], everything=True).steps]
        for path in map(project.paths.receipt, names):
            past = receipts.read(path)
            receipts.write(path, forgotten=True, seconds=past.seconds if past else 0)  # the time serves estimates
    if options.json:
        print_json(forgotten=names)
    else:
        print(*(f"forgot {name}" for name in names), sep="\n")
    return 0
