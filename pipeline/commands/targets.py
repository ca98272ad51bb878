"""Lets a command work on each of the chosen targets in turn."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from modelkiln_runtime.errors import KilnError
from pipeline.display.as_json import print_json
from pipeline.plan.plan import merged
from pipeline.project import Project, projects
from pipeline.registry.load import load
from pipeline.variables import Variables

Share = tuple[Project, list[str]]  # a target's project, and those of the command's tasks that it has


class ChosenTargets:
    """The projects of the registry in this folder. Leaving the `with` block prints the JSON of all of them."""

    def __init__(self, variables: Variables) -> None:
        self.projects = projects(load(Path.cwd()), variables)
        self.are_several = len(self.projects) > 1
        self._open = {project: contextlib.ExitStack() for project in self.projects}
        for project, stack in self._open.items():
            stack.enter_context(project)
        self._answers: dict[str, dict[str, Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        for stack in self._open.values():
            stack.close()
        if self._answers and not error:
            print_json(**({"targets": self._answers} if self.are_several else next(iter(self._answers.values()))))

    def answer(self, project: Project, **content: Any) -> None:
        """Takes one target's part of what `--json` prints."""
        self._answers[project.target.name] = content

    def each(self, tasks: Sequence[str] = (), headings: bool = False) -> Iterator[Share]:
        return self.in_turn(self.shares(tasks), headings)

    def in_turn(self, shares: Sequence[Share], headings: bool) -> Iterator[Share]:
        """Closes each project before the next one starts, since two targets may share a device."""
        for project, own in shares:
            if headings and self.are_several:
                print(f"[{project.target.name}]", flush=True)
            yield project, own
            self._open[project].close()

    def only(self, tasks: Sequence[str], everything: bool = False) -> Project:
        """Returns the project for a command that needs one target. The tasks may settle which it is."""
        found = [project for project, _ in self.shares(tasks, everything)]
        found[0].registry.target_name(",".join(project.target.name for project in found))
        return found[0]

    def shares(self, tasks: Sequence[str], everything: bool = False) -> list[Share]:
        """Leaves out the targets that have none of the tasks. A task that no target has is refused."""
        for task in tasks:
            self._refuse_other_targets_model(task)
        if not self.are_several:
            return [(self.projects[0], list(tasks))]
        if not tasks:
            return [(project, []) for project in self.projects if project.plan.steps] or [(self.projects[0], [])]
        everything = everything or self.projects[0].variables.all
        merged([project.plan for project in self.projects]).select(tasks, everything)
        shares = [(project, [task for task in tasks if _has(project, task, everything)]) for project in self.projects]
        return [(project, own) for project, own in shares if own]

    def _refuse_other_targets_model(self, task: str) -> None:
        name = task.split(":")[1] if ":" in task else None
        model = self.projects[0].registry.all_models.get(name or "")
        if model and not any(name in project.registry.models for project in self.projects):
            raise KilnError(f"{name} is for another target: add target={','.join(model.targets)}")


def _has(project: Project, task: str, everything: bool) -> bool:
    with contextlib.suppress(KilnError):
        project.plan.select([task], everything)
        return True
    return False
