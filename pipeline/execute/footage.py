"""Copies footage from a device to this machine, which decodes it. Each file is copied only once."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.plan.footage import Footage, FootageStep, OnDevice
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.registry.load import Registry
from pipeline.ssh.connection import DeviceError
from pipeline.target.target import Target
from pipeline.text import suggest
from pipeline.variables import Variables
from stages.protocol.footage import CopyFootage, DeviceFile, ListFootage
from stages.protocol.params import File


def bring(text: str, registry: Registry | None, variables: Variables) -> Path:
    """Takes footage as the command line names it, and returns its path on this machine."""
    if (local := Footage(Path(os.path.abspath(text)))).is_here():
        return local.path
    if registry:
        for name in registry.target_names(variables.target):
            footage = Footage.named(text, Path.cwd(), Target.of(registry, name))
            if footage.origin:
                with _project_for(footage.origin, registry, variables) as project:
                    _copy(project, footage.origin, footage.path)
                return footage.path
    raise KilnError(f"{text} is not there: name a video, a picture, a folder or a route")


def bring_for(project: Project, steps: Iterable[Step]) -> None:
    """A build takes only a route's first segment, and never asks again: a device soon deletes its old drives."""
    for footage in (step.footage for step in steps if isinstance(step, FootageStep)):
        if footage and footage.origin and not footage.path.exists():
            with contextlib.ExitStack() as stack:
                owner = project
                if footage.origin.target != project.target.name:
                    owner = stack.enter_context(_project_for(footage.origin, project.registry, project.variables))
                _copy(owner, footage.origin, footage.path, most_segments=1)


def _project_for(origin: OnDevice, registry: Registry, variables: Variables) -> Project:
    if origin.target not in registry.targets:
        hint = suggest(origin.target, registry.targets)
        raise KilnError(f"footage is on {origin.target}, which is no target: {hint}")
    return Project(registry, msgspec.structs.replace(variables, target=origin.target))


def _copy(project: Project, origin: OnDevice, copy: Path, most_segments: int | None = None) -> None:
    if not project.device:
        raise KilnError(f"footage is on {origin.target}, which has no `ssh`: give it one, or name a path here")
    try:
        segments = project.device.call(ListFootage(origin.path))
    except DeviceError:
        if not copy.exists():
            raise
        print(f"the device of {origin.target} does not answer: taking what was copied from it before", file=sys.stderr)
        return
    if not segments and not copy.exists():
        raise KilnError(
            f"{origin.path} is not there, on this machine or on the device of {origin.target}: "
            "name a video, a segment's folder or a route"
        )
    copy.parent.mkdir(parents=True, exist_ok=True)
    for files in segments[:most_segments]:
        if lacking := tuple(each for each in files if not _is_copy(copy.parent / each.place, each)):
            megabytes = sum(each.size for each in lacking) / 1e6
            print(f"copying {os.path.dirname(lacking[0].path)} from the device: {megabytes:.1f} MB", file=sys.stderr)
            with tempfile.TemporaryDirectory(prefix=".copying-", dir=copy.parent) as scratch:
                project.device.call(CopyFootage(lacking, File(arrived := Path(scratch, "files"))))
                for each in lacking:
                    os.utime(arrived / each.place, (each.modified, each.modified))
                _move_in(arrived / copy.name, copy)


def _is_copy(path: Path, file: DeviceFile) -> bool:
    return path.exists() and (path.stat().st_size, int(path.stat().st_mtime)) == (file.size, file.modified)


def _move_in(new: Path, place: Path) -> None:
    """A new segment arrives whole, so an interrupted copy leaves none that lacks a file."""
    if new.is_dir() and place.is_dir():
        for entry in list(new.iterdir()):
            _move_in(entry, place / entry.name)
    else:
        new.replace(place)
