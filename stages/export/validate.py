"""validate:<model>:export_<format>: loads a format's files as its fork does, and checks every JIT in them.

Each JIT gets all the checks of its kind of unit, with the others loaded beside it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format import containers
from modelkiln_runtime.format.manifest import BundledUnit, Checks, ExportEntry
from modelkiln_runtime.format.signature import WARP, Signature
from modelkiln_runtime.run import buffers, samples
from modelkiln_runtime.run.unit import Unit
from stages.backend.device import open_toolchain
from stages.export.format import (
    OWN,
    CustomExport,
    ExportContext,
    Jit,
    Pickle,
    PickleExport,
    Selftest,
    export_of,
)
from stages.protocol.compile import Capture
from stages.protocol.export import ValidateExport, Verdict
from stages.protocol.messages import Context
from stages.protocol.params import File
from stages.protocol.validate import (
    FusedValidation,
    Measurements,
    NetworkValidation,
    Validation,
    WarpValidation,
)
from stages.validate import fused, network, warp
from stages.validate.checks import Passed


def run(params: ValidateExport, context: Context) -> None:
    export, folder = export_of(params), params.bundle.path
    subject = params.subject.read()
    open_toolchain(context)
    files = dict(params.bundle.files)
    measured: dict[str, Measurements] = {}
    if isinstance(export, CustomExport):
        units = {name: validation.unit for name, validation in params.validations.items()}
        given = ExportContext(**vars(context), sources=params.sources, units=units, validations=params.validations)
        entry = ExportEntry(dict.fromkeys(files), {}, export.validate(given, subject, folder))
    elif isinstance(export, PickleExport):
        entry, measured = _check_pickles(params, context, export, export.files(subject))
    params.verdict.write(Verdict(entry, files, subject.sources))
    params.measurements.write(measured)


def _check_pickles(
    params: ValidateExport, context: Context, export: PickleExport, files: Mapping[str, Pickle]
) -> tuple[ExportEntry, dict[str, Measurements]]:
    captures = {name: validation.unit.capture.read() for name, validation in params.validations.items()}
    units: dict[str, Unit] = {}
    places: dict[str, tuple[str, Any]] = {}
    for file, described in files.items():
        content = _load(params.bundle.path / file, described.container)
        for key, name, jit in _jits(captures, file, described, content):
            signature = captures[name].signature
            if name == OWN and (consumer := export.consumer(content)):
                _check_call(signature, consumer)
            units[name], places[name] = Unit(jit, signature, context.tools), (file, key)
    entries, measured = {}, {}
    for name, unit in units.items():
        file, key = places[name]
        found = _check_unit(params.validations[name], context, unit, File(params.bundle.path / file))
        report, measured[name] = found.report, found.measurements
        entries[name] = BundledUnit(
            file=file,
            container=files[file].container,
            signature=unit.signature,
            selftest=captures[name].digest,
            checks=report.checks,
            kernels=report.kernels,
            gflop=report.gflop,
            key=None if key is None else repr(key),
            holds_selftest=Selftest(name) in files[file].entries().values(),
        )
    passed = ["contents", *_check_chains(units)]
    for name, unit in units.items():
        if unit.selftest() != entries[name].selftest:
            raise KilnError(f"together: {name} computes differently once the export's other JITs have run")
    checks = Checks((*passed, "together"), _not_made(entries), report.checks.validated_on)
    return ExportEntry({file: described.container for file, described in files.items()}, entries, checks), measured


def _not_made(entries: Mapping[str, BundledUnit]) -> dict[str, str]:
    return {check: why for entry in entries.values() for check, why in entry.checks.not_made.items()}


def _load(path: Path, container: str) -> Any:
    try:
        with path.open("rb") as file:
            return containers.load(file, container)
    except KilnError as error:
        raise KilnError(f"load: the export does not load ({first_line(error)})") from error


def _jits(
    captures: Mapping[str, Capture], file: str, described: Pickle, content: Any
) -> Iterator[tuple[Any, str, Any]]:
    """Holds a loaded file against its description. Yields each JIT, after its key and its unit's name."""
    wanted, found = described.entries(), content if isinstance(content, dict) else {None: content}
    if wanted.keys() != found.keys():
        raise KilnError(f"contents: {file} has the keys {list(found)}, not {list(wanted)}")
    for key, value in wanted.items():
        if isinstance(value, Jit):
            yield key, value.unit, found[key]
        elif found[key] != (captures[value.unit].digest if isinstance(value, Selftest) else value):
            raise KilnError(f"contents: {key} in {file} is not what was to be written")


def _check_call(compiled: Signature, consumer: Signature) -> None:
    for name in {**compiled.arguments, **consumer.arguments}:
        if (ours := compiled.arguments.get(name)) != (theirs := consumer.arguments.get(name)):
            ours_text, theirs_text = (
                f"{each.dtype} {each.shape} on the {each.place} device" if each else "nothing"
                for each in (ours, theirs)
            )
            raise KilnError(f"consumer: as {name} the fork passes {theirs_text}, but the JIT takes {ours_text}")
    for what, ours_listed, theirs_listed in (
        ("packs", list(compiled.packed.items()), list(consumer.packed.items())),
        ("expects", list(compiled.outputs.values()), list(consumer.outputs.values())),
    ):
        if ours_listed != theirs_listed:
            raise KilnError(f"consumer: the fork {what} {theirs_listed}, but the JIT has {ours_listed}")


def _check_unit(validation: Validation, context: Context, unit: Unit, file: File) -> Passed:
    """As the stage does that validates such a unit."""
    match validation := replace(validation, unit=replace(validation.unit, artifact=file)):
        case NetworkValidation():
            return network.check(validation, context, unit)
        case FusedValidation():
            return fused.check(validation, context, unit)
        case WarpValidation():
            return warp.check(validation, context, unit)
    raise TypeError(f"no stage checks a {type(validation).__name__}")


def _check_chains(units: Mapping[str, Unit]) -> list[str]:
    """A fork hands a warp's own result to the next JIT, which refuses a tensor laid out unlike its capture's."""
    warps = {name: unit for name, unit in units.items() if unit.signature.is_warp}
    takers = [
        (unit, argument)
        for unit in units.values()
        for argument, spec in unit.signature.arguments.items()
        if (argument, spec.place) == ("warped", WARP)
        or (argument == "input_img" and unit.devices[spec.place] == unit.devices[WARP])
    ]
    for taker, argument in takers:
        inputs = samples.sample(taker.signature, 2)
        for name, source in warps.items():
            copied = taker.run(inputs | {argument: source.run(samples.sample(source.signature, 2))["warped"]})
            taker.write(inputs)
            try:
                chained = taker.call({argument: source.call()["warped"]})
            except Exception as error:  # its type differs between tinygrads
                raise KilnError(f"chain: the result of {name} is refused ({first_line(error)})") from error
            if not all(np.array_equal(buffers.read(tensor), copied[output]) for output, tensor in chained.items()):
                raise KilnError(f"chain: the result of {name} gives other outputs than a copy of it does")
    return ["chain"] if takers and warps else []
