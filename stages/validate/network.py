"""validate:<model>:<component>: compares a network with its reference, and checks a driving model's pose."""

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
        _check_pose(checks, interface, expectations)
    return checks.finish()


def _check_pose(checks: UnitChecks, interface: Interface, expectations: expected.Expectations) -> None:
    spans = {name: span for name, span in interface.spans().items() if name in pose.SLICES}
    if not spans:
        checks.not_made["pose"] = "it has no pose slices"
        return

    def check_with(inputs: expected.Arrays, label: str) -> None:
        output = checks.answer(inputs)[interface.main_output].reshape(-1)
        pose.check({name: output[span] for name, span in spans.items()}, label)

    try:
        check_with(
            {name: np.zeros(spec.shape, spec.dtype) for name, spec in checks.signature.arguments.items()}, pose.ZEROS
        )
    except KilnError as refusal:
        if not any(is_picture(*each) for each in checks.signature.arguments.items()):
            raise
        try:
            for sample in (each for each in expectations.samples if not each.optional):
                check_with(sample.inputs, sample.label)
        except KilnError as other:
            raise KilnError(f"{refusal}. Also {str(other).removeprefix('pose: ')}") from None
        checks.not_made[f"pose with {pose.ZEROS}"] = why = f"{pose.ONLY_ON_ZEROS} ({refusal})"
        channel.note(why)
    checks.passed.append("pose")
