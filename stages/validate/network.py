"""validate:<model>:<component>"""

import numpy as np

from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import network_signature
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.samples import Array
from modelkiln_runtime.run.unit import Unit
from stages.protocol.messages import Context
from stages.protocol.validate import NetworkValidation, Source, Validate
from stages.reference.network import Reference
from stages.validate import pose
from stages.validate.checks import Passed, UnitChecks
from stages.validate.parity import Tolerance, allowed_errors, compare

_SAMPLES = (3, 4, 5)  # none that the compile saw


def run(params: Validate[NetworkValidation], context: Context) -> None:
    check(params.validation, context).write(params)


def check(validation: NetworkValidation, context: Context, bundled: Unit | None = None) -> Passed:
    interface = validation.source.interface.read()
    runs = validation_inputs(validation)
    # The reference goes first and is let go, so that a large model is never in memory twice.
    expected = list(map(Reference(validation.source.onnx.path), runs))
    checks = UnitChecks(validation, context, bundled)
    checks.check_replay()
    tolerance = Tolerance.of(interface, context.tools, validation.tolerance)
    actual = []
    for inputs, reference, allowed in zip(runs, expected, allowed_errors(interface, expected, tolerance), strict=True):
        actual.append(checks.run(inputs))
        checks.leave_for_the_device(reference, allowed, tolerance.rtol)
    checks.errors = compare(interface, actual, expected, tolerance)
    checks.passed.append("parity")
    if validation.driving:
        _check_pose(checks, interface)
    return checks.finish()


def validation_inputs(validation: NetworkValidation) -> list[dict[str, Array]]:
    signature = validation.unit.capture.read().signature
    runs = [samples.sample(signature, index) for index in _SAMPLES]
    if validation.vision:
        features = _real_features(validation.vision)
        random = np.random.default_rng(0)
        for inputs in runs:
            rows = random.integers(0, len(features), inputs["features_buffer"].shape[:2])
            inputs["features_buffer"] = features[rows]
    return runs


def _real_features(source: Source) -> Array:
    """A policy may be well behaved only on what its own vision model gives, and the other way round."""
    vision = source.interface.read()
    reference, signature = Reference(source.onnx.path), network_signature("vision", vision)
    outputs = [reference(samples.sample(signature, index))[vision.main_output] for index in _SAMPLES]
    return np.stack([output.reshape(-1)[vision.spans()["hidden_state"]] for output in outputs]).astype(np.float32)


def _check_pose(checks: UnitChecks, interface: Interface) -> None:
    spans = {name: span for name, span in interface.spans().items() if name in pose.SLICES}
    if not spans:
        checks.not_made["pose"] = "it has no pose slices"
        return
    zeros = {name: np.zeros(spec.shape, spec.dtype) for name, spec in checks.signature.arguments.items()}
    output = checks.run(zeros)[interface.main_output].reshape(-1)
    pose.check({name: output[span] for name, span in spans.items()})
    checks.passed.append("pose")
