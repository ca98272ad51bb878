"""`modelkiln clean`"""

import os
import sys
from collections.abc import Sequence

from pipeline.build import exclusive
from pipeline.commands.table import Parser
from pipeline.display import Lines
from pipeline.placing import remove
from pipeline.project import Project
from pipeline.variables import take_variables


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("clean")
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="tasks, groups or patterns (default: all)")
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would be removed")
    parser.add_argument("-c", "--clean-dep", action="store_true", help="also clean all that the tasks need")
    options = parser.parse_intermixed_args(arguments)
    with Project.here(variables) as project, exclusive(project, Lines(project.paths, sys.stdout)):
        steps = project.plan.select(options.tasks or ["*"], everything=True).steps
        for step in project.plan.with_needs(steps) if options.clean_dep else steps:
            if present := [path for path in step.outputs.values() if os.path.lexists(path)]:
                print(f"{'would clean' if options.dry_run else 'cleaned'} {step.name}")
            if not options.dry_run:
                for path in (project.paths.receipt(step.name), project.paths.log(step.name), *present):
                    remove(path)
    return 0
