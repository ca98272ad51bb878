"""fetch:<model>:footage: decodes the start of the footage, as frames of one of the model's cameras."""

import itertools

import numpy as np

from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.samples import Array
from stages.footage import cameras
from stages.footage.clip import CALIBRATION, Clip, places_read
from stages.process.channel import channel
from stages.protocol.footage import DecodeFootage
from stages.protocol.messages import Context

_FRAMES = 140  # 7 s, which fill the longest history
_DRIVER_FRAMES, _DRIVER_STRIDE = 8, 20  # driver monitoring has no history, and large pictures


def run(params: DecodeFootage, context: Context) -> None:
    driving, model_size = params.warps[0].kind == "driving_warp", params.warps[0].model_size
    moments = cameras.shots(params.footage.path, ("road", "wide") if driving else ("driver",))
    count, stride = (_FRAMES, 1) if driving else (_DRIVER_FRAMES, _DRIVER_STRIDE)
    first = next(moments)
    camera = next(iter(first.values())).camera_among([warp.camera for warp in params.warps])
    matrices = {view: shot.matrix(camera, view, CALIBRATION, model_size) for view, shot in first.items()}
    places = {view: places_read(each, model_size, nv12_layout(*camera), driving) for view, each in matrices.items()}
    rows: list[dict[str, Array]] = []
    for moment in itertools.islice(itertools.chain([first], moments), 0, (count - 1) * stride + 1, stride):
        channel.progress(len(rows), count, "frames")
        rows.append({view: shot.frame(camera)[places[view]] for view, shot in moment.items()})
    pixels = {view: np.stack([row[view] for row in rows]) for view in first}
    Clip(camera, matrices, places, pixels).write(params.clip.path)
