"""Opens a release: every check first, and only then the pickles."""

import os
from collections.abc import Callable, Collection

from . import optional
from .errors import InputError, ReleaseError, first_line
from .format.manifest import Manifest, need_own_units, warp_unit
from .format.passes import read_passes
from .format.release import Release
from .lock import LOCK
from .run import compatibility
from .run.models import DrivingModel, MonitoringModel, NetworkModel, model_of
from .run.unit import Unit
from .run.unpacking import units_in


def load(
    folder: str | os.PathLike[str],
    camera: tuple[int, int] | None = None,
    *,
    check_tinygrad: bool = True,
    zeros: tuple[str, ...] = (),
    allow_unverified: bool = False,
) -> DrivingModel | MonitoringModel | NetworkModel:
    """Loads the release in `folder`, for frames of the size `camera`.

    `check_tinygrad=False` accepts a tinygrad with another fingerprint, and relies on the selftest alone.
    `zeros` names the inputs that are zero whenever a call leaves them out.
    `allow_unverified=True` accepts a cross-build that has not passed `verify`, and runs no selftest on it.
    """
    with Release(folder) as release, LOCK:
        manifest = release.manifest
        need_own_units(manifest)
        warp = _warp_for(manifest, camera)
        wanted = [name for name in manifest.units if name == warp or not name.startswith("warp_")]
        units = checked_units(release, wanted, check_tinygrad, allow_unverified)
        sizes = {warp_unit(size): (size, manifest.model_size) for size in manifest.cameras}
        if quickest := _cuda_graphs():
            units = {name: quickest(unit, sizes.get(name)) for name, unit in units.items()}
    return model_of(manifest, units, warp, zeros)


def checked_units(
    release: Release, names: Collection[str], check_tinygrad: bool = True, allow_unverified: bool = False
) -> dict[str, Unit]:
    """Loads these of the release's units, or of its exports', once the files and this machine are found right."""
    manifest, entries = release.manifest, release.manifest.every_unit()
    problems = [problem for name in manifest.files for problem in release.problems(name)]
    if not problems and check_tinygrad and (problem := compatibility.tinygrad_problem(manifest.toolchain)):
        problems = [f"{problem}, or pass check_tinygrad=False to rely on the selftest"]
    if problem := problems[0] if problems else compatibility.device_problem(manifest.toolchain):
        raise ReleaseError(f"cannot load {manifest.model}: {problem}")
    digests, files = _selftest_digests(release, allow_unverified), dict.fromkeys(entries[name].file for name in names)
    units = {name: unit for file in files for name, unit in units_in(release, file).items() if name in names}
    for name, unit in units.items():  # once all are in, so that one that disturbs another is found
        if digests and (problem := selftest_problem(name, unit, digests[name])):
            raise ReleaseError(f"cannot load {manifest.model}: {problem}")
    return units


@optional.way("CUDA graphs")
def _cuda_graphs() -> Callable[..., Unit]:
    from .fast import cuda_graph

    return cuda_graph.quickest


def _selftest_digests(release: Release, allow_unverified: bool) -> dict[str, str]:
    manifest = release.manifest
    if not manifest.toolchain.cross:
        return {name: entry.selftest for name, entry in manifest.every_unit().items()}
    if not (passes := read_passes(release.folder, manifest)) and not allow_unverified:
        raise ReleaseError(
            f"cannot load {manifest.model}: it was cross-built and has not passed on its hardware: "
            f"run `python -m modelkiln_runtime verify {release.folder}` here, or pass allow_unverified=True"
        )
    return {name: each.selftest for name, each in passes.items()}


def selftest_problem(name: str, unit: Unit, expected: str) -> str | None:
    try:
        digest = unit.selftest()
    except Exception as error:
        return f"{name} does not run here ({first_line(error)}): rebuild it with this tinygrad and device"
    if digest != expected:
        return (
            f"{name} computes differently here (selftest {digest[:12]}, not {expected[:12]}): "
            "rebuild it with this tinygrad and device"
        )
    return None


def _warp_for(manifest: Manifest, camera: tuple[int, int] | None) -> str | None:
    if camera is None:
        return warp_unit(manifest.cameras[0]) if len(manifest.cameras) == 1 else None
    if not manifest.has_warp:
        return None
    if tuple(camera) not in manifest.cameras:
        cameras = ", ".join(map(str, manifest.cameras)) or "no camera"
        raise InputError(f"{manifest.model} was released for {cameras}, not {camera!r}: add it to `cameras` and build")
    return warp_unit(camera)
