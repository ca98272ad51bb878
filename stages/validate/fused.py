"""validate:<model>:step: checks the fused model's queues, and compares its outputs with the reference's."""

from dataclasses import replace

import numpy as np

from modelkiln_runtime.check.watched import FEATURE_QUEUE, fed_back_by_the_caller
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import PREVIOUS, Signature, fused_signature
from modelkiln_runtime.run.unit import Unit
from stages.protocol.messages import Context
from stages.protocol.validate import FusedValidation, Validate
from stages.reference import expected
from stages.reference.expected import Arrays, Expectations, Expected, Response
from stages.reference.history import History
from stages.validate.arguments import Arguments
from stages.validate.checks import Passed, UnitChecks
from stages.validate.network import check_pose
from stages.validate.parity import ParityTolerance


def run(params: Validate[FusedValidation], context: Context) -> None:
    check(params.validation, context).write(params)


def check(validation: FusedValidation, context: Context, bundled: Unit | None = None) -> Passed:
    wiring = validation.wiring.read()
    checks = UnitChecks(validation, context, bundled, wiring)
    _check_lengths(checks.signature, wiring)  # this comes first, since no sample fits a queue of the wrong length
    expectations = fitted(reference := expected.read(validation.expected.path), checks.signature, wiring)
    checks.check_replay([sample.inputs for sample in expectations.samples])
    _check_rows_read(checks, expectations)
    checks.check_parity(
        wiring.interfaces, expectations, ParityTolerance.of(context.tools, validation.tolerance, wiring.interfaces)
    )
    checks.passed.append("history")
    if validation.pose:
        check_pose(checks, wiring.interfaces, expectations, _zeros(reference, checks.signature, wiring), True)
    return checks.finish()


def _check_lengths(signature: Signature, wiring: Wiring) -> None:
    for queue in (queue for queue in wiring.queues if queue.name in signature.arguments):
        shape, right = signature.arguments[queue.name].shape, History.of(wiring).queue(queue.feeds).shape
        if shape != right:
            raise KilnError(f"history: {queue.name} is {shape}, and the model's inputs call for {right}")


def _check_rows_read(checks: UnitChecks, expectations: Expectations) -> None:
    """Checks that no queue is read one row off. Real features would hide that, since nearby frames' look alike.

    So the last sample's rows differ strongly, and the unit must lie nearer to its true outputs than to those of a
    history in which any series has slipped by a frame.
    """
    loud = expectations.samples[-1]
    actual = checks.answer(loud.inputs)
    for slip in expectations.slips:
        if _distance(actual, slip.outputs) < _distance(actual, loud.outputs) / 2:
            raise KilnError(f"history: the model gets {slip.label}")


def _distance(actual: Arrays, expected: Arrays) -> float:
    differences = [
        output.astype(np.float64).reshape(-1) - expected[name].reshape(-1) for name, output in actual.items()
    ]
    return float(np.linalg.norm(np.concatenate(differences)))


def _zeros(reference: Expectations, signature: Signature, wiring: Wiring) -> Arrays:
    """The arguments for a history and pictures of zeros. A JIT that warps still needs real matrices."""
    first = reference.samples[0]
    blank = replace(first, inputs={name: np.zeros_like(each) for name, each in first.inputs.items()})
    return fitted(replace(reference, samples=[blank], responses=[]), signature, wiring).samples[0].inputs


def fitted(expectations: Expectations, signature: Signature, wiring: Wiring) -> Expectations:
    """Adapts the reference's samples to a fused model with this signature."""
    caller_feeds_back, as_arguments = PREVIOUS in signature.packed, Arguments(signature, wiring)
    unused = {name: np.zeros(spec.shape, spec.dtype) for name, spec in signature.arguments.items()}

    def arguments(inputs: Arrays) -> Arrays:
        return unused | as_arguments(fed_back_by_the_caller(inputs) if caller_feeds_back else inputs)

    def is_given(output: str) -> bool:
        return output != FEATURE_QUEUE or not caller_feeds_back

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
