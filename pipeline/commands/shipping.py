"""The commands that take releases to a device: verify, catalog, split-file and join-file."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import remove, write_durably
from modelkiln_runtime.format import parts
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.verify import FOLDER_HELP, REQUIRE_HELP, TUNE_HELP, verifiable_in
from pipeline.commands.parser import ALL_VARIABLES, Argument, Options, command, flag
from pipeline.display.lines import Lines
from pipeline.execute.build import exclusive
from pipeline.plan.paths import Paths
from pipeline.project import Project
from pipeline.registry import schema
from pipeline.registry.checking import require
from pipeline.registry.load import NAME, Model, Registry, load
from pipeline.releases.catalog import Listed, is_starpilot_form, own_form, staleness, starpilot_form
from pipeline.releases.verify import Verifier
from pipeline.state import receipts
from pipeline.target.target import Target


@command(
    Argument("folder", nargs="?", type=Path, help=f"{FOLDER_HELP} (default: the registry's)"),
    Argument("--tune", type=Path, metavar="NEW_FOLDER", help=TUNE_HELP),
    flag("--require-device", help=REQUIRE_HELP),
    variables=ALL_VARIABLES,
)
def verify(options: Options) -> int:
    folder = options.folder
    if options.tune and not folder:
        raise KilnError("--tune copies one release: name its folder")
    registry = load(Path.cwd()) if not folder or options.variables.target or Path(NAME).exists() else None
    target = (
        Target.of(registry, options.variables.target) if registry and (options.variables.target or not folder) else None
    )
    wanted: dict[Path, Model | None] = dict.fromkeys(verifiable_in(folder)) if folder else {}
    if registry and target and not folder:
        wanted |= _of_registry(registry, target, options.variables.all)
    failed = False
    with Verifier(registry, target, on_device=True) as verifier:
        if options.tune:
            print(f"tuned   {options.tune}: {verifier.tune(folder, options.tune)} kernels", flush=True)
            wanted = {options.tune: None}
        for release, model in wanted.items():
            found = verifier.verdict(release, model)
            found = found.requiring_device() if options.require_device else found
            print(found.report(model.name if model else str(release)), flush=True)
            failed |= bool(found.problems)
    return int(failed)


def _of_registry(registry: Registry, target: Target, everything: bool) -> dict[Path, Model]:
    paths = Paths(registry.root, target.name)
    releases = {Path(paths.release(name)): model for name, model in registry.models.items()}
    wanted = {
        path: model for path, model in releases.items() if everything or path.exists() or not model.entry.on_demand
    }
    if not wanted:
        raise KilnError(f"there is no release to verify for the target {target.name}: build one")
    return wanted


@command(
    Argument("--base-url", metavar="URL", help="where the folder of releases is served from"), variables=ALL_VARIABLES
)
def catalog(options: Options) -> int:
    base_url = options.base_url
    if base_url is not None:
        require(base_url, schema.Url, "--base-url")
    with Project.here(options.variables) as project, exclusive(project, Lines(project.paths, sys.stdout)):
        settings, failures = project.registry.settings.catalog, _failures(project)
        with Verifier(project.registry, project.target, on_device=False) as verifier:
            listed = [
                _listed(project, verifier, model, failures.get(name)) for name, model in project.registry.models.items()
            ]
        models = [model for model in listed if model]
        _write(project.paths.catalog(), own_form(models, project.target.name, base_url or settings.base_url))
        theirs = project.paths.catalog("starpilot")
        if any("starpilot" in model.exports for model in project.registry.models.values()):
            _write(theirs, starpilot_form(models, settings.generation, _leave_out))
        elif is_starpilot_form(theirs):
            remove(theirs)
    return int(not models)


def _failures(project: Project) -> dict[str, str]:
    """For each model whose last build failed, the step that did."""
    steps = [step for step in reversed(project.plan.steps.values()) if not step.on_request]
    found = ((step, receipts.read(project.paths.receipt(step.name))) for step in steps)
    return {step.model: step.name for step, receipt in found if receipt and receipt.failure}


def _listed(project: Project, verifier: Verifier, model: Model, failed_step: str | None) -> Listed | None:
    folder = Path(project.paths.release(model.name))
    if failed_step:
        _leave_out(model.name, f"its last build failed, at {failed_step}")
    elif problems := verifier.verdict(folder, model).of_listed_files:
        _leave_out(model.name, problems[0])
    else:
        with Release(folder) as release:
            manifest = release.manifest
        remarks = ["synthetic"] * manifest.synthetic + ["cross-built"] * manifest.toolchain.cross
        remarks += [f"stale, by {cause}"] if (cause := staleness(project, manifest)) else []
        print(f"listed   {model.name}{''.join(f' ({remark})' for remark in remarks)}", flush=True)
        return Listed(model.entry.catalog, manifest, folder)
    return None


def _leave_out(model: str, reason: str) -> None:
    print(f"left out {model}: {reason}", flush=True)


def _write(path: str, content: dict[str, Any]) -> None:
    write_durably(path, json.dumps(content, indent=1).encode() + b"\n")
    print(f"wrote    {os.path.relpath(path)}, which lists {len(content['models'])}")


@command(
    Argument("file", type=Path, help="it is kept"),
    Argument("--scheme", choices=parts.DEFAULT_PART_MIB, default="parts", help="default: parts"),
    Argument("--part-mib", type=int, metavar="1..99", help="default: 95 for parts, 45 for chunks"),
    Argument("--output-dir", type=Path, metavar="FOLDER", help="default: beside the file"),
)
def split_file(options: Options) -> int:
    split(options.file, options.output_dir or options.file.parent, options.scheme, options.part_mib)
    return 0


def split(file: Path, folder: Path, scheme: str, part_mib: int | None) -> None:
    if not file.is_file():
        raise KilnError(f"cannot split {file}: it does not exist, or is not a file")
    for part in parts.split(file, folder, file.name, scheme, part_size_mib(scheme, part_mib) << 20):
        print(f"wrote {part}")
    print(f"wrote {folder / parts.index_name(file.name, scheme)}")


def part_size_mib(scheme: str, asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= 99:
        raise KilnError(f"a part holds from 1 to 99 MiB, not {asked}")
    return asked or parts.DEFAULT_PART_MIB[scheme]


@command(
    Argument("file", type=Path, help="the whole file's name, or any of its parts; they are kept"),
    Argument("--output", type=Path, metavar="FILE", help="default: the whole file's name"),
    flag("--force", help="replace a file that is there"),
)
def join_file(options: Options) -> int:
    file = options.file
    if (whole := parts.whole_of(str(file))) and not parts.find(file):
        file = Path(whole)
    destination = options.output or file
    if parts.find(file) and destination.exists() and not options.force:
        raise KilnError(f"{destination} is there already: replace it with --force, or give another --output")
    parts.join(file, destination)
    print(f"wrote {destination}")
    return 0
