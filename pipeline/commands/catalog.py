"""`modelkiln catalog`"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln_runtime.files import remove, write_atomically
from modelkiln_runtime.format.release import Release
from pipeline.commands.table import Parser
from pipeline.display.lines import Lines
from pipeline.execute.build import exclusive
from pipeline.project import Project
from pipeline.registry import schema
from pipeline.registry.checking import require
from pipeline.registry.load import Model
from pipeline.releases import verify
from pipeline.releases.catalog import Listed, own_form, starpilot_form
from pipeline.state import receipts
from pipeline.variables import take_variables


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("catalog")
    parser.add_argument("--base-url", metavar="URL", help="where the folder of releases is served from")
    base_url = parser.parse_args(arguments).base_url
    if base_url is not None:
        require(base_url, schema.Url, "--base-url")
    with Project.here(variables) as project, exclusive(project, Lines(project.paths, sys.stdout)):
        settings, failures = project.registry.settings.catalog, _failures(project)
        listed = [_listed(project, model, failures.get(name)) for name, model in project.registry.models.items()]
        models = [model for model in listed if model]
        _write(project.paths.catalog(), own_form(models, project.target.name, base_url or settings.base_url))
        theirs = project.paths.catalog("starpilot")
        if any("starpilot" in model.exports for model in project.registry.models.values()):
            _write(theirs, starpilot_form(models, settings.generation, _leave_out))
        else:
            remove(theirs)
    return int(not models)


def _failures(project: Project) -> dict[str, str]:
    """For each model whose last build failed, the step that did."""
    steps = [step for step in reversed(project.plan.steps.values()) if not step.on_request]
    found = ((step, receipts.read(project.paths.receipt(step.name))) for step in steps)
    return {step.model: step.name for step, receipt in found if receipt and receipt.failure}


def _listed(project: Project, model: Model, failed_step: str | None) -> Listed | None:
    folder = Path(project.paths.release(model.name))
    if failed_step:
        _leave_out(model.name, f"its last build failed, at {failed_step}")
    elif problems := verify.verdict(project.servers, folder, project.registry, project.target, model).problems:
        _leave_out(model.name, problems[0])
    else:
        with Release(folder) as release:
            manifest = release.manifest
        remarks = ["synthetic"] * manifest.synthetic + ["cross-built"] * manifest.toolchain.cross
        print(f"listed   {model.name}{''.join(f' ({remark})' for remark in remarks)}", flush=True)
        return Listed(model.entry.catalog, manifest)
    return None


def _leave_out(model: str, reason: str) -> None:
    print(f"left out {model}: {reason}", flush=True)


def _write(path: str, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=1).encode() + b"\n")
    print(f"wrote    {os.path.relpath(path)}, which lists {len(content['models'])}")
