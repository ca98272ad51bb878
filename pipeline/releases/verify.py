"""Verifies a release under its target's tinygrad, and against the registry that it should stand for."""

import dataclasses
import os
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import Manifest
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.verify import Verdict
from pipeline.registry.load import Model, Registry
from pipeline.target import environment
from pipeline.target.calls import call
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from stages.protocol.tools import Verify


def verdict(
    servers: ForkServers, folder: Path, registry: Registry | None, target: Target | None, model: Model | None
) -> Verdict:
    if model and not folder.exists():
        return Verdict((f"it has no release: run `modelkiln release:{model.name}`",))
    problems: list[str] = []
    try:
        with Release(folder) as release:
            manifest = release.manifest
        problems = _lacking_cameras(model, manifest) if model else []
        launch = launch_for(manifest, registry, target)
        found = call(servers, launch, Verify(os.path.abspath(folder)))
    except KilnError as error:
        found = Verdict((str(error),))
    return dataclasses.replace(found, problems=(*problems, *found.problems))


def launch_for(manifest: Manifest, registry: Registry | None, target: Target | None) -> environment.Launch:
    tools = manifest.toolchain
    if not target and registry and manifest.target in registry.targets:
        target = Target.of(registry, manifest.target)
    if target:
        return environment.launch(target.with_cross(tools.cross), own_python=False)
    return environment.launch_as_caller(tools.env if tools.cross else {"DEV": str(tools.dev)})


def _lacking_cameras(model: Model, manifest: Manifest) -> list[str]:
    if manifest.family == "network":  # it has no use for them
        return []
    return [
        f"the registry declares the camera {width}x{height}, and the release lacks it: build it again"
        for width, height in model.cameras
        if (width, height) not in manifest.cameras
    ]
