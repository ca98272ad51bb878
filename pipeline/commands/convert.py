"""`convert`: one model from its ONNX files into a folder, with no registry. It is for a fork's SCons rule."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import cast

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import export_manifest, manifest, parts, records
from modelkiln_runtime.format.families import COMPONENTS
from modelkiln_runtime.format.manifest import Blob, FileEntry
from modelkiln_runtime.format.release import Release
from pipeline.commands import one_model
from pipeline.commands.pairs import SET, pairs, texts_of, values_of
from pipeline.commands.parser import CommandArgument, Options, UsageError, command, flag
from pipeline.project import Project
from pipeline.registry import schema, staging
from pipeline.registry.checking import require
from stages.protocol.release import AssembleRelease

_OWN = "modelkiln"  # this format stands for a whole release


@command(
    CommandArgument("onnx", nargs="+", type=Path, help="the model's files, or their folder"),
    CommandArgument("--format", required=True, help=f"an export, or {_OWN} for a whole release"),
    CommandArgument(
        "--output-dir", required=True, type=Path, metavar="FOLDER", help="other files in it are left alone"
    ),
    CommandArgument(
        "--id", help="the model's id, which some formats put in a file's name (default: the first file's name)"
    ),
    CommandArgument(
        "--component",
        action="append",
        choices=COMPONENTS,
        help="once for each file, where their names do not tell",
    ),
    pairs("--option", "an option of the format, such as layout=supercombo"),
    SET,
    pairs("--env", "a setting of tinygrad, in place of the target's own"),
    CommandArgument("--target", help="a built-in target, as target= takes (default: cpu)"),
    one_model.TINYGRAD,
    one_model.ALLOW,
    flag("--force", help="run every step, even those that are cached"),
    variables=("target", "cross", "progress", "progress_range"),
)
def convert(options: Options) -> int:
    export = None if options.format == _OWN else options.format
    if options.option and not export:
        raise UsageError(f"the format {_OWN} has no options")
    if len(targets := {options.target, options.variables.target} - {None}) > 1:
        raise UsageError("--target and target= contradict each other")
    name = require(options.id, schema.Name, "--id") if options.id else _default_id(options.onnx[0])
    entry = values_of("--set", options.set)
    if taken := entry.keys() & {"onnx", "exports", "exports_only"}:
        raise UsageError(f"--set cannot give `{min(taken)}`, which follows from the other arguments")
    target = min(targets, default="cpu")
    entry["onnx"] = {component: os.path.abspath(file) for component, file in _sources(options, target).items()}
    entry["exports"] = {export: values_of("--option", options.option)} if export else {}
    entry["exports_only"] = bool(export)
    with one_model.prose(options):
        env = texts_of("--env", options.env)
        document = one_model.target_keys(target, options.tinygrad, env=env)

    def hand_over(project: Project) -> None:
        if export:
            _deliver_export(options, project, name, export)
        else:
            _deliver_release(options, Path(project.paths.release(name)))

    task = f"export:{name}:{export}" if export else f"release:{name}"
    return one_model.build(options, document | {"models": {name: entry}}, task, hand_over)


def _default_id(path: Path) -> str:
    stem = os.path.basename(os.path.abspath(path)).removesuffix(".onnx")
    return re.sub("[^a-z0-9_-]+", "_", stem.lower()).strip("_-")[:64] or "model"


def _sources(options: Options, target: str) -> dict[str, Path]:
    files: list[Path] = options.onnx
    if len(files) == 1 and files[0].is_dir() and not options.component:
        return staging.in_folder(files[0], str(files[0]), for_egpu=one_model.takes_big_files(target))
    if absent := [file for file in files if not file.is_file() and not parts.find(file)]:
        raise KilnError(f"there is no file {absent[0]}")
    components = options.component or [staging.component_of(file) or "network" for file in files]
    if len(components) != len(files) or len(set(components)) != len(files):
        raise UsageError(
            f"the {len(files)} files would be the model's {' and '.join(components)}: "
            "give one model's files, and a --component for each if their names do not tell"
        )
    return dict(zip(components, files, strict=True))


def _deliver_release(options: Options, release: Path) -> None:
    with Release(release) as opened:
        one_model.refuse_unchecked(options, opened.manifest)
        names = [*opened.manifest.on_disk(), manifest.MEASUREMENTS, manifest.NAME]
    one_model.deliver({name: release / name for name in names}, options.output_dir, None)


def _deliver_export(options: Options, project: Project, model: str, export: str) -> None:
    """Copies an export into the folder. Its manifest is written last, so a build rule can take that for its target."""
    params, built = cast(AssembleRelease, project.plan.steps[f"release:{model}"].params), project.paths.build(model)
    record = one_model.export_record(project, model, export)
    one_model.refuse_unchecked(options, record)
    own = record.exports[export].files
    references = [name for name in params.shipped if name.startswith(f"reference/{export}.")]
    blobs = {name: Blob.of(built.file(name).path) for name in (*own, *references)}
    record = replace(record, files={name: FileEntry(**vars(blob)) for name, blob in blobs.items()})
    name = export_manifest.name_of(model, export)
    records.write(built.file(name).path, export_manifest.of_export(record, export))
    files, ours = (
        {export_manifest.flat_name(model, file): built.file(file).path for file in names}
        for names in (own, (*references, name))
    )
    one_model.deliver(files, options.output_dir, project.registry.models[model].export_splits[export], ours)
    if project.target.cross:
        print(f"cross-built, and has not run on its device: run `python -m modelkiln_runtime verify {name}` there")
