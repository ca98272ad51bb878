"""validate:<model>:export_<format>: loads a format's files as its fork does, and checks every JIT in them.

Each JIT gets all the checks of its kind of unit, with the others loaded beside it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format import containers
from modelkiln_runtime.format.manifest import BundledUnit, Checks, ExportEntry
from modelkiln_runtime.format.signature import COMPUTE, Signature
from modelkiln_runtime.run import buffers, samples
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile import host_code
from stages.compile.artifact import load_unit, open_device_for
from stages.export.conventions import with_warp
from stages.export.format import (
    CustomExport,
    ExportContext,
    Jit,
    Pickle,
    PickleExport,
    Selftest,
    Subject,
    export_of,
)
from stages.protocol.compile import Capture
from stages.protocol.export import ExportVerdict, ValidateExport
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
    open_device_for(context, (each.unit for each in params.validations.values()))
    files = dict(params.bundle.files)
    measured: dict[str, Measurements] = {}
    if isinstance(export, CustomExport):
        units = {name: validation.unit for name, validation in params.validations.items()}
        given = ExportContext(**vars(context), sources=params.sources, units=units, validations=params.validations)
        entry = ExportEntry(dict.fromkeys(files), {}, export.validate(given, subject, folder))
    elif isinstance(export, PickleExport):
        entry, measured = _check_pickles(params, context, export, subject)
    params.verdict.write(ExportVerdict(entry, files, subject.sources))
    params.measurements.write(measured)


def _check_pickles(
    params: ValidateExport, context: Context, export: PickleExport, subject: Subject
) -> tuple[ExportEntry, dict[str, Measurements]]:
    files = export.files(subject)
    captures = {name: validation.unit.capture.read() for name, validation in params.validations.items()}
    units: dict[str, Unit] = {}
    places: dict[str, tuple[str, str | None]] = {}
    own = export.own_units(params.components, subject.cameras)
    for file, described in files.items():
        content = _load(params, context, file, described)
        for key, name, jit in _jits(captures, file, described.content, content):
            signature = captures[name].signature
            if name in own and not signature.is_warp and (consumer := export.consumer(content)):
                _check_call(
                    signature, with_warp(consumer, subject.wiring, signature.camera) if signature.camera else consumer
                )
            if described.retargetable:
                host_code.check_retargetable(jit)
                capabilities.retarget(jit)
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
            key=key,
            holds_selftest=Selftest(name) in files[file].entries().values(),
            retargetable=files[file].retargetable,
        )
    passed = ["contents", *_check_chains(units)]
    for name, unit in units.items():
        if unit.selftest() != entries[name].selftest:
            raise KilnError(f"together: {name} computes differently once the export's other JITs have run")
    validated_on = (entry.checks.validated_on for entry in entries.values())
    checks = Checks((*passed, "together"), _not_made(entries), next(validated_on, context.tools.hardware))
    return ExportEntry({file: described.container for file, described in files.items()}, entries, checks), measured


def _not_made(entries: Mapping[str, BundledUnit]) -> dict[str, str]:
    return {check: why for entry in entries.values() for check, why in entry.checks.not_made.items()}


def _load(params: ValidateExport, context: Context, name: str, described: Pickle) -> Any:
    try:
        with (params.bundle.path / name).open("rb") as file:
            if described.container == containers.SPTG and context.tools.cross:
                jits = [load_unit(each.unit, context.tools).jit for each in params.validations.values()]
                return capabilities.load_sptg_for_emulator(file, jits)
            return containers.load(file, described.container)
    except KilnError as error:
        raise KilnError(f"load: the export does not load ({first_line(error)})") from error


def _jits(
    captures: Mapping[str, Capture], file: str, wanted: Any, found: Any, path: tuple[Any, ...] = ()
) -> Iterator[tuple[str | None, str, Any]]:
    """Checks a loaded file against its description. Yields the key, the unit's name and the JIT, for each JIT in it."""
    if isinstance(wanted, Jit):
        yield ": ".join(map(repr, path)) or None, wanted.unit, found
    elif isinstance(wanted, dict) and isinstance(found, dict):
        if wanted.keys() != found.keys():
            raise KilnError(f"contents: {file} has the keys {list(found)}, not {list(wanted)}")
        for key, value in wanted.items():
            yield from _jits(captures, file, value, found[key], (*path, key))
    elif found != (captures[wanted.unit].digest if isinstance(wanted, Selftest) else wanted):
        raise KilnError(f"contents: {', '.join(map(str, path)) or 'all'} in {file} is not what was to be written")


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
    """Gives a JIT of the export the same checks as the `validate` stage gives that kind of unit."""
    match validation := replace(validation, unit=replace(validation.unit, artifact=file)):
        case NetworkValidation():
            return network.check(validation, context, unit)
        case FusedValidation():
            return fused.check(validation, context, unit)
        case WarpValidation():
            return warp.check(validation, context, unit)
    raise TypeError(f"no stage checks a {type(validation).__name__}")


def _check_chains(units: Mapping[str, Unit]) -> list[str]:
    """Passes each warp's results straight to the next JIT, as a fork does.

    A JIT refuses a tensor that is laid out differently from the one that it was captured with.
    """
    warps = {name: unit for name, unit in units.items() if unit.signature.is_warp}
    takers = [unit for unit in units.values() if not unit.signature.is_warp]
    chains = [(name, taker, handed) for name in warps for taker in takers if (handed := _handed(warps[name], taker))]
    for name, taker, handed in chains:
        source, inputs = warps[name], samples.sample(taker.signature, 2)
        pictures = source.run(samples.sample(source.signature, 2))
        copied = taker.run(inputs | {argument: pictures[output] for argument, output in handed.items()})
        taker.write(inputs)
        source.write(samples.sample(source.signature, 2))
        try:
            results = source.call()
            chained = taker.call({argument: results[output] for argument, output in handed.items()})
        except Exception as error:  # its type differs between tinygrads
            raise KilnError(f"chain: the result of {name} is refused ({first_line(error)})") from error
        if not all(np.array_equal(buffers.read(tensor), copied[output]) for output, tensor in chained.items()):
            raise KilnError(f"chain: the result of {name} gives other outputs than a copy of it does")
    return ["chain"] if chains else []


def _handed(warp: Unit, taker: Unit) -> dict[str, str]:
    """Maps the taker's arguments to the warp's outputs that a fork passes without a copy, which are those on one
    device.
    """
    device = warp.devices[warp.signature.place if "warped" in warp.signature.outputs else COMPUTE]
    outputs = {"input_img": "warped"} | {name: name for name in warp.signature.outputs}
    arguments = taker.signature.arguments.items()
    return {
        name: outputs[name]
        for name, spec in arguments
        if outputs.get(name) in warp.signature.outputs and taker.devices[spec.place] == device
    }
