"""validate:<model>:export_<format>: loads a format's files as its fork does, drives them, and checks every JIT in them.

Each JIT gets all the checks of its kind of unit, with the others loaded beside it. The long drive is a step of its
own, validate:<model>:long_<format>, which runs once for each architecture.
"""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, cast

from modelkiln_runtime.check.consumers import Shipped
from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format import containers
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.manifest import BundledUnit, Checks, ExportEntry
from modelkiln_runtime.format.signature import CLAMPED_WARP, PACKED, Convention, Signature
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile import held_weights, host_code
from stages.compile.artifact import load_unit, open_device_for
from stages.export import framing
from stages.export.conventions import with_warp
from stages.export.format import (
    CustomExport,
    ExportContext,
    Jit,
    Padding,
    Pickle,
    PickleExport,
    Selftest,
    Subject,
    export_of,
)
from stages.export.policy import STOCK_INPUTS
from stages.protocol.compile import Capture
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
from stages.reference import second_reading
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
            _check_facts(pickle.loads((bundle.folder.path / file).read_bytes()), subject, file)
        entry = ExportEntry(dict.fromkeys(files), {}, export.validate(given, subject, bundle.folder.path))
    elif isinstance(export, PickleExport):
        entry, measured = _check_pickles(params, context, export, subject)
    params.verdict.write(ExportVerdict(entry, files, subject.sources))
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
            _check_facts(content, subject, file)
        for key, name, jit in _jits(captures, file, described.content, content):
            signature = captures[name].signature
            _check_place(name, validations[name], signature, subject, (file, key or ""))
            if not params.foreign:
                _check_order(signature)
                _check_border(signature, params.options)
                _check_names(signature, subject.wiring)
                _check_packing(signature, subject.wiring)
                _check_specs(signature, content, file)
            if described.container != containers.SPTG and not described.retargetable:  # those are made anew
                held_weights.check(jit, captures[name].weights)
            if name in own and not signature.is_warp and (consumer := export.consumer(content)):
                _check_call(
                    signature, with_warp(consumer, subject.wiring, signature.camera) if signature.camera else consumer
                )
                _check_results(signature, consumer, subject.wiring)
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
            if described.container == containers.SPTG and context.tools.cross:
                jits = [load_unit(each.unit, context.tools).jit for each in bundle.validations.values()]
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
    elif isinstance(wanted, Padding):
        return  # no fork reads it
    elif found != (captures[wanted.unit].digest if isinstance(wanted, Selftest) else wanted):
        raise KilnError(f"contents: {', '.join(map(str, path)) or 'all'} in {file} is not what was to be written")


def _check_facts(content: Any, subject: Subject, *labels: str) -> None:
    """A fork goes by what its files say of the model. The drive does not, and the files' description wrote that.

    `labels` are the file's name and the keys that lead to `content`.
    """
    if not isinstance(content, dict):
        return
    wiring, slices = subject.wiring, content.get("output_slices")
    own = [wiring.interfaces[name] for name in _components_at(labels, wiring)]
    if isinstance(slices, str):  # these are the ONNX file's properties, whose other keys mean nothing to a fork
        slices, content = second_reading.decoded(slices), {}
    if slices is not None and all(slices != each.output_slices for each in own):
        raise KilnError(f"contents: {labels[0]} has other `output_slices` than the model")
    # A fork packs its inputs and finds its states by these.
    for key, side in {"input_shapes": "inputs", "output_shapes": "outputs"}.items():
        shapes = ([(name, spec.shape) for name, spec in getattr(each, side).items()] for each in own)
        if key in content and list(content[key].items()) not in shapes:
            raise KilnError(f"contents: {labels[0]} has other `{key}` than the model, or has them in another order")
    facts = {"frame_skip": wiring.frame_skip, "state_pairs": wiring.states}
    for key, right in (facts | {"behavior_version": subject.behavior_version}).items():
        if content.get(key, right) != right:
            raise KilnError(f"contents: {labels[0]} has a `{key}` of {content[key]}, and the model's is {right}")
    for key, value in content.items():
        _check_facts(value, subject, *labels, str(key))


def _components_at(labels: Sequence[str], wiring: Wiring) -> list[str]:
    """The components that a fork may look for under these labels. It calls the policy that steers by either name."""
    roles = {"off_policy": ("off_policy",), "policy": ("on_policy", "policy"), "vision": ("vision",)}
    named = next((names for word, names in roles.items() if any(word in label for label in labels)), ())
    return [name for name in wiring.interfaces if name in named] or list(wiring.interfaces)


def _check_place(name: str, checked: Validation, signature: Signature, subject: Subject, labels: Sequence[str]) -> None:
    """A fork finds a JIT by a file's name or by a key, and the drive goes by the unit's own name."""
    if name in subject.wiring.interfaces and name not in _components_at(labels, subject.wiring):
        raise KilnError(f"contents: {name} lies in {labels[0]}, where the fork looks for another component")
    camera = checked.camera if isinstance(checked, WarpValidation) else signature.camera
    for label in labels if camera else ():
        sizes = {(int(width), int(height)) for width, height in re.findall(r"(\d+)(?:x|, )(\d+)", label)}
        if camera not in sizes and not sizes.isdisjoint(subject.cameras):
            raise KilnError(f"contents: {name} lies under {label}, where the fork looks for another camera's")


def _check_order(signature: Signature) -> None:
    """The drive calls a JIT by the convention that compiled it, so it cannot see what has changed places."""
    convention = signature.convention or Convention()
    if "vision" in list(convention.returns or signature.outputs)[1:] and signature.kind == "step":
        raise KilnError("consumer: the fork takes the first result for the vision model's, and the JIT gives another")
    rings = ("img_q", "frame", "tfm", "big_img_q", "big_frame", "big_tfm"), ("img_q", "img", "big_img_q", "big_img")
    for ours, theirs in zip((convention.order, convention.returns), rings, strict=True):
        if "img_q" in ours and ours != theirs:
            raise KilnError(f"consumer: the fork's warp has {theirs} by position, but the JIT has {ours}")
    blocks = {keyword: list(block.parts) for keyword, block in convention.blocks.items()}
    if signature.camera and blocks[PACKED] != (right := ["tfm", "big_tfm", PACKED, "frame", "big_frame"]):
        raise KilnError(f"consumer: the fork packs {right}, but the JIT has {blocks[PACKED]}")
    for names in (list(convention.order), list(convention.returns or signature.outputs), *blocks.values()):
        if late := [name for at, name in enumerate(names) if f"big_{name}" in names[:at]]:
            raise KilnError(f"consumer: the fork has the road camera first, but the JIT has {late[0]} later in {names}")


def _check_border(signature: Signature, options: Mapping[str, Any]) -> None:
    """A warp is checked by its signature's kind, which also compiled it. A small camera's view leaves the frame."""
    if signature.monitors and (signature.kind == CLAMPED_WARP) != (options.get("layout") == "ring"):
        raise KilnError(f"consumer: the JIT is a {signature.kind}, and the fork's warp fills the border otherwise")


def _check_names(signature: Signature, wiring: Wiring) -> None:
    """A fork takes each name at its word. The drive translates names as the compile did, even if two are crossed."""
    convention = signature.convention or Convention()
    for state, successor in convention.successors.items():
        if successor != wiring.states.get(state):
            raise KilnError(f"consumer: the JIT writes {state} to {successor}, and the fork looks elsewhere for it")
    for ours, theirs in convention.names.items():
        if theirs != ours and theirs in (*signature.arguments, *signature.outputs):
            raise KilnError(f"consumer: the JIT takes the fork's {theirs} for {ours}")


def _check_packing(signature: Signature, wiring: Wiring) -> None:
    """A format's `consumer` may share code with its signature. Forks pack in the files' order or in openpilot's."""
    packed = [name for name in signature.packed if name in wiring.given]
    if all(packed != [name for name in order if name in packed] for order in (wiring.inputs, STOCK_INPUTS)):
        raise KilnError(f"consumer: the JIT packs {packed}, and no fork has that order")


def _check_specs(signature: Signature, content: Any, file: str) -> None:
    """In the generic layout a fork makes its tensors from these tables, and the drive from the signature."""
    if not isinstance(content, dict) or "input_specs" not in content:
        return
    convention = signature.convention or Convention()
    arguments = convention.renamed(signature.arguments)
    inputs = convention.blocks or arguments
    outputs = convention.renamed(signature.outputs) | {new: inputs[old] for old, new in convention.successors.items()}
    for key, specs in ({"input_specs": inputs} | ({} if signature.is_warp else {"output_specs": outputs})).items():
        written = {name: spec[:2] for name, spec in content[key].items()}
        right = {name: (spec.shape, spec.dtype) for name, spec in specs.items()}
        if written != right or (specs is outputs and list(written) != list(right)):  # its buffers go by position
            raise KilnError(f"contents: `{key}` in {file} has {written}, but the JIT takes {right}")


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


def _check_results(compiled: Signature, consumer: Signature, wiring: Wiring) -> None:
    """A fork tells the results apart by position alone, and two components may be equally wide."""
    returned = (compiled.convention and compiled.convention.returns) or compiled.outputs
    for ours, theirs in zip(returned, consumer.outputs, strict=False):
        if ours in wiring.interfaces and ours not in _components_at([theirs], wiring):
            raise KilnError(f"consumer: the fork takes a result for that of {theirs}, and the JIT gives {ours} there")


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
