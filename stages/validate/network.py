"""validate:<model>:<component>: compares a network with its reference, and checks a driving model's pose."""

import numpy as np

from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.run.unit import Unit
from stages.protocol.messages import Context
from stages.protocol.validate import NetworkValidation, Validate
from stages.reference import expected
from stages.validate import pose
from stages.validate.checks import Passed, UnitChecks
from stages.validate.parity import ParityTolerance


def run(params: Validate[NetworkValidation], context: Context) -> None:
    check(params.validation, context).write(params)


def check(validation: NetworkValidation, context: Context, bundled: Unit | None = None) -> Passed:
    interface, expectations = validation.interface.read(), expected.read(validation.expected.path)
    checks = UnitChecks(validation, context, bundled)
    checks.check_replay([sample.inputs for sample in expectations.samples])
    tolerance = ParityTolerance.of(context.tools, validation.tolerance, interface.half)
    checks.check_parity({interface.main_output: interface}, expectations, tolerance)
    if validation.driving:
        _check_pose(checks, interface)
    return checks.finish()


def _check_pose(checks: UnitChecks, interface: Interface) -> None:
    spans = {name: span for name, span in interface.spans().items() if name in pose.SLICES}
    if not spans:
        checks.not_made["pose"] = "it has no pose slices"
        return
    zeros = {name: np.zeros(spec.shape, spec.dtype) for name, spec in checks.signature.arguments.items()}
    output = checks.answer(zeros)[interface.main_output].reshape(-1)
    pose.check({name: output[span] for name, span in spans.items()})
    checks.passed.append("pose")
