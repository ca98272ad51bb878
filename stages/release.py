"""release:<model>: assembles the release folder, which the pipeline then swaps in whole."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import manifest, records
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.manifest import Blob, ExportEntry, FileEntry, Manifest, UnitEntry
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.format.toolchain import Toolchain
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.process.channel import channel
from stages.protocol.export import Verdict
from stages.protocol.request import Request
from stages.protocol.validate import Report
from stages.split import shipped


def run(request: Request) -> None:
    params, folder = request.params, request.outputs["release"]
    wiring = records.read(Wiring, request.inputs["wiring"])
    files = records.read(dict[str, FileEntry], request.inputs["listing"])
    units = {name: _unit(request, name, files) for name in request.inputs_named("report")}
    cameras = tuple(params["cameras"])
    if wiring.family == "network":  # only its metadata tells that an old driver-monitoring model has no use for warps
        cameras = ()
        for name in [name for name in units if name.startswith("warp_")]:
            del files[units.pop(name).file]
    record = Manifest(
        format_version=manifest.FORMAT_VERSION,
        model=params["model"],
        target=params["target"],
        family=wiring.family,
        synthetic=any(interface.synthetic for interface in wiring.interfaces.values()),
        behavior_version=params["behavior_version"],
        frame_skip=wiring.frame_skip,
        model_size=wiring.model_size,
        cameras=cameras,
        toolchain=records.decode(Toolchain, request.toolchain),
        tinygrad_commit=request.toolchain["tinygrad_commit"],
        sources={name: _source(request, name, path) for name, path in request.inputs_named("onnx").items()},
        interfaces=wiring.interfaces,
        units=units,
        files=files,
        exports={name: _export(request, name, files) for name in request.inputs_named("delivery")},
    )
    whole = shipped(request)
    for name in record.on_disk():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(whole.get(name) or request.inputs["parts"] / name, folder / name)
    records.write(folder / manifest.NAME, manifest.sealed(record))
    measured = {name: json.loads(request.inputs[f"measurements:{name}"].read_bytes()) for name in units}
    exported = {name: json.loads(request.inputs[f"measurements:export_{name}"].read_bytes()) for name in record.exports}
    measurements = {"format_version": manifest.FORMAT_VERSION, "units": measured, "exports": exported}
    records.write(folder / manifest.MEASUREMENTS, measurements)
    with Release(folder) as release:
        if problems := [problem for name in files for problem in release.problems(name)]:
            raise KilnError(problems[0])
    if (tools := record.toolchain).cross:
        channel.note(
            f"cross-built, and has not run on {tools.hardware}: run `modelkiln verify` there, "
            f"which needs {'; '.join(tools.device_needs)}"
        )


def _unit(request: Request, name: str, files: dict[str, FileEntry]) -> UnitEntry:
    """Each report names the bytes that it is about, so no way of running steps can ship others on its word."""
    report, file = records.read(Report, request.inputs[f"report:{name}"]), manifest.unit_file(name)
    selftest = json.loads(request.inputs[f"selftest:{name}"].read_bytes())
    sources = {sha256 for role, sha256 in request.digests.items() if role.startswith("onnx:")}
    validated_against = {sha256 for role, sha256 in report.inputs.items() if role.startswith("onnx")}
    if not report.inputs["artifact"] == selftest["artifact"] == files[file].sha256 or validated_against - sources:
        raise KilnError(f"{name} has changed since it was validated: build again, without skipping steps")
    checks = report.checks
    if "together" in request.inputs:
        if json.loads(request.inputs["together"].read_bytes()).get(name) != files[file].sha256:
            raise KilnError(f"{name} has changed since it ran with the others: build again, without skipping steps")
        checks = replace(checks, passed=(*checks.passed, "together"))
    return UnitEntry(file, report.container, report.signature, selftest["digest"], checks, report.kernels, report.gflop)


def _export(request: Request, name: str, files: dict[str, FileEntry]) -> ExportEntry:
    verdict = records.read(Verdict, request.inputs[f"delivery:{name}"])
    listed = {file: entry.sha256 for file, entry in files.items() if file.startswith(f"{name}/")}
    sources = {
        component: request.digests[f"onnx:{component}/{MODEL_NAME}"] for component in request.inputs_named("onnx")
    }
    if (verdict.files, verdict.sources) != (listed, sources):
        raise KilnError(f"the export {name} has changed since it was validated: build again, without skipping steps")
    return replace(verdict.entry, options=request.params["exports"][name])


def _source(request: Request, component: str, folder: Path) -> dict[str, Blob]:
    prefix = f"onnx:{component}/"
    files = {role.removeprefix(prefix): sha for role, sha in request.digests.items() if role.startswith(prefix)}
    return {name: Blob((folder / name).stat().st_size, sha256) for name, sha256 in files.items()}
