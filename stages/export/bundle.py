"""bundle:<model>:<format>: writes a format's files from units that are compiled already."""

import shutil
from pathlib import Path
from typing import Any

from modelkiln_runtime.format import records
from stages.backend import fast_paths
from stages.backend.device import open_toolchain
from stages.compile.artifact import capture_of, unit_of
from stages.export.format import CustomExport, Jit, Pickle, PickleExport, Selftest, Subject, export_of
from stages.protocol.request import Request


def run(request: Request) -> None:
    export, folder = export_of(request.params), request.outputs["bundle"]
    subject = records.read(Subject, request.inputs["subject"])
    open_toolchain(request)
    folder.mkdir()
    if isinstance(export, CustomExport):
        export.write(request, subject, folder)
    elif isinstance(export, PickleExport):
        for name, described in export.files(subject).items():
            _write(request, described, folder / name)


def _write(request: Request, described: Pickle, path: Path) -> None:
    content = described.content
    if isinstance(content, Jit) and capture_of(request, content.unit).container == described.container:
        shutil.copyfile(request.inputs[f"artifact:{content.unit}"], path)
        return
    entries = {key: _filled(request, value) for key, value in described.entries().items()}
    fast_paths.dump(entries.get(None, entries), path, described.container)


def _filled(request: Request, value: Any) -> Any:
    if isinstance(value, Jit):
        return unit_of(request, value.unit).jit
    return capture_of(request, value.unit).digest if isinstance(value, Selftest) else value
