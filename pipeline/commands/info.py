"""`modelkiln info`"""

from collections.abc import Sequence

from pipeline.commands.table import Parser
from pipeline.project import Project
from pipeline.variables import take_variables


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("info")
    parser.add_argument("tasks", nargs="+", metavar="TASK")
    tasks = parser.parse_args(arguments).tasks
    with Project.here(variables) as project:
        for step in project.plan.with_needs(project.plan.select(tasks, variables.all).steps):
            print(f"{step.name}: {'; '.join(map(str, project.differences(step))) or 'fresh'}")
    return 0
