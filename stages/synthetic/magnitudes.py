"""The sizes that a model's values have on a motorway drive.

One slice mixes metres with radians, and a check that works only where all values are of one size must fail a test.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from modelkiln_runtime.format.quantities import MIXTURES, PLAN_SECONDS
from stages.protocol.synthetic import Blueprint

Values = NDArray[np.float64]

_SPEED = 25.0
_SECONDS = np.array(PLAN_SECONDS)
_LOG_SPREAD = 0.2  # the spread of a log deviation
_LEAST_DEVIATION = 1e-3
_INPUT_SIZES = {"lateral_control_params": (_SPEED, 1.0), "prev_desired_curv": (0.02,), "calib": (0.1,)}


@dataclass(frozen=True)
class Magnitudes:
    means: Values
    spreads: Values


def _columns(*columns: tuple[float | Values, float | Values]) -> Magnitudes:
    """Takes each column's mean and spread."""
    table = np.stack(np.broadcast_arrays(*(part for column in columns for part in column)), axis=-1)
    return Magnitudes(table[..., ::2].reshape(-1), table[..., 1::2].reshape(-1))


def _lines(*offsets: float) -> Magnitudes:
    return _columns((np.repeat(offsets, len(_SECONDS)), 0.3), (1.2, 0.3))


_PLAN = _columns(
    *((_SPEED * _SECONDS, 2 * _SECONDS), (0, 0.03 * _SECONDS**2), (0, 0.05 * _SECONDS)),  # position
    *((_SPEED, 2), (0, 0.05), (0, 0.05)),  # velocity
    *((0, 0.3), (0, 0.1), (0, 0.1)),  # acceleration
    *((0, 0.001 * _SECONDS), (0, 0.001 * _SECONDS), (0, 0.003 * _SECONDS)),  # orientation
    *[(0, 0.005)] * 3,  # its rate
)
_POSE = _columns((_SPEED, 2), (0, 0.05), (0, 0.05), *[(0, 0.004)] * 3)
_DISTRIBUTIONS = {
    "plan": _PLAN,
    "planplus": Magnitudes(np.zeros_like(_PLAN.means), _PLAN.spreads / 10),  # a correction that is added to the plan
    "pose": _POSE,
    "sim_pose": _POSE,
    "road_transform": _columns((0, 0.01), (0, 0.01), (1.2, 0.05), *[(0, 0.004)] * 3),
    "wide_from_device_euler": _columns(*[(0, 0.01)] * 3),
    "lane_lines": _lines(-5.4, -1.8, 1.8, 5.4),
    "road_edges": _lines(-7.5, 7.5),
    "lead": _columns((np.full(3 * 6, 60.0), 10), (0, 0.5), (_SPEED, 2), (0, 0.3)),
    "desired_curvature": _columns((0, 0.002)),
    "action": _columns((0, 0.002), (0, 0.3)),
    "face_descs": _columns(*[(0, 0.2)] * 3, *[(0, 0.1)] * 3),
}


def of_outputs(blueprint: Blueprint) -> Magnitudes:
    """Returns each main output value's mean and spread. Logits, features and unknown slices get 0 and 1."""
    width = math.prod(next(iter(blueprint.outputs.values()))[0])
    whole = Magnitudes(np.zeros(width), np.ones(width))
    for name, bounds in blueprint.layout.items():
        span = slice(*bounds)
        if known := _of_slice(name.removesuffix("_lhd").removesuffix("_rhd"), len(whole.means[span])):
            whole.means[span], whole.spreads[span] = known.means, known.spreads
    return whole


def _of_slice(name: str, width: int) -> Magnitudes | None:
    if name not in _DISTRIBUTIONS:
        return None
    hypotheses, selections = MIXTURES.get((name, width), (1, 0))
    count = (width // hypotheses - selections) // 2
    means, spreads = _DISTRIBUTIONS[name].means[:count], _DISTRIBUTIONS[name].spreads[:count]
    # Rounded, so that the last bit of another machine's logarithm does not reach the file.
    log_deviations = np.log(np.maximum(spreads, _LEAST_DEVIATION)).round(2)
    found = Magnitudes(
        np.tile(np.concatenate([means, log_deviations, np.zeros(selections)]), hypotheses),
        np.tile(np.concatenate([spreads, np.full_like(spreads, _LOG_SPREAD), np.ones(selections)]), hypotheses),
    )
    return found if len(found.means) == width else None


def of_input(name: str, width: int) -> Values:
    """The usual size of each value of an input that is no image."""
    return np.resize(_INPUT_SIZES.get(name, 1.0), width)
