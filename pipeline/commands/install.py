"""`install` puts one export in a folder on the target's device, so that it can be driven before it is published."""

import os
import posixpath
import shlex
from pathlib import Path
from typing import TypeVar

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import export_manifest, parts
from modelkiln_runtime.format.manifest import Manifest, unchecked_controls
from modelkiln_runtime.format.release import Release
from pipeline.commands.parser import CommandArgument, Options, UsageError, command, flag
from pipeline.commands.targets import ChosenTargets
from pipeline.project import Project
from pipeline.releases.publish.objections import staleness
from pipeline.target import environment
from pipeline.target.calls import call
from pipeline.text import suggest
from stages.protocol.install import FindInstall, Install, Undo
from stages.protocol.params import File, Query

T = TypeVar("T")


@command(
    CommandArgument("model", nargs="?", metavar="MODEL", help="with --undo, the default is the last one installed"),
    CommandArgument("--to", required=True, metavar="FOLDER", help="on the target's device; other files are left alone"),
    CommandArgument("--format", help="the export, if the model has several"),
    CommandArgument(
        "--allow", action="append", default=[], choices=("unchecked", "synthetic"), help="as for `publish`"
    ),
    flag("--undo", help="put back what the install replaced"),
    variables=("target", "cross"),
)
def install(options: Options) -> int:
    model = options.model
    if not model and not options.undo:
        raise UsageError("name the model to install")
    with ChosenTargets(options.variables) as targets:
        known = targets.projects[0].registry.all_models
        if model not in known and not options.undo:
            raise KilnError(f"there is no model {model}: {suggest(model, known)}")
        project = targets.only([f"release:{model}"] if model in known else [])
        folder = _folder(project, options.to)
        if options.undo:
            print(*_on_device(project, Undo(folder, _on_device(project, FindInstall(folder, model)))), sep="\n")
        else:
            if project.device:
                project.device.confirm()  # a new toolchain there makes the release stale
            print(*_on_device(project, _request(project, options, folder)), sep="\n")
            target = f" target={project.target.name}" if options.variables.target else ""
            print(f"to go back: modelkiln install {model} --to {shlex.quote(folder)} --undo{target}")
    return 0


def _folder(project: Project, given: str) -> str:
    if not given or (project.device and not posixpath.isabs(given)):
        raise UsageError("--to takes a folder's whole path on the device, such as /data/models")
    return posixpath.normpath(given) if project.device else os.path.abspath(given)


def _on_device(project: Project, query: Query[T]) -> T:
    if project.device:
        return project.device.call(query)
    return call(project.servers, environment.launch(project.target, own_python=False), query)


def _request(project: Project, options: Options, folder: str) -> Install:
    model, release = options.model, Path(project.paths.release(options.model))
    build = project.variables.command(f"release:{model}")
    if not release.is_dir():
        raise KilnError(f"{model} has no release yet: run {build}")
    with Release(release) as opened:
        manifest = opened.manifest
    if cause := staleness(project, manifest):
        raise KilnError(f"the release of {model} is stale ({cause}): run {build}")
    if (controls := unchecked_controls(manifest)) and "unchecked" not in options.allow:
        raise KilnError(f"validation could not check {', '.join(controls)} of {model}: mend that, or --allow unchecked")
    if manifest.synthetic and manifest.toolchain.dev.fits_a_car and "synthetic" not in options.allow:
        raise KilnError(f"the weights of {model} are made up, so it must not drive: take another, or --allow synthetic")
    export = _export(manifest, options.format)
    name = export_manifest.name_of(model, export)
    return Install(folder, model, name, _files(manifest, export, release) | {name: (File(release / export / name),)})


def _export(manifest: Manifest, asked: str | None) -> str:
    if not manifest.exports:
        raise KilnError(f"{manifest.model} has no export: give it the `exports` that your fork loads, and build it")
    if asked not in manifest.exports and (asked or len(manifest.exports) > 1):
        raise KilnError(f"give --format one of the exports of {manifest.model}: {', '.join(manifest.exports)}")
    return asked or next(iter(manifest.exports))


def _files(manifest: Manifest, export: str, release: Path) -> dict[str, tuple[File, ...]]:
    """A fork loads chunks as they are. Parts are only for an upload, so they are joined."""
    files: dict[str, tuple[str, ...]] = {}
    for name in export_manifest.of_export(manifest, export).files:
        entry = manifest.files[name]
        if parts.index_name(name, "chunks") in entry.index:
            files |= {piece: (piece,) for piece in entry.parts | entry.index}
        else:
            files[name] = tuple(entry.pieces(name))
    return {
        export_manifest.flat_name(manifest.model, name): tuple(File(release / piece) for piece in pieces)
        for name, pieces in files.items()
    }
