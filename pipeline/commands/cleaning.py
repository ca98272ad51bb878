"""The commands that remove what builds left: clean, forget and gc."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from modelkiln_runtime.files import remove
from pipeline import dead_outputs
from pipeline.cache import eviction
from pipeline.cache.local import default_folder
from pipeline.commands.parser import ALL_VARIABLES, JSON, Argument, Options, UsageError, command, flag, tasks
from pipeline.display.as_json import print_json
from pipeline.display.lines import Lines
from pipeline.display.terminal import inert
from pipeline.execute.build import exclusive
from pipeline.project import Project
from pipeline.registry import load, schema
from pipeline.state import receipts
from pipeline.text import counted, size

Removal = tuple[str | None, list[str]]  # what to call it, if it is worth a line, and its paths


@command(
    tasks("all"),
    JSON,
    flag("-n", "--dry-run", help="only say what would be removed"),
    flag("-c", "--clean-dep", help="also clean all that the tasks need"),
    flag("--prune", help="remove only what has left the registry"),
    variables=ALL_VARIABLES,
)
def clean(options: Options) -> int:
    if options.prune and options.tasks:
        raise UsageError("--prune takes no tasks")
    cleaned = []
    with Project.here(options.variables) as project, exclusive(project, Lines(project.paths, sys.stderr)):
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


def _chosen(project: Project, names: Sequence[str], with_needs: bool) -> Iterator[Removal]:
    steps = project.plan.select(names or ["*"], everything=True).steps if names or project.plan.steps else []
    for step in project.plan.with_needs(steps) if with_needs else steps:
        present = [path for path in step.outputs.values() if os.path.lexists(path)]
        yield step.name if present else None, [project.paths.receipt(step.name), project.paths.log(step.name), *present]


def _dead(project: Project) -> Iterator[Removal]:
    yield from ((os.path.relpath(path), [path]) for path in dead_outputs.dead_outputs(project))
    yield from ((None, [path]) for path in dead_outputs.dead_records(project))


@command(tasks("all"), JSON, variables=ALL_VARIABLES)
def forget(options: Options) -> int:
    with Project.here(options.variables) as project, exclusive(project, Lines(project.paths, sys.stderr)):
        names = [step.name for step in project.plan.select(options.tasks or ["*"], everything=True).steps]
        for path in map(project.paths.receipt, names):
            past = receipts.read(path)
            receipts.write(path, forgotten=True, seconds=past.seconds if past else 0)  # the time serves estimates
    if options.json:
        print_json(forgotten=names)
    else:
        print(*(f"forgot {name}" for name in names), sep="\n")
    return 0


def _limit_here() -> float:
    """The cache is the user's, so it can be tidied from any folder."""
    here = Path.cwd()
    return (load.load(here).settings.cache if (here / load.NAME).is_file() else schema.Cache()).max_gib


@command(
    Argument("--max-gib", type=float, metavar="N", help="0 empties it (default: cache.max_gib)"),
    flag("-n", "--dry-run", help="only say what would be removed"),
)
def gc(options: Options) -> int:
    limit = _limit_here() if options.max_gib is None else options.max_gib
    if not 0 <= limit < math.inf:
        raise UsageError("--max-gib takes a size of 0 or more")
    folder = default_folder()
    done = eviction.collect(folder, limit, options.dry_run)
    left = sum(done.kept.values())
    verb = "would remove" if options.dry_run else "removed"
    print(f"{verb} {counted(done.files, 'file')}, {size(done.freed)}")
    print(f"{folder} {'would hold' if options.dry_run else 'holds'} {size(left)}, and its limit is {limit:g} GiB")
    for name, held in done.kept.items():
        if held:
            print(f"  {name:<10} {size(held):>14}")
    if left > limit * 2**30:
        print("the rest is in use by a running build, or cannot be removed by this user")
    return 0
