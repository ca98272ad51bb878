"""What is under artifacts/<target> that the registry no longer asks for, and what may never be removed."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import manifest
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.registry.sources import Local


def _with_parents(paths: Iterable[str]) -> set[str]:
    return {str(each) for path in map(Path, paths) for each in (path, *path.parents)}


def _local_sources(project: Project) -> list[Local]:
    sources = (source for model in project.registry.models.values() for source in model.sources.values())
    return [source for source in sources if isinstance(source, Local)]


def refuse_overwriting(project: Project, steps: Iterable[Step]) -> None:
    """A step replaces its outputs whole, and removes them when it fails."""
    sources = {os.path.realpath(source.path): source.label for source in _local_sources(project)}
    held = _with_parents(sources)
    for step in steps if sources else ():
        for path in held.intersection(map(os.path.realpath, step.outputs.values())):
            label = next(label for source, label in sources.items() if Path(source).is_relative_to(path))
            raise KilnError(f"{step.name} would replace {label}, which the registry builds from: move it out of there")


class Staged:
    """The user's own files, even where they keep them among the outputs."""

    def __init__(self, project: Project) -> None:
        fetches = [step for step in project.plan.steps.values() if step.find_inputs]
        files = [path for step in fetches for path in project.inputs(step).values()]
        files += [str(source.path) for source in _local_sources(project)]
        self._held = _with_parents([*files, *map(os.path.realpath, files)])

    def is_within(self, path: str) -> bool:
        return path in self._held or os.path.realpath(path) in self._held


def dead_outputs(project: Project) -> Iterator[str]:
    """Of a model, a camera, a component or an export that has left the registry."""
    paths, steps = project.paths, project.plan.steps.values()
    unknown = [paths.build(model).folder for model in _unknown_models(project)]
    yield from _others(paths.build("").folder, [*unknown, *(path for step in steps for path in step.outputs.values())])
    yield from (each.path for each in _entries(paths.replaced("")) if each.name not in project.registry.models)
    for release in _entries(paths.release("")):
        if release.name not in project.registry.models and os.path.exists(f"{release.path}/{manifest.NAME}"):
            yield release.path


def dead_records(project: Project) -> Iterator[str]:
    """The receipts and logs of steps that are gone."""
    for path_of in (project.paths.receipt, project.paths.log):
        unknown = [os.path.dirname(path_of(f"task:{model}")) for model in _unknown_models(project)]
        yield from _others(str(Path(path_of("task:model")).parents[1]), [*unknown, *map(path_of, project.plan.steps)])


def _unknown_models(project: Project) -> set[str]:
    """Their staged folders are away, so nothing tells which components they have."""
    return {step.model for step in project.plan.steps.values() if step.refusal}


def _others(folder: str, live: Iterable[str]) -> Iterator[str]:
    kept = set(live)
    above = _with_parents(kept)
    pending = [os.path.normpath(folder)]
    while pending:
        for entry in _entries(pending.pop(0)):
            if entry.path not in above:
                yield entry.path
            elif entry.path not in kept and entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    return sorted(os.scandir(folder), key=lambda entry: entry.name) if os.path.isdir(folder) else []
