"""Packs what the page draws over one frame of the video, for one model or for the car.

A row is int16: the x and y of every point of the path's two edges, of the four lane lines and of the lead's two
corners, and then each lane line's odds in percent. The picture is WIDTH wide, whatever its own size.
"""

import numpy as np

from modelkiln_runtime.format.quantities import PLAN_SECONDS
from modelkiln_runtime.run.samples import Array
from stages.tools.infer.scene import Scene, projected

WIDTH, HIDDEN = 4096, -32768
_POINTS, _LANES = len(PLAN_SECONDS), 4
_LEAD = (2 + _LANES) * _POINTS  # the number of the lead's first point
LAYOUT = {"width": WIDTH, "hidden": HIDDEN, "points": _POINTS, "lanes": _LANES, "row": 2 * (_LEAD + 2) + _LANES}


def row(scene: Scene, projection: Array, picture_width: int) -> bytes:
    points = np.full((_LEAD + 2, 3), np.nan)
    for first, lines in ((0, scene.band), (2 * _POINTS, scene.lanes), (_LEAD, [scene.lead])):
        for number, line in enumerate(lines):
            points[first + number * _POINTS :][: len(line)] = line
    pixels = (projected(points, projection) * (WIDTH / picture_width)).clip(HIDDEN + 1, -HIDDEN - 1)
    numbers = np.concatenate([np.where(np.isnan(pixels), HIDDEN, pixels).ravel(), 100 * scene.lane_odds])
    return numbers.round().astype("<i2").tobytes()
