"""validate:<model>:step: checks the fused model's queues, and compares its outputs with the reference's."""

from dataclasses import replace

import numpy as np

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import PREVIOUS, Signature, fused_signature
from modelkiln_runtime.run.unit import Unit
from stages.protocol.messages import Context
from stages.protocol.validate import FusedValidation, Validate
from stages.reference import expected
from stages.reference.expected import Arrays, Expectations, Expected, Response
from stages.validate import history
from stages.validate.arguments import Arguments
from stages.validate.checks import Passed, UnitChecks
from stages.validate.parity import ParityTolerance

_FEATURES = "feat_q"


def run(params: Validate[FusedValidation], context: Context) -> None:
    check(params.validation, context).write(params)


def check(validation: FusedValidation, context: Context, bundled: Unit | None = None) -> Passed:
    checks, wiring = UnitChecks(validation, context, bundled), validation.wiring.read()
    history.check_queues(checks, wiring)  # this comes first, since no sample fits a queue of the wrong length
    expectations = fitted(expected.read(validation.expected.path), checks.signature, wiring)
    checks.check_replay([sample.inputs for sample in expectations.samples])
    history.check_rows_read(checks, expectations)
    checks.check_parity(
        wiring.interfaces, expectations, ParityTolerance.of(context.tools, validation.tolerance, wiring.interfaces)
    )
    checks.passed.append("history")
    return checks.finish()


def fitted(expectations: Expectations, signature: Signature, wiring: Wiring) -> Expectations:
    """Adapts the reference's samples to a fused model with this signature."""
    caller_feeds_back, as_arguments = PREVIOUS in signature.packed, Arguments(signature, wiring)
    unused = {name: np.zeros(spec.shape, spec.dtype) for name, spec in signature.arguments.items()}

    def arguments(inputs: Arrays) -> Arrays:
        if caller_feeds_back:  # then the newest features are not yet in the queue, and the oldest row is never read
            inputs = inputs | {PREVIOUS: inputs[_FEATURES][-1], _FEATURES: np.roll(inputs[_FEATURES], 1, axis=0)}
        return unused | as_arguments(inputs)

    def is_given(output: str) -> bool:
        return output != _FEATURES or not caller_feeds_back

    def sample(each: Expected) -> Expected:
        outputs = {name: value for name, value in each.outputs.items() if is_given(name)}
        allowed = {precision: {name: bounds[name] for name in outputs} for precision, bounds in each.allowed.items()}
        return replace(each, inputs=arguments(each.inputs), outputs=outputs, allowed=allowed)

    def response(each: Response) -> Response:
        moved = {precision: list(filter(is_given, names)) for precision, names in each.moved.items()}
        return Response(each.label, arguments(expectations.samples[0].inputs | each.changed), moved)

    return replace(
        expectations,
        samples=list(map(sample, expectations.samples)),
        responses=list(map(response, expectations.responses)),
        selftest=expectations.selftest if signature.arguments == fused_signature(wiring).arguments else [],
    )
