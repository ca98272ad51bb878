"""export:<model>:<format>: gives the validated files the names that their fork expects."""

import shutil
from dataclasses import replace

from modelkiln_runtime.format import records
from stages.export.format import MODEL
from stages.protocol.export import Verdict
from stages.protocol.request import Request


def run(request: Request) -> None:
    verdict, folder = records.read(Verdict, request.inputs["verdict"]), request.outputs["export"]
    names = {name: name.replace(MODEL, request.params["model"]) for name in verdict.files}
    folder.mkdir()
    for name, final in names.items():
        shutil.copyfile(request.inputs["bundle"] / name, folder / final)
    released = {name: f"{request.params['format']}/{final}" for name, final in names.items()}
    entry = replace(
        verdict.entry,
        files={released[name]: container for name, container in verdict.entry.files.items()},
        units={name: replace(unit, file=released[unit.file]) for name, unit in verdict.entry.units.items()},
    )
    files = {released[name]: sha256 for name, sha256 in verdict.files.items()}
    records.write(request.outputs["delivery"], replace(verdict, entry=entry, files=files))
