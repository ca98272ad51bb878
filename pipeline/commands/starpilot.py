"""`models`: the flags of StarPilot's `./models`, over the same steps as any other build."""

import json
import os
import re
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from modelkiln_runtime.format.families import COMPONENTS
from pipeline.commands import one_model, shipping
from pipeline.commands.parser import CommandArgument, Options, UsageError, command, flag
from pipeline.project import Project
from pipeline.registry import schema, staging
from pipeline.registry.checking import require
from pipeline.registry.staging import MONITORING_NAMES
from pipeline.text import suggest

VERSIONS = Path("/data/models/.model_versions.json")
MONITORING = "dmonitoring"  # the id of driver monitoring, whichever of its names was given
_BUILD_FLAGS = ("input_format", "version", "force", "target", "tinygrad", "allow")
# Each of these actions refuses the flags listed with it.
_REFUSED_WITH = {
    "--dm": ("input_format", "version"),
    "--list": (*_BUILD_FLAGS, "chunk_size_mib"),
    "--split-artifact": ("input_format", "version", "target", "tinygrad", "allow"),
}


def _folder(name: str, default: str) -> CommandArgument:
    return CommandArgument(name, type=Path, default=Path(default), metavar="FOLDER", help=f"default: {default}")


@command(
    CommandArgument("--model", action="append", default=[], metavar="ID", help="the model to build; or write --ID"),
    flag("--dm", help="build driver monitoring"),
    _folder("--input-dir", "/data/openpilot/uncompiledmodels"),
    _folder("--output-dir", "/data/openpilot/compiledmodels"),
    CommandArgument(
        "--input-format", choices=["auto", "supercombo", "split"], help="auto takes a supercombo if there is one"
    ),
    CommandArgument(
        "--version", help="the behaviour version (default: the one that the device has on record for the id)"
    ),
    flag("--list", help="list the staged models"),
    flag("--force", help="run every step, even those that are cached"),
    CommandArgument(
        "--split-artifact", type=Path, metavar="FILE", help="only cut this file into parts, in the output folder"
    ),
    CommandArgument("--chunk-size-mib", type=int, metavar="1..99", help="the size of a part (default: 95)"),
    CommandArgument("--target", help="a built-in target (default: qcom)"),
    one_model.TINYGRAD,
    one_model.ALLOW,
    variables=("progress", "progress_range"),
    takes_any_flag=True,
)
def models(options: Options) -> int:
    _check_flags(options)
    part_mib = shipping.part_size_mib("parts", options.chunk_size_mib)
    if options.split_artifact:
        shipping.split(options.split_artifact, options.output_dir, "parts", part_mib)
        return 0
    if not options.input_dir.is_dir():
        raise KilnError(f"there is no folder {options.input_dir}: stage the ONNX files there, or give --input-dir")
    staged = staging.in_root(options.input_dir)
    if options.list:
        for name, files in staged.items():
            print(f"{name or '(no id)'}: {', '.join(files)}")
        print(f"{len(staged)} staged in {options.input_dir}")
        return 0
    with one_model.prose(options):
        document = one_model.target_keys("qcom" if options.target is None else options.target, options.tinygrad)
        entry = _entry(options, staged)
    (export,) = entry["exports"]

    def hand_over(project: Project) -> None:
        one_model.refuse_unchecked(options, one_model.export_record(project, options.model, export))
        files = {path.name: path for path in sorted(project.paths.build(options.model).export(export).path.iterdir())}
        one_model.deliver(files, options.output_dir, project.registry.models[options.model].split)
        name_older(options.output_dir, options.model)

    document |= {"split": {"part_mib": part_mib}, "models": {options.model: entry | {"exports_only": True}}}
    return one_model.build(options, document, f"export:{options.model}:{export}", hand_over)


def _entry(options: Options, staged: dict[str, staging.Files]) -> dict[str, Any]:
    monitoring = options.model == MONITORING
    files = _monitoring_files(staged) if monitoring else _driving_files(staged, options)
    try:
        kind = "dmonitoring" if monitoring else options.input_format
        chosen = staging.choose(files, kind, one_model.takes_big_files(options.target))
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


def _driving_files(staged: dict[str, staging.Files], options: Options) -> staging.Files:
    """Finds a model's staged files.

    Files whose names hold no id match any id, but only if nothing else is staged: otherwise a misspelt id would ship
    the wrong model.
    """
    driving = {name: files for name, files in staged.items() if files.keys() - {"dmonitoring"}}
    if (model := options.model) in driving:
        return driving[model]
    every = [file for files in driving.values() for each in files.values() for file in each]
    if every and all(staging.holds_no_id(file, options.input_dir) for file in every):
        if staging.BARE in driving:  # it includes the big files
            return driving[staging.BARE]
        if one_model.takes_big_files(options.target):
            return next(iter(driving.values()))
    hint = suggest(model, list(filter(None, driving))) if driving else "there is no driving model's ONNX file"
    raise KilnError(f"{model} is not staged in the input folder: {hint}")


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


def _check_flags(options: Options) -> None:
    """Refuses flags that contradict each other, and sets `options.model` to the one id, however it was given."""
    options.input_format = None if options.input_format == "auto" else options.input_format
    rest = options.undeclared
    if unknown := [word for word in rest if not re.fullmatch(r"--[^=-][^=]*", word)]:
        raise UsageError(f"unrecognized argument {unknown[0]}")
    ids = [*options.model, *(word[2:] for word in rest), *[MONITORING] * options.dm]
    ids = [MONITORING if name.lower() in MONITORING_NAMES else require(name, schema.Name, "an id") for name in ids]
    asked = dict.fromkeys("--dm" if name == MONITORING else f"the model {name}" for name in ids)
    asked |= dict.fromkeys(["--list"] * options.list + ["--split-artifact"] * bool(options.split_artifact))
    if len(asked) != 1:
        raise UsageError(f"{' and '.join(asked)} contradict each other" if asked else "name a model, or ask for --list")
    (action,) = asked
    for other in _REFUSED_WITH.get(action, ()):
        if getattr(options, other) not in (None, False):
            raise UsageError(f"{action} and --{other.replace('_', '-')} contradict each other")
    options.model = ids[0] if ids else None


def name_older(folder: Path, model: str) -> None:
    """Names the model's files from before it was one file. They stay, since nothing shows that modelkiln wrote them."""
    older = re.compile(rf"{re.escape(model)}_driving_({'|'.join(COMPONENTS)})_(tinygrad|metadata)\.pkl")
    for name in sorted(filter(older.fullmatch, {parts.whole_of(name) or name for name in os.listdir(folder)})):
        print(f"kept {folder / name}, which the new file stands in for: delete it if nothing loads it")
