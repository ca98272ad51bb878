"""The folders under artifacts/ of targets that have left the registry, for `clean --prune`."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from modelkiln_runtime.files import remove
from pipeline import own_files
from pipeline.plan.paths import Paths
from pipeline.project import Project
from pipeline.registry.load import Registry
from pipeline.variables import Variables


def unclaimed_folders(registry: Registry) -> Iterator[Paths]:
    """Yields the folders with receipts that no target leads to. A built-in target never leaves the registry."""
    claimed = [each for name in registry.targets if os.path.isdir(each := Paths(registry.root, name).folder)]
    for folder in sorted(Path(Paths(registry.root, "").folder).glob("*")):
        paths = Paths(registry.root, folder.name)
        if not folder.is_symlink() and paths.receipts() and not any(map(folder.samefile, claimed)):
            yield paths


def was_a_target(paths: Paths) -> bool:
    """Only a release's manifest names its target, and so tells such a folder from a user's copy of another."""
    releases = (each for folder in (paths.release(""), paths.replaced("")) for each in Path(folder).glob("*"))
    return any(own_files.of_release(str(release), target=paths.target) for release in releases)


def without_models(registry: Registry, name: str) -> Project:
    """Returns a project for the former target in which every output is dead. Its device is of no account."""
    variables = Variables(target=name)
    project = Project(replace(registry, targets=registry.targets | {name: registry.targets["cpu"]}), variables)
    project.registry = replace(project.registry, models={})
    return project


def remove_bookkeeping(paths: Paths) -> None:
    """Removes what every build writes for itself, and then the folders that are left empty."""
    for path in (paths.digests, paths.idle_run, paths.timeline, paths.junit, paths.tinygrad_table(""), paths.lock):
        remove(path)
    for folder, _, _ in os.walk(paths.folder, topdown=False):
        with contextlib.suppress(OSError):  # it holds other files
            os.rmdir(folder)
