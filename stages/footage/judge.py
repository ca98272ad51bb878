"""validate:<model>:footage: holds a drive's log against the reference warp, history and networks.

The history is given the features that the release itself gave, so errors do not pile up over the drive, and each
component is held to the tolerance that it has alone.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from modelkiln_runtime.check.warp_reference import wrong_driving_pixels, wrong_monitoring_pixels
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.run.samples import Array
from stages.footage.clip import Clip, DriveLog, judged_frames
from stages.process.channel import channel
from stages.protocol.footage import JudgeFootage
from stages.protocol.messages import Context
from stages.protocol.validate import SliceError
from stages.reference.expected import Expected
from stages.reference.history import History
from stages.reference.inputs import Sample
from stages.reference.network import Reference
from stages.reference.tolerance import expect
from stages.validate.parity import Tolerance, compare

_FEWEST_SAMPLES = 6  # for a sound noise floor; the frames of a shorter clip are taken again


def run(params: JudgeFootage, context: Context) -> None:
    clip, log, wiring = Clip.read(params.clip.path), DriveLog.read(params.log.path), params.wiring.read()
    if log.units:
        _check_warps(clip, log, wiring)
        _check_networks(params, log, wiring, judged_frames(len(clip)))
    else:
        channel.note("the model has no warp, so it was not driven through the footage")
    params.passed.write({name: str(sha256) for name, sha256 in log.units.items()})


def _check_warps(clip: Clip, log: DriveLog, wiring: Wiring) -> None:
    layout = nv12_layout(*clip.camera)
    for view, frames in log.seen.items():
        for frame, seen in enumerate(frames):
            source = clip.frame(view, frame), clip.matrices[view], layout
            if wiring.driving:
                wrong = wrong_driving_pixels(seen, *source)
            else:
                wrong = wrong_monitoring_pixels(seen.reshape(wiring.model_size[::-1]), *source)
            if wrong:
                raise KilnError(f"warp: on frame {frame} of the footage, {wrong} pixels of the {view} view are wrong")


def _check_networks(params: JudgeFootage, log: DriveLog, wiring: Wiring, judged: list[int]) -> None:
    samples, tolerance = list(_samples(log, wiring, judged)), records.read(Tolerance, params.tolerance.path)
    errors: list[SliceError] = []
    for done, (name, interface) in enumerate(wiring.interfaces.items()):
        channel.progress(done, len(wiring.interfaces), "components")
        actual = [
            {interface.main_output: log.outputs[name][frame]}
            | {successor: log.states_after[state][row] for state, successor in wiring.states.items()}
            for row, frame in enumerate(judged)
        ]
        taken = samples * -(-_FEWEST_SAMPLES // len(samples))
        expected = expect(Reference(params.sources[name].path), taken, [tolerance.precision])[: len(samples)]
        logged = [_only(actual[0], each) for each in expected]
        errors += compare({interface.main_output: interface}, actual, logged, tolerance).values()
    worst = max(errors, key=lambda error: error.share)
    channel.note(f"over {judged[-1] + 1} frames of footage, {worst.worst} at worst: {worst.share:.0%} of its tolerance")


def _only(names: Collection[str], sample: Expected) -> Expected:
    """A file may have outputs that `step` does not give."""
    allowed = {precision: {name: each[name] for name in names} for precision, each in sample.allowed.items()}
    return replace(sample, outputs={name: sample.outputs[name] for name in names}, allowed=allowed)


def _samples(log: DriveLog, wiring: Wiring, judged: list[int]) -> Iterator[Sample]:
    """All that the networks must have been given on each judged frame."""
    shapes = {name: spec.shape for name, spec in wiring.inputs.items()}
    history = History(shapes, wiring.frame_skip, split="vision" in wiring.interfaces)
    series = log.seen | (_driving_series(log, wiring) if wiring.driving else {})
    for row, frame in enumerate(judged):
        inputs = {name: log.inputs[name][frame] for name in wiring.given}
        inputs |= {name: log.states_before[name][row] for name in wiring.states}
        history.past = {name: list(rows[: frame + 1]) for name, rows in series.items()}
        if not wiring.driving:
            inputs["input_img"] = series["driver"][frame]
        elif wiring.family == "stateful":
            inputs["new_img"] = np.stack([series["road"][frame], series["wide"][frame]])
        if wiring.desire:  # unless the model takes a history of them
            inputs[wiring.desire] = series["pulse"][frame]
        inputs |= history.inputs()
        yield Sample(f"frame {frame} of the footage", {name: inputs[name].reshape(shapes[name]) for name in shapes})


def _driving_series(log: DriveLog, wiring: Wiring) -> dict[str, Array]:
    desires, outputs = log.inputs["desire"], log.outputs[next(iter(wiring.interfaces))]
    pulses = desires * (np.diff(desires, axis=0, prepend=0) > 0) * (np.arange(desires.shape[1]) > 0)
    return {"pulse": pulses, "features": outputs.reshape(len(outputs), -1)[:, slice(*wiring.features or (0, 0))]}
