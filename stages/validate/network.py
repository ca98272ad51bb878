"""validate:<model>:<component>: compares a network with its reference, and checks a driving model's pose."""

from collections.abc import Mapping

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface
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
    if validation.driving:
        zeros = {name: np.zeros(spec.shape, spec.dtype) for name, spec in checks.signature.arguments.items()}
        has_pictures = any(is_picture(*each) for each in checks.signature.arguments.items())
        check_pose(checks, tolerance.sliced, expectations, zeros, has_pictures)
    return checks.finish()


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
