"""The commands that remove what builds left: clean, forget and gc."""

import contextlib
import io
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from pipeline import dead_outputs, own_files
from pipeline.cache import eviction
from pipeline.cache_folder import default_folder
from pipeline.commands import former_targets
from pipeline.commands.parser import ALL_VARIABLES, JSON, CommandArgument, Options, UsageError, command, flag, tasks
from pipeline.commands.targets import ChosenTargets
from pipeline.commands.users_tasks import users_tasks
from pipeline.dead_outputs import Written
from pipeline.display.as_json import print_json
from pipeline.display.lines import Lines
from pipeline.display.terminal import inert
from pipeline.execute.build import exclusive
from pipeline.project import Project
from pipeline.registry import load, schema
from pipeline.state import receipts
from pipeline.text import counted, size

Removal = tuple[str | None, list[Written]]  # the name to print, if any, and the paths to remove


@command(
    tasks("all"),
    JSON,
    flag("-n", "--dry-run", help="only say what would be removed"),
    flag("-c", "--clean-dep", help="also clean all that the tasks need"),
    flag("-a", "--clean-all", help="clean your own tasks too, whatever `default_tasks` says"),
    flag("--forget", help="have doit forget those of your own tasks that are cleaned"),
    flag("--prune", help="remove only what has left the registry"),
    variables=ALL_VARIABLES,
)
def clean(options: Options) -> int:
    if (options.prune or options.clean_all) and options.tasks:
        raise UsageError(f"{'--prune' if options.prune else '--clean-all'} takes no tasks")
    names, users = options.tasks, None if options.prune else users_tasks(options, options.tasks or ["*"])
    if users:
        defaults = ["*"] if options.clean_all else options.dodo.default_tasks() or ["*"]
        theirs, ours = users.divide(names or defaults)
        if names:
            names = users.ours_behind(names if options.clean_dep else ours)
        settings = {
            "dryrun": options.dry_run,
            "cleandep": options.clean_dep or not options.tasks,
            "cleanforget": options.forget,
        }
        if theirs:
            with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
                users.execute("clean", theirs, settings)
    if options.tasks and not names:  # only the user's own tasks were named
        if options.json:
            print_json(cleaned=[], dry_run=options.dry_run)
        return 0
    with ChosenTargets(options.variables) as targets:
        # A target that has no model left may still have outputs to prune.
        shares = targets.shares(names, everything=True) if names else [(each, []) for each in targets.projects]
        for project, words in targets.in_turn(shares, headings=not options.json):
            cleaned = _clean_steps(options, project, words)
            if options.prune and options.variables.target is None and project is targets.projects[-1]:
                cleaned += _prune_former_targets(options, project.registry)
            if options.json:
                targets.answer(project, cleaned=cleaned, dry_run=options.dry_run)
            elif cleaned or not users:
                verb = "would clean" if options.dry_run else "cleaned"
                print("\n".join(f"{verb} {inert(name)}" for name in cleaned) or "nothing to clean")
    return 0


def _clean_steps(options: Options, project: Project, names: Sequence[str]) -> list[str]:
    cleaned = []
    with exclusive(project, Lines(project.paths, sys.stderr)):
        staged = dead_outputs.StagedFiles(project)
        for name, written in list(_dead(project) if options.prune else _chosen(project, names, options.clean_dep)):
            if held := next((path for path, _ in written if staged.is_within(path)), None):
                _say_kept(held, "it holds a staged file")
                continue
            cleaned += [name] if name else []
            for path, own in written:
                for other in own_files.others_at(path, own):
                    _say_kept(other, "modelkiln cannot show that it wrote it")
                if not options.dry_run:
                    own_files.remove_own(path, own)
                    if options.prune and not name:
                        with contextlib.suppress(OSError):
                            os.rmdir(os.path.dirname(path))
    return cleaned


def _prune_former_targets(options: Options, registry: load.Registry) -> list[str]:
    cleaned = []
    for paths in former_targets.unclaimed_folders(registry):
        if not former_targets.was_a_target(paths):
            _say_kept(paths.folder, "no release in it shows that it was a target's, so it may be a copy of yours")
            continue
        with former_targets.without_models(registry, paths.target) as project:
            cleaned += _clean_steps(options, project, [])
        if not options.dry_run:
            former_targets.remove_bookkeeping(paths)
    return cleaned


def _say_kept(path: str, reason: str) -> None:
    print(f"kept {inert(os.path.relpath(path))}: {reason}", file=sys.stderr)


def _chosen(project: Project, names: Sequence[str], with_needs: bool) -> Iterator[Removal]:
    steps = project.plan.select(names or ["*"], everything=True).steps if names or project.plan.steps else []
    for step in project.plan.with_needs(steps) if with_needs else steps:
        present = [path for path in step.outputs.values() if os.path.lexists(path)]
        outputs = [Written(path, project.written_by(step, path)) for path in present]
        outputs += dead_outputs.dropped_outputs(project, step)
        records = [Written(path(step.name), {own_files.ITSELF}) for path in (project.paths.log, project.paths.receipt)]
        yield step.name if any(map(_loses_something, outputs)) else None, [*outputs, *records]


def _loses_something(written: Written) -> bool:
    path, own = written
    return not os.path.islink(path) and (not own_files.others_at(path, own) or bool(own & own_files.names_in(path)))


def _dead(project: Project) -> Iterator[Removal]:
    yield from ((os.path.relpath(each.path), [each]) for each in dead_outputs.dead_outputs(project))
    yield from ((None, [Written(path, {own_files.ITSELF})]) for path in dead_outputs.dead_records(project))


@command(tasks("all"), JSON, variables=ALL_VARIABLES)
def forget(options: Options) -> int:
    words, theirs = options.tasks or ["*"], list[str]()
    if users := users_tasks(options, words):
        theirs, words = users.divide(words)
        users.ours_behind(words)
        with contextlib.redirect_stdout(io.StringIO()):
            users.execute("forget", theirs, {})

    def say(names: list[str], as_json: Callable[..., None]) -> None:
        if options.json:
            as_json(forgotten=names)
        else:
            print(*(f"forgot {name}" for name in names), sep="\n")

    if not words:
        say(theirs, print_json)
        return 0
    with ChosenTargets(options.variables) as targets:
        for project, own in targets.in_turn(targets.shares(words, everything=True), headings=not options.json):
            say([*_forget_steps(project, own), *theirs], partial(targets.answer, project))
    return 0


def _forget_steps(project: Project, words: Sequence[str]) -> list[str]:
    with exclusive(project, Lines(project.paths, sys.stderr)):
        names = [step.name for step in project.plan.select(words, everything=True).steps]
        for path in map(project.paths.receipt, names):
            past, proof = receipts.read(path), receipts.proof(path)
            seconds = past.seconds if past else 0  # the time is kept for estimates
            written = {"outputs": proof.outputs, "files": proof.files} if proof else {}
            receipts.write(path, forgotten=True, seconds=seconds, **written)
    return names


def _limit_here() -> float:
    """Returns the cache's size limit. The cache belongs to no one project, so a registry is optional."""
    here = Path.cwd()
    return (load.load(here).settings.cache if (here / load.NAME).is_file() else schema.Cache()).max_gib


@command(
    CommandArgument("--max-gib", type=float, metavar="N", help="0 empties it (default: cache.max_gib)"),
    flag("-n", "--dry-run", help="only say what would be removed"),
)
def gc(options: Options) -> int:
    limit = _limit_here() if options.max_gib is None else options.max_gib
    if not 0 <= limit < math.inf:
        raise UsageError("--max-gib takes a size of 0 or more")
    folder = default_folder()
    done = eviction.collect(folder, limit, options.dry_run)
    left = sum(done.remaining.values())
    verb = "would remove" if options.dry_run else "removed"
    print(f"{verb} {counted(done.files, 'file')}, {size(done.freed)}")
    print(f"{folder} {'would hold' if options.dry_run else 'holds'} {size(left)}, and its limit is {limit:g} GiB")
    for name, held in done.remaining.items():
        if held:
            print(f"  {name:<10} {size(held):>14}")
    if left > limit * 2**30:
        print("the rest is in use by a running build, or cannot be removed by this user")
    return 0
