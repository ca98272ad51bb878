"""validate:<model>:footage: checks a drive's log against the reference warp, history and networks.

The history is given the features that the release itself gave, so errors do not pile up over the drive, and each
component is held to the tolerance that it has alone.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from modelkiln_runtime.check.warp_reference import wrong_driving_pixels, wrong_monitoring_pixels
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.quantities import SliceError
from modelkiln_runtime.run.samples import Array
from stages.footage.clip import Clip, DriveLog, judged_frames
from stages.process.channel import channel
from stages.protocol.footage import Drive, JudgeFootage
from stages.protocol.messages import Context
from stages.reference.expected import Expected
from stages.reference.history import History
from stages.reference.inputs import Sample
from stages.reference.network import Reference
from stages.reference.tolerance import expect_of_few
from stages.validate.parity import ParityTolerance, compare


@dataclass(frozen=True)
class Judged:
    """One component's actual and expected outputs on the judged frames."""

    interface: Interface
    actual: list[dict[str, Array]]
    expected: list[Expected]
    tolerance: ParityTolerance

    def errors(self) -> list[SliceError]:
        sliced = {self.interface.main_output: self.interface}
        return list(compare(sliced, self.actual, self.expected, self.tolerance).values())


def run(params: JudgeFootage, context: Context) -> None:
    clip, log = Clip.read(params.drive.clip.path), DriveLog.read(params.drive.log.path)
    if log.units:
        _check_warps(clip, log, params.drive.wiring.read())
        errors = [error for _, judged in components(params.drive, log) for error in judged.errors()]
        worst = max(errors, key=lambda error: error.share)
        channel.note(f"at worst in {len(clip)} frames, {worst.worst}: {100 * worst.share:.2g}% of its tolerance")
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


def components(drive: Drive, log: DriveLog) -> Iterator[tuple[str, Judged]]:
    wiring, tolerance = drive.wiring.read(), records.read(ParityTolerance, drive.tolerance.path)
    frames = judged_frames(len(next(iter(log.outputs.values()))))
    samples = list(_samples(log, wiring, frames))
    for done, (name, interface) in enumerate(wiring.interfaces.items()):
        channel.progress(done, len(wiring.interfaces), "components")
        actual = [
            {interface.main_output: log.outputs[name][frame]}
            | {successor: log.states_after[state][row] for state, successor in wiring.states.items()}
            for row, frame in enumerate(frames)
        ]
        expected = expect_of_few(Reference(drive.sources[name].path), samples)
        yield name, Judged(interface, actual, [_only(actual[0], each) for each in expected], tolerance)


def _only(names: Collection[str], sample: Expected) -> Expected:
    """Keeps only these outputs of a sample, since an ONNX file may have some that the runtime does not return."""
    allowed = {precision: {name: each[name] for name in names} for precision, each in sample.allowed.items()}
    return replace(sample, outputs={name: sample.outputs[name] for name in names}, allowed=allowed)


def _samples(log: DriveLog, wiring: Wiring, judged: list[int]) -> Iterator[Sample]:
    """Yields the inputs that the networks should have been given on each judged frame."""
    shapes = {name: spec.shape for name, spec in wiring.inputs.items()}
    history = History(shapes, wiring.frame_skip, split="vision" in wiring.interfaces)
    series = log.seen | (_driving_series(log, wiring) if wiring.driving else {})
    for row, frame in enumerate(judged):
        inputs = {name: log.inputs[name][frame] for name in wiring.given}
        inputs |= {name: log.states_before[name][row] for name in wiring.states}
        history.past = {name: list(rows[: frame + 1]) for name, rows in series.items()}
        if not wiring.driving:
            inputs["input_img"] = series["driver"][frame]
        elif wiring.stateful:
            inputs["new_img"] = np.stack([series["road"][frame], series["wide"][frame]])
        if wiring.desire:  # a history of desires replaces this below, if the model takes one
            inputs[wiring.desire] = series["pulse"][frame]
        inputs |= history.inputs()
        yield Sample(f"frame {frame} of the footage", {name: inputs[name].reshape(shapes[name]) for name in shapes})


def _driving_series(log: DriveLog, wiring: Wiring) -> dict[str, Array]:
    desires, outputs = log.inputs["desire"], log.outputs[next(iter(wiring.interfaces))]
    pulses = desires * (np.diff(desires, axis=0, prepend=0) > 0) * (np.arange(desires.shape[1]) > 0)
    return {"pulse": pulses, "features": outputs.reshape(len(outputs), -1)[:, slice(*wiring.features or (0, 0))]}
