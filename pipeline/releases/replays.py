"""Finds the releases that `infer` was given, and for each a place that can run it: its tinygrad and its device."""

import contextlib
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import export_manifest, parts
from modelkiln_runtime.format.manifest import Manifest
from pipeline.plan.paths import Paths
from pipeline.project import Project
from pipeline.registry.load import Registry
from pipeline.releases.publish.objections import staleness
from pipeline.target import environment
from pipeline.target.calls import call
from pipeline.target.fork_servers import ForkServers, Listener
from pipeline.target.target import Target
from pipeline.text import suggest
from pipeline.variables import Variables
from stages.protocol.failures import StageFailed
from stages.protocol.footage import Overrides
from stages.protocol.infer import MakeTape, Replay, Replayable, Replayed
from stages.protocol.params import File, Query, Uses
from stages.protocol.subject import Subject

T = TypeVar("T")
_DEVICE_TIMEOUT_S = 24 * 3600.0


@dataclass(frozen=True)
class Entrant:
    """One of the models of a replay."""

    label: str  # what the user called it
    subject: Subject
    project: Project | None  # the target that runs it; with no registry there is none
    stale: str | None  # why a build would replace it

    @property
    def manifest(self) -> Manifest:
        return self.subject.manifest

    @property
    def remarks(self) -> tuple[str, ...]:
        remarks = []
        if self.stale and self.project:
            build = self.project.variables.command(f"release:{self.manifest.model}")
            remarks.append(f"is stale ({self.stale}), so this is its old release: run {build}")
        if self.subject.export and len(self.manifest.exports) > 1:
            remarks.append(f"runs as its {self.subject.export} export: for another, name that one's manifest")
        return (*remarks, *["has made-up weights, so its outputs mean nothing"] * self.manifest.synthetic)

    def replayable(self, scratch: Path) -> Replayable:
        """An export may lie among a hundred others, so only its own files are linked into `scratch`, to be sent."""
        if not export_manifest.is_one(path := self.subject.path):
            return Replayable(File(os.path.abspath(path)))
        scratch.mkdir()
        with export_manifest.opened(path) as export:
            own = {path.name, *(export.path_of(name).name for name in export.manifest.files)}
        for file in path.absolute().parent.iterdir():
            if file.name in own or parts.whole_of(file.name) in own:
                (scratch / file.name).symlink_to(file)
        return Replayable(File(scratch), path.name)


class Replays(contextlib.ExitStack):
    def __init__(self, registry: Registry | None, variables: Variables, listen: Listener) -> None:
        super().__init__()
        self._registry, self._variables, self._listen = registry, variables, listen
        self._servers = self.enter_context(contextlib.closing(ForkServers()))
        self._projects: dict[tuple[str, bool], Project] = {}

    def entrant(self, label: str, path: Path, target: str | None = None) -> Entrant:
        """`target` is given for a model of the registry."""
        manifest = (subject := Subject.at(path)).manifest
        if not self._registry:
            return Entrant(label, subject, None, None)
        project = self._project_for(self._registry, label, manifest, target)
        home = self._project(self._registry, target, manifest.toolchain.cross) if target else project
        is_own = os.path.realpath(home.paths.release(manifest.model)) == os.path.realpath(path)
        stale = staleness(home, manifest) if is_own and f"release:{manifest.model}" in home.plan.steps else None
        return Entrant(label, subject, project, stale)

    def _project_for(self, registry: Registry, label: str, manifest: Manifest, own: str | None) -> Project:
        """Takes the first target that has the release's kind of device and its very tinygrad."""
        tools, chosen = manifest.toolchain, registry.target_names(self._variables.target)
        first = [own] if own else chosen if self._variables.target else [manifest.target, *chosen]
        for name in dict.fromkeys([*first, *registry.settings.targets, manifest.target]):
            if name in registry.targets and Target.of(registry, name).device == tools.device:
                project = self._project(registry, name, tools.cross)
                try:
                    if project.toolchains[Uses.TINYGRAD]["tinygrad"] == tools.tinygrad:
                        return project
                except KilnError:
                    if name == first[0]:  # another target's missing tinygrad is no matter here
                        raise
        raise KilnError(
            f"{label} was built for {tools.device} with the tinygrad {tools.tinygrad[:12]}, and no target has both: "
            f"{'build it again, or ' * bool(own)}add one whose `tinygrad` is a folder with that one"
            + (f" (commit {manifest.tinygrad_commit[:12]})" if manifest.tinygrad_commit else "")
        )

    def _project(self, registry: Registry, name: str, cross: bool) -> Project:
        if (name, cross) not in self._projects:
            is_usual = cross == Target.of(registry, name).cross
            variables = msgspec.structs.replace(
                self._variables,
                target=None if [name] == registry.target_names() else name,
                cross=None if is_usual else cross,
            )
            self._projects[name, cross] = self.enter_context(Project(registry, variables))
        return self._projects[name, cross]

    def run(
        self, entrants: Sequence[Entrant], footage: File, overrides: Overrides, scratch: Path
    ) -> tuple[tuple[Replayed, ...], tuple[str, ...]]:
        """Replays each in turn, and returns what they wrote into `scratch`, with their notes."""
        _check_inputs(entrants, overrides)
        replayed, notes = [], list[str]()
        for index, entrant in enumerate(entrants):
            release, outputs = entrant.replayable(scratch / f"{index}.export"), File(scratch / f"{index}.outputs")
            tape = File(scratch / "tape") if entrant.project and entrant.project.device else None
            if tape:
                notes += self.here(MakeTape(release, footage, overrides, tape))
            try:
                notes += self._on_device(entrant, Replay(release, tape or footage, overrides, bool(tape), outputs))
            except StageFailed as error:
                raise KilnError(f"{entrant.label}: {error}") if len(entrants) > 1 else error from None
            if tape:
                tape.path.unlink()
            replayed.append(Replayed(entrant.label, release, outputs, entrant.remarks, File(scratch / str(index))))
        return tuple(replayed), tuple(notes)

    def here(self, query: Query[T]) -> T:
        """Runs a query under this Python, which has the libraries for footage."""
        return call(self._servers, environment.launch_as_caller({}), query, math.inf, listen=self._listen)

    def _on_device(self, entrant: Entrant, query: Query[T]) -> T:
        project, tools = entrant.project, entrant.manifest.toolchain
        if project and project.device:
            return project.device.call(query, _DEVICE_TIMEOUT_S, self._listen)
        launch = project.launch(Uses.DEVICE) if project else environment.launch_for(tools)
        return call(self._servers, launch, query, math.inf, listen=self._listen)


def _check_inputs(entrants: Sequence[Entrant], overrides: Overrides) -> None:
    """Each model takes those of the user's inputs that it has, so only one that none has is a mistake."""
    known: dict[str, object] = {}
    for wiring in (entrant.subject.wiring for entrant in entrants):
        known |= wiring.given | ({"desire": None} if wiring.driving else {})
    for name in overrides.inputs:
        if name not in known:
            who = "the model takes no" if len(entrants) == 1 else "no model takes an"
            raise KilnError(f"{who} input named {name}: {suggest(name, known)}")


def results_folders(entrants: Sequence[Entrant], paths: Paths) -> list[str]:
    """Names each model's folder. Two releases of one model get `mine` and `mine@2`, and the registry's comes first."""
    taken, places = Counter[str](), {}
    for entrant in sorted(entrants, key=lambda each: each.label != each.manifest.model):
        taken[folder := paths.inferred(as_folder_name(entrant.manifest.model))] += 1
        places[entrant.label] = folder if taken[folder] == 1 else f"{folder}@{taken[folder]}"
    return [places[entrant.label] for entrant in entrants]


def as_folder_name(name: str) -> str:
    """A manifest may come from anywhere, and its names must not lead out of our folder."""
    return re.sub(r"^\.|^$|[/\0]", "_", name)
