"""validate:<model>:<component>: compares a network with its reference, and checks a driving model's pose."""

from collections.abc import Mapping

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.run import buffers
from modelkiln_runtime.run.models import Component
from modelkiln_runtime.run.samples import digest
from modelkiln_runtime.run.unit import Unit
from stages.process.channel import channel
from stages.protocol.messages import Context
from stages.protocol.validate import NetworkValidation, Validate
from stages.reference import expected
from stages.reference.inputs import is_picture
from stages.validate import pose
from stages.validate.checks import Passed, UnitChecks
from stages.validate.parity import ParityTolerance


def run(params: Validate[NetworkValidation], context: Context) -> None:
    check(params.validation, context).write(params)


def check(validation: NetworkValidation, context: Context, bundled: Unit | None = None) -> Passed:
    interface, expectations = validation.interface.read(), expected.read(validation.expected.path)
    checks = UnitChecks(validation, context, bundled)
    checks.check_replay([sample.inputs for sample in expectations.samples])
    tolerance = ParityTolerance.of(context.tools, validation.tolerance, {interface.main_output: interface})
    checks.check_parity(tolerance.sliced, expectations, tolerance)
    if not bundled:
        _check_run_alone(checks, interface, *[each.inputs for each in expectations.samples if not each.optional][:2])
    if validation.driving:
        zeros = {name: np.zeros(spec.shape, spec.dtype) for name, spec in checks.signature.arguments.items()}
        has_pictures = any(is_picture(*each) for each in checks.signature.arguments.items())
        check_pose(checks, tolerance.sliced, expectations, zeros, has_pictures)
    return checks.finish()


def _check_run_alone(checks: UnitChecks, interface: Interface, first: expected.Arrays, second: expected.Arrays) -> None:
    """A plain network's user calls the runtime's `run`, and so does one who keeps a model's history.

    The second call's inputs are written over the first's. The third reverses their order, and has its pictures as
    tensors. No call may change an earlier one's result.
    """
    component, arrays = Component(interface, checks.unit, ()), {name: first[name].copy() for name in checks.unit.slots}
    results = [component.run(**arrays)]
    for name, array in arrays.items():
        array[...] = second[name]
    results.append(component.run(**arrays))
    given: dict[str, object] = {name: first[name] for name in reversed(arrays)}
    for name in component.image_inputs:
        if buffers.is_whole((own := checks.unit.slots[name]).tensor):  # to copy a tensor may take a compiler
            (slot := buffers.Slot(own.spec, str(own.tensor.device))).write(first[name])
            given[name] = slot.tensor
    results.append(component.run(**given))
    if [*map(digest, results)] != [digest(checks.answer(each)) for each in (first, second, first)]:
        raise KilnError("replay: the runtime's `run` gives other outputs than the unit itself")


def check_pose(
    checks: UnitChecks,
    sliced: Mapping[str, Interface],
    expectations: expected.Expectations,
    zeros: expected.Arrays,
    has_pictures: bool,
) -> None:
    """`sliced` describes each output, and `zeros` are the arguments with which the networks see only zeros."""
    spans = [(output, *each) for output in sliced for each in sliced[output].spans().items() if each[0] in pose.SLICES]
    if not spans:
        checks.not_made["pose"] = "it has no pose slices"
        return

    def check_with(inputs: expected.Arrays, label: str) -> None:
        outputs = checks.answer(inputs)
        for output, name, span in spans:
            pose.check({name: outputs[output].reshape(-1)[span]}, label)

    try:
        check_with(zeros, pose.ZEROS)
    except KilnError as refusal:
        if not has_pictures:
            raise
        try:
            for sample in (each for each in expectations.samples if not each.optional):
                check_with(sample.inputs, sample.label)
        except KilnError as other:
            raise KilnError(f"{refusal}. Also {str(other).removeprefix('pose: ')}") from None
        checks.not_made[f"pose with {pose.ZEROS}"] = why = f"{pose.ONLY_ON_ZEROS} ({refusal})"
        channel.note(why)
    checks.passed.append("pose")
