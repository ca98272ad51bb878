"""`doit list`: the groups, and with --all every task."""

from collections.abc import Mapping, Sequence
from typing import Any

from doit.cmd_list import List
from doit.task import Task

from pipeline.project import Project
from pipeline.tasks.loader import NO_DATABASE, Loader, params_of

_PURPOSES = {
    "fetch": "bring the ONNX files in and check their hashes",
    "metadata": "read shapes and slices, and refuse what cannot be built",
    "prepare": "rewrite each graph for the target",
    "compile": "capture and pickle each unit",
    "validate": "hold each unit against an independent reference",
    "selftest": "record each unit's digest on fixed inputs",
    "bundle": "write each export's files, not yet trusted",
    "export": "write and validate each fork's own format",
    "split": "cut oversized files into parts",
    "release": "replace each release folder, whole or not at all",
    "tune": "search kernel options on the device, for minutes=5",
}


def print_tasks(project: Project, names: Sequence[str], settings: Mapping[str, Any]) -> int:
    """`settings` are those of doit's `list`, under doit's names."""
    plan, groups = project.plan, project.plan.groups()

    def task_of(name: str) -> Task:
        members, kind = groups.get(name, [name]), name.partition(":")[0]
        return Task(
            name,
            None,
            task_dep=plan.needs.get(name, members),
            uptodate=[lambda: all(project.is_fresh(plan.steps[member]) for member in members)],
            subtask_of=None if name == kind else kind,
            doc=_PURPOSES.get(name),
        )

    command = List(task_loader=Loader(), bin_name="modelkiln")
    command.loader.tasks = [task_of(name) for name in (*groups, *plan.steps)]
    chosen = [step.name for step in plan.select(names, everything=True).steps] if names else []
    params = params_of(command, {**settings, **NO_DATABASE, **({"subtasks": False} if chosen else {})})
    return int(command.execute(params, chosen))
