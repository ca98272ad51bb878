"""bundle:<model>:<format>: writes a format's files from units that are compiled already."""

import shutil
from pathlib import Path
from typing import Any

from stages.backend import compiling
from stages.backend.capabilities import open_probed
from stages.compile.artifact import load_unit
from stages.export.format import CustomExport, ExportContext, Jit, Pickle, PickleExport, Selftest, export_of
from stages.protocol.export import BundleExport
from stages.protocol.messages import Context


def run(params: BundleExport, context: Context) -> None:
    export, folder = export_of(params), params.bundle.path
    subject = params.subject.read()
    open_probed(context)
    folder.mkdir()
    if isinstance(export, CustomExport):
        export.write(
            ExportContext(**vars(context), sources=params.sources, units=params.units, validations={}), subject, folder
        )
    elif isinstance(export, PickleExport):
        for name, described in export.files(subject).items():
            _write(params, context, described, folder / name)


def _write(params: BundleExport, context: Context, described: Pickle, path: Path) -> None:
    content = described.content
    if isinstance(content, Jit) and params.units[content.unit].capture.read().container == described.container:
        shutil.copyfile(params.units[content.unit].artifact.path, path)
        return
    entries = {key: _filled(params, context, value) for key, value in described.entries().items()}
    compiling.dump(entries.get(None, entries), path, described.container, open_probed(context))


def _filled(params: BundleExport, context: Context, value: Any) -> Any:
    if isinstance(value, Jit):
        return load_unit(params.units[value.unit], context.tools).jit
    return params.units[value.unit].capture.read().digest if isinstance(value, Selftest) else value
