"""validate:<model>:<component>"""

import numpy as np

from modelkiln_runtime.format import records
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import network_signature
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.samples import Array
from modelkiln_runtime.run.unit import Unit
from stages.compile.artifact import Capture
from stages.protocol.request import Request
from stages.reference.network import Reference
from stages.validate import pose
from stages.validate.checks import UnitChecks
from stages.validate.parity import Tolerance, allowed_errors, compare

_SAMPLES = (3, 4, 5)  # none that the compile saw


def run(request: Request, bundled: Unit | None = None) -> None:
    interface = records.read(Interface, request.inputs["interface"])
    runs = validation_inputs(request)
    # The reference goes first and is let go, so that a large model is never in memory twice.
    expected = list(map(Reference(request.inputs["onnx"]), runs))
    checks = UnitChecks(request, bundled)
    checks.check_replay()
    tolerance = Tolerance.of(interface, request.tools, request.params["tolerance"])
    actual = []
    for inputs, reference, allowed in zip(runs, expected, allowed_errors(interface, expected, tolerance), strict=True):
        actual.append(checks.run(inputs))
        checks.leave_for_the_device(reference, allowed, tolerance.rtol)
    checks.errors = compare(interface, actual, expected, tolerance)
    checks.passed.append("parity")
    if request.params["driving"]:
        _check_pose(checks, interface)
    checks.finish()


def validation_inputs(request: Request) -> list[dict[str, Array]]:
    signature = records.read(Capture, request.inputs["capture"]).signature
    runs = [samples.sample(signature, index) for index in _SAMPLES]
    if "vision_onnx" in request.inputs:
        features = _real_features(request)
        random = np.random.default_rng(0)
        for inputs in runs:
            rows = random.integers(0, len(features), inputs["features_buffer"].shape[:2])
            inputs["features_buffer"] = features[rows]
    return runs


def _real_features(request: Request) -> Array:
    """A policy may be well behaved only on what its own vision model gives, and the other way round."""
    vision = records.read(Interface, request.inputs["vision_interface"])
    reference, signature = Reference(request.inputs["vision_onnx"]), network_signature("vision", vision)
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
