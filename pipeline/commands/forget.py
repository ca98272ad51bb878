"""`modelkiln forget`"""

import sys
from collections.abc import Sequence

from pipeline import receipts
from pipeline.build import exclusive
from pipeline.commands.table import Parser
from pipeline.display import Lines
from pipeline.project import Project
from pipeline.variables import take_variables


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("forget")
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="tasks, groups or patterns (default: all)")
    tasks = parser.parse_args(arguments).tasks
    with Project.here(variables) as project, exclusive(project, Lines(project.paths, sys.stdout)):
        for step in project.plan.select(tasks or ["*"], everything=True).steps:
            receipts.write(project.paths.receipt(step.name), forgotten=True)
            print(f"forgot {step.name}")
    return 0
