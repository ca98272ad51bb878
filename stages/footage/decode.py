"""fetch:<model>:footage: decodes the start of the footage, as a leg of a drive with one of the model's cameras."""

import itertools

import numpy as np

from modelkiln_runtime.check.route import Leg, Route
from modelkiln_runtime.check.warp_reference import sources
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.samples import Array
from stages.footage import cameras
from stages.process.channel import channel
from stages.protocol.footage import FOOTAGE, DecodeFootage
from stages.protocol.messages import Context

_FRAMES = 140  # 7 s, which fill the longest history
_DRIVER_FRAMES, _DRIVER_STRIDE = 8, 20  # driver monitoring has no history, and large pictures
_CALIBRATION = (0.0, 0.02, -0.01)  # footage has none; it is not zero, so that the warp's division is tested
# Footage holds only pictures. Whatever else a model takes is zero.
_GIVEN = {
    "traffic_convention": (1, 0),
    "lateral_control_params": (25, 0.25),
    "action_t": (0.25, 0.5),
    "calib": _CALIBRATION,
}


def run(params: DecodeFootage, context: Context) -> None:
    """Keeps only the bytes that the warp reads: one in twenty, for a driving model."""
    driving, (width, height) = params.warps[0].kind == "driving_warp", params.warps[0].model_size
    moments = cameras.shots(params.footage.path, ("road", "wide") if driving else ("driver",))
    count, stride = (_FRAMES, 1) if driving else (_DRIVER_FRAMES, _DRIVER_STRIDE)
    first, shape = next(moments), (6, height // 2, width // 2) if driving else (height, width)
    camera = next(iter(first.values())).camera_among([warp.camera for warp in params.warps])
    matrices = {view: shot.matrix(camera, view, _CALIBRATION, (width, height)) for view, shot in first.items()}
    places = {
        view: sources(each, shape, nv12_layout(*camera)).offsets.reshape(shape) for view, each in matrices.items()
    }
    scenes: list[list[Array]] = []
    for moment in itertools.islice(itertools.chain([first], moments), 0, (count - 1) * stride + 1, stride):
        channel.progress(len(scenes), count, "frames")
        scenes.append([shot.frame(camera)[places[view]] for view, shot in moment.items()])
    given = {name: np.array([values]) for name, values in _GIVEN.items()}
    leg = Leg(FOOTAGE, camera, len(scenes), np.array([[*matrices.values()]]), np.array(scenes), given=given)
    Route([leg]).write(params.clip.path)
