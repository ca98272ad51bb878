"""FirstCompiles the flags into a registry of one model, and builds its export."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import locked, remove
from pipeline.cache.local import default_folder
from pipeline.commands import split_file
from pipeline.commands.models import flags, output
from pipeline.project import Project
from pipeline.registry import load, staging
from pipeline.registry.document import Document
from pipeline.registry.targets import BUILT_IN
from pipeline.tasks.run import run_tasks
from pipeline.text import suggest

VERSIONS = Path("/data/models/.model_versions.json")
_VENDORED = Path("tinygrad_repo")


def main(arguments: Sequence[str]) -> int:
    options = flags.parse(arguments)
    part_mib = split_file.part_size_mib("parts", options.chunk_size_mib)
    if options.split_artifact:
        split_file.split(options.split_artifact, options.output_dir, "parts", part_mib)
        return 0
    if not options.input_dir.is_dir():
        raise KilnError(f"there is no folder {options.input_dir}: stage the ONNX files there, or give --input-dir")
    staged = staging.in_root(options.input_dir)
    if options.list:
        for name, files in staged.items():
            print(f"{name or '(no id)'}: {', '.join(files)}")
        print(f"{len(staged)} staged in {options.input_dir}")
        return 0
    with _prose(options):
        document = {"version": 1, "split": {"part_mib": part_mib}, **_target(options)}
        document["models"] = {options.model: _entry(options, staged)}
    options.output_dir.mkdir(parents=True, exist_ok=True)  # before minutes are spent on a build with nowhere to go
    return _build(options, document)


def _build(options: argparse.Namespace, document: dict[str, Any]) -> int:
    """The steps' folder goes after a success, as a device is short of space. After a failure it has the logs."""
    root = default_folder() / "models" / options.model
    with locked(f"{root}.lock"):
        registry = load.resolve(Document(root / load.NAME, json.dumps(document, ensure_ascii=False).encode()))
        model = registry.models[options.model]
        (export,) = model.exports
        with Project(registry, options.variables) as project:
            if status := run_tasks(project, [f"export:{model.name}:{export}"], always=options.force):
                return status
        with _prose(options):
            files = Path(project.paths.build(model.name).export(export))
            output.deliver(files, options.output_dir, model.split["limit"], model.split["part"])
            output.remove_older(options.output_dir, model.name)
        remove(str(root))
    return 0


def _prose(options: argparse.Namespace) -> contextlib.AbstractContextManager[Any]:
    """JSON progress has the standard output to itself."""
    return contextlib.redirect_stdout(sys.stderr if options.variables.progress == "json" else sys.stdout)


def _target(options: argparse.Namespace) -> dict[str, Any]:
    if (name := "qcom" if options.target is None else options.target) not in BUILT_IN:
        raise KilnError(f"there is no target {name!r}: {suggest(name, BUILT_IN)}")
    folder = options.tinygrad or (_VENDORED if _VENDORED.exists() else None)
    tinygrad = os.path.abspath(folder) if folder else None
    print(f"target: {name}\ntinygrad: {tinygrad or 'the installed one'}")
    return {"target": name, "targets": {name: {"tinygrad": tinygrad}}}


def _entry(options: argparse.Namespace, staged: dict[str, staging.Files]) -> dict[str, Any]:
    monitoring = options.model == flags.MONITORING
    files = _monitoring_files(staged) if monitoring else _driving_files(staged, options.model)
    try:
        chosen = staging.choose(files, "dmonitoring" if monitoring else options.input_format)
    except KilnError as error:
        raise KilnError(f"cannot take {options.model} from {options.input_dir}: {error}") from None
    for component, file in chosen.items():
        print(f"{component}: {file}")
    entry = {"onnx": {component: os.path.abspath(file) for component, file in chosen.items()}}
    if monitoring:
        return entry | {"exports": ["dmonitoring"]}
    version = options.version or recorded_version(VERSIONS, options.model)
    print(f"behaviour version: {version or 'none is known, so none is stored; --version gives one'}")
    return entry | {"exports": ["starpilot"], "behavior_version": version}


def _driving_files(staged: dict[str, staging.Files], model: str) -> staging.Files:
    """Bare files take any id, but only where they are alone: else a misspelt id would ship them as another model."""
    driving = {name: files for name, files in staged.items() if files.keys() - {"dmonitoring"}}
    if list(driving) == [staging.BARE]:
        return driving[staging.BARE]
    if model not in driving:
        hint = suggest(model, list(filter(None, driving))) if driving else "there is no driving model's ONNX file"
        raise KilnError(f"{model} is not staged in the input folder: {hint}")
    return driving[model]


def _monitoring_files(staged: dict[str, staging.Files]) -> staging.Files:
    found = {name: files["dmonitoring"] for name, files in staged.items() if "dmonitoring" in files}
    if not found:
        raise KilnError("no dmonitoring_model.onnx is staged in the input folder")
    own = [name for name in found if name in (staging.BARE, *staging.MONITORING_NAMES)]
    return {"dmonitoring": [file for name in own or found for file in found[name]]}


def recorded_version(path: Path, model: str) -> str | None:
    try:
        versions = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        versions = None
    if not isinstance(versions, dict) or not isinstance(version := versions.get(model), str | None):
        raise KilnError(f"{path} does not map ids to versions: repair it, or give --version")
    return version
