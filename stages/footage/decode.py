"""fetch:<model>:footage: decodes the start of the footage, as a leg of a drive with one of the model's cameras."""

import functools
import itertools

import numpy as np

from modelkiln_runtime.check.route import Leg, Route
from modelkiln_runtime.check.warp_reference import sources
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.samples import Array
from stages.footage.inputs import logged_inputs
from stages.footage.moment import Conditions
from stages.footage.recording import Recording
from stages.process.channel import channel
from stages.protocol.footage import CARS_CURVATURE, FOOTAGE, HISTORY_FRAMES, DecodeFootage
from stages.protocol.messages import Context

_DRIVER_FRAMES, _DRIVER_STRIDE = 8, 20  # driver monitoring has no history, and large pictures
_USUAL = Conditions(calibration=(0.0, 0.02, -0.01), speed=25.0)  # a calibration of zero would not test the division


def run(params: DecodeFootage, context: Context) -> None:
    """Keeps only the bytes that the warp reads: one in twenty, for a driving model."""
    driving, (width, height) = params.warps[0].kind == "driving_warp", params.warps[0].model_size
    views = ("road", "wide") if driving else ("driver",)
    recording = Recording(params.footage.path / params.segment, views, usual=_USUAL)
    count, stride = (HISTORY_FRAMES, 1) if driving else (_DRIVER_FRAMES, _DRIVER_STRIDE)
    moments = itertools.islice(recording, 0, (count - 1) * stride + 1, stride)
    first, shape = next(moments), (6, height // 2, width // 2) if driving else (height, width)
    camera = next(iter(first.shots.values())).camera_among([warp.camera for warp in params.warps])
    if assumed := first.assumed - {"desire"} if driving else first.assumed & {"calibration"}:
        usual = ", ".join(f"{name.replace('_', ' ')} {getattr(_USUAL, name)}" for name in sorted(assumed))
        recording.note(f"the drive assumes what the footage does not give: {usual}")

    @functools.lru_cache(len(first.shots))  # a calibration seldom changes
    def places(matrix: bytes) -> Array:
        found = sources(np.frombuffer(matrix, np.float32).reshape(3, 3), shape, nv12_layout(*camera))
        return found.offsets.reshape(shape)

    scenes, matrices, inputs, curvature = list[list[Array]](), [], [], 0.0
    for moment in itertools.chain([first], moments):
        channel.progress(len(scenes), count, "frames")
        shots, calibration = moment.shots, moment.conditions.calibration
        matrices.append([shot.matrix(camera, view, calibration, (width, height)) for view, shot in shots.items()])
        pairs = zip(shots.values(), matrices[-1], strict=True)
        scenes.append([shot.frame(camera)[places(matrix.tobytes())] for shot, matrix in pairs])
        curvature = moment.prediction.curvature or curvature
        inputs.append(logged_inputs(moment.conditions) | {CARS_CURVATURE: [curvature]})
    given = {name: np.array([each[name] for each in inputs], np.float32) for name in inputs[0]}
    desires = given.pop("desire")
    logged_desires = None if "desire" in first.assumed else desires
    leg = Leg(FOOTAGE, camera, len(scenes), np.array(matrices), np.array(scenes), logged_desires, given)
    Route([leg]).write(params.clip.path)
