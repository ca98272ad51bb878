"""The commands that doit carries out: run and list. They take doit's own options."""

import contextlib
import re
import sys
from argparse import SUPPRESS
from collections.abc import Iterable, Sequence
from typing import Any

from modelkiln_runtime.errors import KilnError
from pipeline.commands.parser import ALL_VARIABLES, CommandArgument, Options, command, flag, tasks
from pipeline.commands.table import COMMANDS
from pipeline.commands.targets import ChosenTargets
from pipeline.commands.users_tasks import chosen_words, users_tasks
from pipeline.display.choice import progress_span
from pipeline.execute.evicting import evict
from pipeline.project import Project
from pipeline.registry.load import Registry
from pipeline.tasks.listing import print_tasks
from pipeline.tasks.run import run_steps, with_share_of_progress
from pipeline.text import suggest


def _setting(name: str, *flags: str, help: str, **more: Any) -> CommandArgument:
    """Declares an option of doit's, under doit's name.

    It has no default, so a dodo.py's configuration applies unless the option is given.
    """
    return CommandArgument(*flags, dest=name, default=SUPPRESS, help=help, **more)


def _switch(name: str, *flags: str, help: str) -> CommandArgument:
    return _setting(name, *flags, action="store_true", help=help)


_DATABASE = (
    _setting("dep_file", "--db-file", metavar="FILE", help="doit's database, for your own tasks (default: .doit.db)"),
    _setting("backend", "--backend", choices=("dbm", "json", "sqlite3"), help="its kind"),
    _setting("check_file_uptodate", "--check_file_uptodate", choices=("md5", "timestamp"), help="for their file_dep"),
)
_RUN = (
    _setting("num_process", "-n", "--process", type=int, metavar="N", help="run N steps at once (default: one a core)"),
    _switch("continue", "-c", "--continue", help="go on with other models after a failure"),
    _setting("continue", "--no-continue", action="store_false", help="stop at the first failure, as by default"),
    _switch("always", "-a", "--always-execute", help="run steps even if they are fresh or cached"),
    _switch("single", "-s", "--single", help="run only these tasks, and nothing that they need but the probe"),
    _setting(
        "reporter",
        *("-r", "--reporter"),
        choices=("console", "executed-only", "json", "zero", "error-only"),
        metavar="NAME",
        help="print what one of doit's reporters does: %(choices)s",
    ),
    _setting("outfile", "-o", "--output-file", metavar="FILE", help="write the report there"),
    _setting("verbosity", "-v", "--verbosity", type=int, metavar="0..2", help="how much your own tasks print"),
    _setting("failure_verbosity", "--failure-verbosity", type=int, metavar="0..2", help="and again if they fail"),
    _setting("par_type", "-P", "--parallel-type", metavar="KIND", help="process or thread: how -n runs your own tasks"),
    _switch("pdb", "--pdb", help="start the debugger if one of your own tasks raises"),
    _switch("auto_delayed_regex", "--auto-delayed-regex", help="look for a target in each of your delayed tasks"),
    *_DATABASE,
)
_FOR_STEPS = ("num_process", "continue", "always")  # the rest of a dodo.py's configuration is for its own tasks
_LIST = (
    _switch("subtasks", "--all", help="list every step, and not only the groups"),
    _switch("quiet", "-q", "--quiet", help="print only the names"),
    _switch("status", "-s", "--status", help="mark each as R, to be run, or U, up to date"),
    _switch("private", "-p", "--private", help="also list your own tasks that begin with _"),
    _switch("list_deps", "--deps", help="list the file_dep of your own tasks"),
    _setting("template", "--template", metavar="TEXT", help="a line's form, with {name}, {doc} and {status}"),
    _setting("sort", "--sort", choices=("name", "definition"), help="(default: name)"),
    *_DATABASE,
)


def _given(options: Options, settings: Sequence[CommandArgument]) -> dict[str, Any]:
    names = {each.settings["dest"] for each in settings}
    return {name: value for name, value in vars(options).items() if name in names}


@command(tasks(), *_RUN, flag("--dry-run", help="only say what would run"), variables=ALL_VARIABLES)
def run(options: Options) -> int:
    if options.dry_run:  # cli.py has already dealt with `--dry-run`, so the user typed an abbreviation of it
        raise KilnError("write --dry-run in full")
    words, settings, dodo = chosen_words(options), _given(options, _RUN), options.dodo
    if users := users_tasks(options, words):
        return users.run(words, options.task_words, settings)
    if dodo:
        settings = {name: value for name, value in dodo.settings().items() if name in _FOR_STEPS} | settings
    with ChosenTargets(options.variables) as targets:
        _refuse_misspelt_command(targets.projects, words, dodo.tasks if dodo else ())
        if targets.are_several:
            return _run_each(targets, words, settings)
        ((project, words),) = targets.shares(words)
        return run_steps(project, words, settings)


def _run_each(targets: ChosenTargets, words: Sequence[str], settings: dict[str, Any]) -> int:
    """Builds the targets in turn. With `--continue`, one that fails or has no device does not hold up the next."""
    count, span, status = len(targets.shares(words)), progress_span(targets.projects[0].variables), 0
    if settings.get("reporter") == "json":  # doit would print a document for each target
        targets.only(words)
    worked: list[Registry] = []
    with contextlib.ExitStack() as stack:
        # Any sooner, a later target could lose what it was about to restore.
        stack.callback(lambda: evict(worked[0]) if worked else None)
        file = settings.get("outfile")
        stream = stack.enter_context(open(file, "w", encoding="utf-8")) if file else sys.stdout
        for index, (project, own) in enumerate(targets.each(words)):
            if span:  # each target has its part of the range, and after a failure the last stops short of the end
                start, end = index / count, (index + 1 - 0.01 * status) / count
                project.variables = with_share_of_progress(project.variables, start, end)
            elif settings.get("reporter", "console") in ("console", "executed-only"):
                print(f"[{project.target.name}]", file=stream, flush=True)
            try:
                status |= run_steps(project, own, settings | {"outfile": stream}, worked.append)
            except KilnError as error:
                if not settings.get("continue"):
                    raise
                print(f"error: {error}", file=sys.stderr, flush=True)
                status = 1
            if status and not settings.get("continue"):
                break
    return status


def _refuse_misspelt_command(projects: Sequence[Project], names: Sequence[str], users: Iterable[str]) -> None:
    if names and re.fullmatch(r"[\w-]+", word := names[0]) and word not in projects[0].registry.all_models:
        kinds = dict.fromkeys(step.kind for project in projects for step in project.plan.steps.values())
        if word in COMMANDS:
            raise KilnError(f"{word} is a command, so it comes before any option")
        if kinds and word not in kinds:
            raise KilnError(f"no task matches {word}: {suggest(word, [*kinds, *users, *COMMANDS])}")


@command(tasks("the groups"), *_LIST, variables=ALL_VARIABLES)
def list_tasks(options: Options) -> int:
    users_tasks(options, ["*"])  # refuses a task that has one of our names
    with ChosenTargets(options.variables) as targets:
        return print_tasks(targets.projects, options.tasks, _given(options, _LIST), options.dodo)
