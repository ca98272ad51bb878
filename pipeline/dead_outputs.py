"""Finds the outputs that the registry no longer asks for, and the staged files that must never be removed."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from modelkiln_runtime.errors import KilnError
from pipeline import own_files
from pipeline.plan.fetch_steps import LocalFetchStep
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.registry.sources import Local
from pipeline.state import receipts


def _with_parents(paths: Iterable[str]) -> set[str]:
    return {str(each) for path in map(Path, paths) for each in (path, *path.parents)}


def _local_sources(project: Project) -> list[Local]:
    models = (*project.registry.all_models.values(), *project.registry.models.values())  # an eGPU's have other files
    sources = (source for model in models for source in model.sources.values())
    return [source for source in sources if isinstance(source, Local)]


def refuse_overwriting(project: Project, steps: Iterable[Step]) -> None:
    """Refuses a source file that lies among a step's outputs, since the step would replace or remove it."""
    sources = {os.path.realpath(source.path): source.label for source in _local_sources(project)}
    held = _with_parents(sources)
    for step in steps if sources else ():
        for path in held.intersection(map(os.path.realpath, step.outputs.values())):
            label = next(label for source, label in sources.items() if Path(source).is_relative_to(path))
            raise KilnError(f"{step.name} would replace {label}, which the registry builds from: move it out of there")


class StagedFiles:
    """The user's source files, which are protected even if they lie among the outputs."""

    def __init__(self, project: Project) -> None:
        fetches = [step for step in project.plan.steps.values() if isinstance(step, LocalFetchStep)]
        files = [path for step in fetches for path in project.inputs(step).values()]
        files += [str(source.path) for source in _local_sources(project)]
        self._held = _with_parents([*files, *map(os.path.realpath, files)])

    def is_within(self, path: str) -> bool:
        return path in self._held or os.path.realpath(path) in self._held


class Written(NamedTuple):
    """A file, or a folder with the names of the files in it that modelkiln wrote."""

    path: str
    own: set[str]


def dead_outputs(project: Project) -> Iterator[Written]:
    """Yields the outputs of each model, camera, component or export that has left the registry."""
    paths, proofs = project.paths, dict[str, list[receipts.Proof]]()  # by model
    for receipt, proof in _dead_receipts(project):
        proofs.setdefault(receipt.parent.name, []).append(proof)
    live = [path for step in project.plan.steps.values() for path in step.outputs.values()]
    for model in proofs:
        yield from _left_behind(project, model, live, proofs[model])
    for entry in (*_entries(paths.replaced("")), *_entries(paths.release(""))):
        # A release that is copied under another name, or from another target, belongs to the user.
        own = own_files.of_release(entry.path, model=entry.name, target=paths.target)
        if own and entry.name not in project.registry.models:
            yield Written(entry.path, own)


def dropped_outputs(project: Project, step: Step) -> list[Written]:
    """Returns what a step wrote in its last run and writes no more, as when a target's `optimize` is switched off."""
    proof, folder = receipts.proof(project.paths.receipt(step.name)), project.paths.build(step.model).folder
    own = tuple(f"{path}/" for path in step.outputs.values())
    if not proof or all(f"{folder}/{name}/".startswith(own) for name in proof.files or ()):
        return []
    live = [path for each in (step, *project.plan.steps.values()) for path in each.outputs.values()]
    staged = StagedFiles(project)
    return [each for each in _left_behind(project, step.model, live, [proof]) if not staged.is_within(each.path)]


def _left_behind(project: Project, model: str, live: list[str], proofs: list[receipts.Proof]) -> Iterator[Written]:
    """Yields what these receipts show in a model's build folder, apart from the `live` paths."""
    folder = project.paths.build(model).folder

    def was_written(file: str) -> bool:
        if not os.path.isfile(file) or os.path.islink(file):
            return False
        name, digest = os.path.relpath(file, folder), project.digests.file(file)
        return any(each.covers(name, digest) for each in proofs)

    for path in _others(folder, live):
        if was_written(path):
            yield Written(path, {own_files.ITSELF})
        elif own := {name for name in own_files.names_in(path) if was_written(f"{path}/{name}")}:
            yield Written(path, own)


def dead_records(project: Project) -> Iterator[str]:
    """The logs and receipts of steps that are gone."""
    for receipt, _ in _dead_receipts(project):
        yield from (project.paths.log(f"{receipt.stem}:{receipt.parent.name}"), str(receipt))


def _dead_receipts(project: Project) -> Iterator[tuple[Path, receipts.Proof]]:
    live, unknown = set(map(project.paths.receipt, project.plan.steps)), _unknown_models(project)
    for path in project.paths.receipts():
        if str(path) not in live and path.parent.name not in unknown and (proof := receipts.proof(str(path))):
            yield path, proof


def _unknown_models(project: Project) -> set[str]:
    """Returns the models whose staged folders are missing, so that their components cannot be known."""
    return {step.model for step in project.plan.steps.values() if step.refusal}


def _others(folder: str, live: Iterable[str]) -> Iterator[str]:
    """Yields the outermost paths in the folder, or else the folder itself, that hold none of the `live` ones."""
    kept = {path for path in live if path.startswith(f"{folder}/")}
    above, pending = _with_parents(kept), [folder]
    while pending:
        if (path := pending.pop(0)) not in above:
            yield path
        elif path not in kept and not os.path.islink(path):
            pending += (entry.path for entry in _entries(path))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    return sorted(os.scandir(folder), key=lambda entry: entry.name) if os.path.isdir(folder) else []
