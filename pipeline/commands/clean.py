"""`modelkiln clean`"""

import os
import sys
from collections.abc import Iterator, Sequence

from modelkiln_runtime.files import remove
from pipeline import dead_outputs
from pipeline.commands.table import Parser
from pipeline.display.as_json import print_json
from pipeline.display.lines import Lines
from pipeline.display.terminal import inert
from pipeline.execute.build import exclusive
from pipeline.project import Project
from pipeline.variables import take_variables

Removal = tuple[str | None, list[str]]  # what to call it, if it is worth a line, and its paths


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("clean").with_tasks("all").with_json()
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would be removed")
    parser.add_argument("-c", "--clean-dep", action="store_true", help="also clean all that the tasks need")
    parser.add_argument("--prune", action="store_true", help="remove only what has left the registry")
    options = parser.parse_intermixed_args(arguments)
    if options.prune and options.tasks:
        parser.error("--prune takes no tasks")
    cleaned = []
    with Project.here(variables) as project, exclusive(project, Lines(project.paths, sys.stderr)):
        staged = dead_outputs.Staged(project)
        for name, paths in list(
            _dead(project) if options.prune else _chosen(project, options.tasks, options.clean_dep)
        ):
            if held := next(filter(staged.is_within, paths), None):
                print(f"kept {inert(os.path.relpath(held))}: it holds a staged file", file=sys.stderr)
                continue
            cleaned += [name] if name else []
            for path in () if options.dry_run else paths:
                remove(path)
    if options.json:
        print_json(cleaned=cleaned, dry_run=options.dry_run)
    else:
        verb = "would clean" if options.dry_run else "cleaned"
        print("\n".join(f"{verb} {inert(name)}" for name in cleaned) or "nothing to clean")
    return 0


def _chosen(project: Project, tasks: Sequence[str], with_needs: bool) -> Iterator[Removal]:
    steps = project.plan.select(tasks or ["*"], everything=True).steps if tasks or project.plan.steps else []
    for step in project.plan.with_needs(steps) if with_needs else steps:
        present = [path for path in step.outputs.values() if os.path.lexists(path)]
        yield step.name if present else None, [project.paths.receipt(step.name), project.paths.log(step.name), *present]


def _dead(project: Project) -> Iterator[Removal]:
    yield from ((os.path.relpath(path), [path]) for path in dead_outputs.dead_outputs(project))
    yield from ((None, [path]) for path in dead_outputs.dead_records(project))
