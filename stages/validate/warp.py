"""validate:<model>:warp_<W>x<H>: compares a warp with the NumPy reference, pixel by pixel."""

from modelkiln_runtime.check.warp_check import check_warp
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.unit import Unit
from stages.protocol.messages import Context
from stages.protocol.validate import Validate, WarpValidation
from stages.validate.checks import Passed, UnitChecks


def run(params: Validate[WarpValidation], context: Context) -> None:
    check(params.validation, context).write(params)


def check(validation: WarpValidation, context: Context, bundled: Unit | None = None) -> Passed:
    checks = UnitChecks(validation, context, bundled)
    checks.check_replay([samples.sample(checks.signature, 2)])
    check_warp(checks.unit, validation.camera, validation.model_size)
    checks.passed.append("reference")
    return checks.finish()
