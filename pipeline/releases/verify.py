"""Verifies a release under its target's tinygrad, and against the registry that it should stand for."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import write_durably
from modelkiln_runtime.format import export_manifest
from modelkiln_runtime.format.manifest import MEASUREMENTS, TWIN, Manifest
from modelkiln_runtime.format.passes import write_passes
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.verify import Verdict
from pipeline.plan.paths import Paths
from pipeline.project import Project
from pipeline.registry.load import Registry, RegistryModel
from pipeline.releases import passes
from pipeline.ssh.connection import DeviceError
from pipeline.target import environment
from pipeline.target.calls import call
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from pipeline.variables import Variables
from stages.protocol.params import File, Query
from stages.protocol.tools import CopyTuned, Verify
from stages.protocol.twin import ON_THE_DEVICE, TwinUnitFiles, VerifyTwin

T = TypeVar("T")


class Verifier(contextlib.ExitStack):
    """With no target, a release is verified under the registry's target that it was built for, if there is one.

    It uses a target's `ssh`. To keep a cross-build's pass, it takes the target's lock.
    """

    def __init__(self, registry: Registry | None, target: Target | None) -> None:
        super().__init__()
        self._registry, self._target = registry, target
        self._servers = self.enter_context(contextlib.closing(ForkServers()))
        self._projects: dict[Variables, Project] = {}
        self._outlasted: list[Toolchain] = []  # each keeps a car's device open for minutes, so only once

    def verdict(self, folder: Path, model: RegistryModel | None) -> Verdict:
        if model and not folder.exists():
            is_other = self._registry and self._target and [self._target.name] != self._registry.target_names()
            variables = Variables(target=self._target.name if self._target and is_other else None)
            return Verdict((f"it has no release: run {variables.command(f'release:{model.name}')}",))
        problems: list[str] = []
        try:
            manifest = _manifest(folder)
            problems = camera_problems(model, manifest) if model else []
            found = self._verify(folder, manifest, self._twin_units(manifest))
        except DeviceError:  # a device that cannot be reached is no fault of this release
            raise
        except KilnError as error:
            found = Verdict((str(error),))
        return dataclasses.replace(found, problems=(*problems, *found.problems))

    def tune(self, folder: Path, copy: Path) -> int:
        """Returns the number of kernels that were tuned."""
        query = CopyTuned(File(os.path.abspath(folder)), File(os.path.abspath(copy)))
        return self._call(folder, _manifest(folder), query)

    def _twin_units(self, manifest: Manifest) -> list[Path]:
        """No release holds a twin, which is as large as its model. Its units stay in the project."""
        if not self._registry:
            return []
        kept = Paths(self._registry.root, manifest.target).build(manifest.model).file(ON_THE_DEVICE).path
        try:
            built = {each: TwinUnitFiles(each).toolchain.read() for each in sorted(kept.glob("*"))}
        except (OSError, ValueError):
            raise KilnError(f"its twin in {kept} is damaged: build it again") from None
        # After a build that failed, they may be newer than the release.
        return [each for each, tools in built.items() if tools.tinygrad == manifest.toolchain.tinygrad]

    def _twin_problem(self, folder: Path, manifest: Manifest, units: Sequence[Path]) -> str | None:
        for unit in units:
            try:
                if not self._call(folder, manifest, VerifyTwin(File(unit.absolute()))):
                    break
            except DeviceError:
                raise
            except KilnError as error:
                return f"{TWIN}: with live weights, {unit.name} fails on this device: {error}"
        return None

    def _verify(self, folder: Path, manifest: Manifest, twin: Sequence[Path]) -> Verdict:
        measured, is_export = folder / MEASUREMENTS, export_manifest.is_one(folder)
        gets_a_pass = manifest.toolchain.cross and not is_export
        before = _content(measured)
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
            copy = File(f"{scratch}/{MEASUREMENTS}")
            query = Verify(
                File(os.path.abspath(folder)), copy if gets_a_pass else None, manifest.toolchain not in self._outlasted
            )
            problem = None if is_export else self._twin_problem(folder, manifest, twin)
            found = Verdict((problem,)) if problem else self._call(folder, manifest, query)
            if found.selftests and not found.problems:
                self._outlasted.append(manifest.toolchain)
            if not gets_a_pass:
                return found
            if problem:
                write_passes(folder, {})
            after = _content(measured if problem else copy.path)
        if after != _content(measured):  # the pass was written into a copy, so bring it back
            write_durably(measured, after)
        if (found.step_ms or after != before) and self._registry and manifest.target in self._registry.targets:
            passes.keep(Paths(self._registry.root, manifest.target), folder, manifest)
        return found

    def _call(self, folder: Path, manifest: Manifest, query: Query[T]) -> T:
        registry, target, tools = self._registry, self._target, manifest.toolchain
        if not target and registry and manifest.target in registry.targets:
            target = Target.of(registry, manifest.target)
        if not target:
            return call(self._servers, environment.launch_for(tools), query)
        if registry and target.ssh and not export_manifest.is_one(folder):  # an export is checked where it lies
            if (variables := Variables(target=target.name, cross=tools.cross)) not in self._projects:
                self._projects[variables] = self.enter_context(Project(registry, variables))
            if device := self._projects[variables].device:
                return device.call(query)
        return call(self._servers, environment.launch(target.with_cross(tools.cross), own_python=False), query)


def _manifest(folder: Path) -> Manifest:
    with export_manifest.opened(folder) as release:
        return release.manifest


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def camera_problems(model: RegistryModel, manifest: Manifest) -> list[str]:
    if not manifest.has_warp:
        return []
    return [
        f"the registry declares the camera {width}x{height}, and the release lacks it: build it again"
        for width, height in model.cameras
        if (width, height) not in manifest.cameras
    ]
