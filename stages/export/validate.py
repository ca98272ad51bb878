"""validate:<model>:export_<format>: loads a format's files as its fork does, drives them, and checks every JIT in them.

Each JIT gets all the checks of its kind of unit, with the others loaded beside it. The long drive is a step of its
own, validate:<model>:long_<format>, which runs once for each architecture.
"""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, cast

from modelkiln_runtime.check.consumers import Shipped
from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format import containers
from modelkiln_runtime.format.manifest import BundledUnit, Checks, ExportEntry
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile import held_weights, host_code
from stages.compile.artifact import load_unit, open_device_for
from stages.export import calls, contents, framing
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
from stages.protocol.drive import Course
from stages.protocol.export import Bundle, DriveExportLong, ExportVerdict, ValidateExport
from stages.protocol.messages import Context
from stages.protocol.params import File
from stages.protocol.tune import ShippedExport
from stages.protocol.validate import (
    FusedValidation,
    Measurements,
    NetworkValidation,
    Validation,
    WarpValidation,
)
from stages.validate import drive, fused, network, pose, timing, warp
from stages.validate.checks import Passed


def run(params: ValidateExport | DriveExportLong, context: Context) -> None:
    export, bundle = export_of(params), params.bundle
    subject, files = bundle.subject.read(), dict(bundle.folder.files)
    if isinstance(params, DriveExportLong):
        pickled = cast(PickleExport, export)
        load = cache(lambda: Shipped(load_units(params, context, pickled, subject)[0], subject.wiring))
        params.frames.write(drive.long(load, cast(Course, bundle.course), context.tools))
        allowed = open_device_for(context, (each.unit for each in bundle.validations.values()))
        timing.whole_frames(load, params.timing, context.tools, allowed)
        return
    measured: dict[str, Measurements] = {}
    if isinstance(export, CustomExport):
        units = {name: validation.unit for name, validation in bundle.validations.items()}
        open_device_for(context, units.values())
        given = ExportContext(
            **vars(context), sources=params.sources, units=units, validations=bundle.validations, course=bundle.course
        )
        for file in (each for each in files if each.endswith("_metadata.pkl") and not params.foreign):
            contents.check_facts(pickle.loads((bundle.folder.path / file).read_bytes()), subject, file)
        entry = ExportEntry(dict.fromkeys(files), {}, export.validate(given, subject, bundle.folder.path))
    elif isinstance(export, PickleExport):
        entry, measured = _check_pickles(params, context, export, subject)
    params.verdict.write(ExportVerdict(entry, files, subject.sources, subject.behavior_version))
    params.measurements.write(measured)


def load_units(
    params: ValidateExport | DriveExportLong | ShippedExport, context: Context, export: PickleExport, subject: Subject
) -> tuple[dict[str, Unit], dict[str, tuple[str, str | None]]]:
    """Returns each unit, and its file and its key in that."""
    validations = params.bundle.validations
    open_device_for(context, (each.unit for each in validations.values()))
    captures = {name: validation.unit.capture.read() for name, validation in validations.items()}
    units, places, own = {}, {}, export.own_units(params.components, subject.cameras)
    for file, described in export.files(subject).items():
        content = _load(params.bundle, context, file, described)
        if not params.foreign:
            contents.check_facts(content, subject, file, required=export.required_facts)
        for key, name, jit in contents.jits(captures, file, described.content, content):
            signature = captures[name].signature
            contents.check_place(name, validations[name], signature, subject, (file, key or ""))
            if not params.foreign:
                calls.check_order(signature)
                calls.check_options(signature, params.options)
                calls.check_names(signature, subject.wiring)
                calls.check_packing(signature, subject.wiring)
                contents.check_specs(signature, content, file)
            if described.container != containers.SPTG:  # that is made anew
                held_weights.check(jit, captures[name].weights)
            if name in own and not signature.is_warp and (consumer := export.consumer(content)):
                calls.check_call(
                    signature, with_warp(consumer, subject.wiring, signature.camera) if signature.camera else consumer
                )
                calls.check_results(signature, consumer, subject.wiring)
            if described.retargetable:
                host_code.check_retargetable(jit)
                capabilities.retarget(jit)
            units[name], places[name] = Unit(jit, signature, context.tools), (file, key)
    return units, places


def _check_pickles(
    params: ValidateExport, context: Context, export: PickleExport, subject: Subject
) -> tuple[ExportEntry, dict[str, Measurements]]:
    """The drive comes first, so that each JIT must still pass its selftest after the others have run."""
    bundle, files, driven = params.bundle, export.files(subject), drive.DriveResults({}, {})
    units, places = load_units(params, context, export, subject)
    for container in {each.container for each in files.values()}:
        framing.check(container)
    if bundle.course and params.drive:
        compiled = (each.unit for each in bundle.validations.values())
        driven = drive.short(Shipped(units, subject.wiring), bundle.course, compiled, params.drive, context.tools)
    entries, measured = {}, {}
    for name, unit in units.items():
        file, key = places[name]
        found = _check_unit(bundle.validations[name], context, unit, File(bundle.folder.path / file))
        if export.checks_zeros:
            pose.check_as_the_fork_does(unit, subject.wiring.interfaces["supercombo"])
        report, measured[name] = found.report, found.measurements
        measured[name].answers.update(driven.answers.get(name, {}))
        entries[name] = BundledUnit(
            file=file,
            container=files[file].container,
            signature=unit.signature,
            selftest=bundle.validations[name].unit.capture.read().digest,
            checks=replace(report.checks, passed=(*report.checks.passed, *driven.passed.get(name, ()))),
            kernels=report.kernels,
            gflop=report.gflop,
            key=key,
            holds_selftest=Selftest(name) in files[file].entries().values(),
            retargetable=files[file].retargetable,
        )
    passed = dict.fromkeys(("contents", "together", *(check for each in driven.passed.values() for check in each)))
    validated_on = (entry.checks.validated_on for entry in entries.values())
    checks = Checks(tuple(passed), _not_made(entries), next(validated_on, context.tools.hardware))
    return ExportEntry({file: described.container for file, described in files.items()}, entries, checks), measured


def _not_made(entries: Mapping[str, BundledUnit]) -> dict[str, str]:
    return {check: why for entry in entries.values() for check, why in entry.checks.not_made.items()}


def _load(bundle: Bundle, context: Context, name: str, described: Pickle) -> Any:
    try:
        with (bundle.folder.path / name).open("rb") as file:
            if described.container == containers.SPTG:
                jits = _compiled_jits(bundle, context, described)
                capabilities.check_sptg(file, jits)
                file.seek(0)
                if context.tools.cross:
                    return capabilities.load_sptg_for_emulator(file, list(jits.values()))
            return containers.load(file, described.container)
    except KilnError as error:
        raise KilnError(f"load: the export does not load ({first_line(error)})") from error


def _compiled_jits(bundle: Bundle, context: Context, described: Pickle) -> dict[Any, Any]:
    """The JITs from which a file was written, by their keys in it."""
    jits = {}
    for key, value in described.entries().items():
        if isinstance(value, Jit):
            jits[key] = load_unit(compiled := bundle.validations[value.unit].unit, context.tools).jit
            held_weights.check(jits[key], compiled.capture.read().weights)
    return jits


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
