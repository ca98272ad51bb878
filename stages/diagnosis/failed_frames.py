"""Turns the frame on which a drive failed into a component's sample, for the search for the failing node."""

from stages.protocol.drive import FindFailedFrames
from stages.protocol.messages import Context
from stages.reference import expected
from stages.reference.drive import FreeRun
from stages.reference.inputs import Sample
from stages.reference.tolerance import expect_of_few


def run(params: FindFailedFrames, context: Context) -> None:
    model = FreeRun(params.reference)
    specs = model.wiring.interfaces[params.component].inputs
    frames = [
        Sample(leg.label(frame), {name: fed[name].reshape(spec.shape) for name, spec in specs.items()})
        for (leg, frame), (fed, _) in zip(model.judged, model.drive(), strict=True)
        if frame in leg.milestones or leg.label(frame) in params.cause
    ]
    failed = [each for each in frames if each.label in params.cause] or frames
    samples = expect_of_few(model.references[params.component], failed)
    expected.write(params.expected.path, expected.Expectations(samples, [], [], []))
