"""`doit list`: the groups and the user's own tasks, and with --all every step."""

import contextlib
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

from doit.cmd_list import List
from doit.task import Task

from pipeline.plan.plan import merged
from pipeline.project import Project
from pipeline.tasks.dodo import Dodo
from pipeline.tasks.loader import NO_DATABASE, Loader, params_of

_PURPOSES = {
    "fetch": "bring the ONNX files in and check their hashes",
    "metadata": "read shapes and slices, and refuse what cannot be built",
    "reference": "make the inputs to validate on, and the outputs to expect",
    "probe": "find out which capabilities work under the target's tinygrad",
    "prepare": "rewrite each graph for the target",
    "compile": "capture and pickle each unit",
    "validate": "hold each unit against an independent reference",
    "selftest": "record each unit's digest on fixed inputs",
    "bundle": "write each export's files, not yet trusted",
    "export": "write and validate each fork's own format",
    "split": "cut oversized files into parts",
    "release": "replace each release folder, whole or not at all",
    "tune": "search for a faster build on the device, for minutes=5",
}


def print_tasks(
    projects: Sequence[Project], names: Sequence[str], settings: Mapping[str, Any], dodo: Dodo | None
) -> int:
    """`settings` are those of doit's `list`, under doit's names."""
    plan = merged([project.plan for project in projects])
    groups, fresh = plan.groups(), set(plan.steps)
    for project in projects if settings.get("status") else ():
        fresh -= {name for name, step in project.plan.steps.items() if not project.is_fresh(step)}

    def task_of(name: str) -> Task:
        members, kind = groups.get(name, [name]), name.partition(":")[0]
        return Task(
            name,
            None,
            task_dep=plan.needs.get(name, members),
            uptodate=[fresh.issuperset(members)],
            subtask_of=None if name == kind else kind,
            doc=_PURPOSES.get(name),
        )

    users = dodo.tasks if dodo else {}
    named = {word: dodo.named_by(word) if dodo else [] for word in names}
    chosen = [name for found in named.values() for name in found]
    if ours := [word for word, found in named.items() if not found or ("*" in word and fnmatch.filter(groups, word))]:
        chosen += [step.name for step in plan.select(ours, everything=True).steps]
        settings = {**settings, "subtasks": False}
    loader = Loader([*map(task_of, (*groups, *plan.steps)), *users.values()], dodo.doit_config if dodo else None)
    command = List(task_loader=loader, config=dodo.config if dodo else None, bin_name="modelkiln")
    database = {} if users and settings.get("status") else NO_DATABASE
    params = params_of(command, {**settings, **database}, command.config)
    with dodo.running() if dodo else contextlib.nullcontext():
        return int(command.execute(params, chosen))
