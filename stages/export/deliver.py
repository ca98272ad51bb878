"""export:<model>:<format>: gives the validated files the names that their fork expects."""

from dataclasses import replace

from modelkiln_runtime.files import copy
from stages.export.format import MODEL
from stages.protocol.export import DeliverExport
from stages.protocol.messages import Context


def run(params: DeliverExport, context: Context) -> None:
    verdict, folder = params.verdict.read(), params.folder.path
    names = {name: name.replace(MODEL, params.model) for name in verdict.files}
    folder.mkdir()
    for name, final in names.items():
        copy(params.bundle.path / name, folder / final)
    released = {name: f"{params.format}/{final}" for name, final in names.items()}
    checks = verdict.entry.checks
    for other in (report.read().checks for report in params.reports):
        checks = replace(checks, not_made=other.not_made | checks.not_made)
    entry = replace(
        verdict.entry,
        checks=checks,
        files={released[name]: container for name, container in verdict.entry.files.items()},
        units={name: replace(unit, file=released[unit.file]) for name, unit in verdict.entry.units.items()},
    )
    files = {released[name]: sha256 for name, sha256 in verdict.files.items()}
    params.delivery.write(replace(verdict, entry=entry, files=files))
