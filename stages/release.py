"""release:<model>: assembles the release folder, which the pipeline then swaps in whole."""

import contextlib
import json
from dataclasses import replace

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import copy
from modelkiln_runtime.format import export_manifest, manifest, records
from modelkiln_runtime.format.families import Wiring, wire
from modelkiln_runtime.format.manifest import Blob, ExportEntry, FileEntry, UnitEntry
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.verify import file_problems
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.process.channel import channel
from stages.protocol.messages import Context
from stages.protocol.params import File
from stages.protocol.release import AssembleRelease, pass_file, with_frame_check, with_frames
from stages.split import single_files


def run(params: AssembleRelease, context: Context) -> None:
    folder = params.release.path
    sources = {name: _blobs(source) for name, source in params.sources.items()}
    record, files = params.manifest(context.tools, context.tinygrad_commit, sources), params.listing.read()
    units = {name: _unit(params, name, files) for name in params.units}
    for name in [name for name in units if name.startswith("warp_") and not record.cameras]:
        del files[units.pop(name).file]
    exports = {name: _export(params, name, files, record.behavior_version) for name in params.exports}
    record = replace(record, units=units, files=files, exports=exports)
    whole = {name: file.path for name, file in single_files(params.shipped).items()}
    for name in record.on_disk():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        copy(whole.get(name) or params.parts.path / name, folder / name)
    record = export_manifest.write_all(record, folder)
    records.write(folder / manifest.NAME, manifest.sealed(record))
    measured = with_frames({name: params.units[name].measurements.read() for name in units}, params.timed)
    for name, answers in params.driven.read().answers.items() if params.driven else ():
        measured[name].answers.update(answers)
    exported = {name: with_frames(each.measurements.read(), each.timed) for name, each in params.exports.items()}
    measurements = {"format_version": manifest.FORMAT_VERSION, "units": measured, "exports": exported}
    if record.toolchain.cross:
        with contextlib.suppress(OSError, ValueError):
            measurements[manifest.ON_DEVICE] = json.loads(pass_file(params.passes, record).read_bytes())
    records.write(folder / manifest.MEASUREMENTS, measurements)
    with Release(folder) as release:
        if problems := [problem for each in file_problems(release, files).values() for problem in each]:
            raise KilnError(problems[0])
        _check_wiring(release.manifest, params.wiring.read())
    if (tools := record.toolchain).cross and not measurements.get(manifest.ON_DEVICE):
        channel.note(
            f"cross-built, and has not run on {tools.hardware}: run `modelkiln verify` there, "
            f"which needs {'; '.join(tools.device_needs)}"
        )


def _check_wiring(written: manifest.Manifest, validated: Wiring) -> None:
    """`load` wires the model from the manifest, which validation has not seen. A table's order counts too."""
    if repr(wire(written.interfaces, written.model_size, written.frame_skip)) != repr(validated):
        raise KilnError("the manifest describes another model than the one that was validated. Please report it")


def _unit(params: AssembleRelease, name: str, files: dict[str, FileEntry]) -> UnitEntry:
    """Makes a unit's manifest entry, after checking that each report is about the very bytes that are shipped."""
    report, selftest = params.units[name].report.read(), params.units[name].selftest.read()
    file = manifest.unit_file(name)
    sources = {sha256 for folder in params.sources.values() for sha256 in folder.files.values()}
    if not report.artifact == selftest.artifact == files[file].sha256 or not sources.issuperset(report.sources):
        raise KilnError(f"{name} has changed since it was validated: build again, without skipping steps")
    checks = report.checks
    if driven := params.driven and params.driven.read():
        if driven.artifacts.get(name) != files[file].sha256:
            raise KilnError(f"{name} has changed since it was driven: build again, without skipping steps")
        checks = replace(checks, passed=(*checks.passed, *driven.passed[name]))
    entry = UnitEntry(file, report.container, report.signature, selftest.digest, checks, report.kernels, report.gflop)
    return with_frame_check(params.with_twin(entry), name, params.timed)


def _export(params: AssembleRelease, name: str, files: dict[str, FileEntry], behavior: str | None) -> ExportEntry:
    verdict = params.exports[name].delivery.read()
    listed = {file: entry.sha256 for file, entry in files.items() if file.startswith(f"{name}/")}
    sources = {component: folder.files[MODEL_NAME] for component, folder in params.sources.items()}
    if (verdict.files, verdict.sources) != (listed, sources):
        raise KilnError(f"the export {name} has changed since it was validated: build again, without skipping steps")
    if verdict.behavior_version != behavior:
        raise KilnError(f"the export {name} was made for another `behavior_version` than the model's. Please report it")
    return params.export_entry(name)


def _blobs(folder: File) -> dict[str, Blob]:
    return {name: Blob((folder.path / name).stat().st_size, sha256) for name, sha256 in folder.files.items()}
