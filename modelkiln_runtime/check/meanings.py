"""Works out again what the runtime does before a warp and after a network, where onnxruntime has no say."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ..errors import KilnError
from ..format.interface import Interface
from ..run.calibration import warp_matrix
from ..run.outputs import Parsed
from ..run.samples import Array

_ADVICE = "The fault is the runtime's: please report it"
# openpilot's own figures: a camera's focal length, and the model's with the pixel at which it looks straight ahead.
_VIEWS = {
    ((1928, 1208), "road"): (2648, 910, 256, 47.6),
    ((1928, 1208), "wide"): (567, 455, 256, 151.8),
    ((1928, 1208), "driver"): (567, 567, 720, 356),
    ((1344, 760), "road"): (1141.5, 910, 256, 47.6),
    ((1344, 760), "wide"): (425.25, 455, 256, 151.8),
    ((1344, 760), "driver"): (425.25, 567, 720, 356),
}
# The axes of each distribution's means, as openpilot indexes them.
_AXES = {
    **dict.fromkeys(("pose", "road_transform", "sim_pose", "face_descs_lhd", "face_descs_rhd"), (6,)),
    **dict.fromkeys(("plan", "planplus"), (33, 15)),  # times, and quantities
    "lead": (3, 6, 4),  # leads, times, and quantities
    "lane_lines": (4, 33, 2),
    "road_edges": (2, 33, 2),
    "wide_from_device_euler": (3,),
    "action": (2,),
    "desired_curvature": (1,),
}
_ROLL, _PITCH, _YAW = 0.03, 0.07, -0.05


def check_warp_matrix() -> None:
    """Follows the rays of four pixels, which settle a matrix. Each turn is a product of complex numbers."""
    for (camera, view), (focal, model_focal, *ahead) in _VIEWS.items():
        offsets = np.array([0, 200, 100j, 200 + 100j])
        rolled = offsets / model_focal * np.exp(1j * _ROLL)  # right, and down
        pitched = (rolled.imag + 1j) * np.exp(1j * _PITCH)  # down, and forward
        yawed = (pitched.imag + 1j * rolled.real) * np.exp(1j * _YAW)  # forward, and right
        right = complex(*camera) / 2 + focal * (yawed.imag + 1j * pitched.real) / yawed.real
        pixels = complex(*ahead) + offsets
        x, y, depth = warp_matrix(camera, view, (_ROLL, _PITCH, _YAW)) @ [pixels.real, pixels.imag, np.ones(4)]
        if not np.abs((x + 1j * y) / depth - right).max() < 0.01:
            raise KilnError(f"warp: `warp_matrix` puts the {view} view elsewhere than openpilot does. {_ADVICE}")


def check_parsing(interfaces: Mapping[str, Interface], outputs: Mapping[str, Array], parsed: Parsed) -> None:
    """`outputs` has each component's main output. Only the slices that have a known meaning are compared."""
    weakest_first = sorted(outputs, key=lambda name: ("policy" in name, name == "on_policy", name == "off_policy"))
    parts = {name: outputs[own].ravel()[at] for own in weakest_first for name, at in interfaces[own].spans().items()}
    monitors = "dmonitoring" in outputs
    right = dict(each for name, values in parts.items() for each in _meanings(name, values.astype(float), monitors))
    if "plan" in right and np.shape(right.get("planplus", ())) == right["plan"].shape:
        right["plan"] = right["plan"] + right["planplus"]
    for name, values in right.items():
        found = np.asarray(parsed.get(name, ()))
        if found.shape != (1, *values.shape) or not np.allclose(found, values, 1e-4, 1e-6):
            raise KilnError(f"parsing: `step` would give another {name} than openpilot reads. {_ADVICE}")


def _meanings(name: str, values: Array, monitors: bool) -> Iterator[tuple[str, Array]]:
    if (name, len(values)) == ("plan", 4955):  # five hypotheses, each of which ends with its logit
        values = max(np.split(values, 5), key=lambda each: each[-1])[:-1]
    if (name, len(values)) == ("lead", 102):  # two hypotheses, with a logit for each of three leads
        best = [max(np.split(values, 2), key=lambda each: each[48 + lead]) for lead in range(3)]
        values = np.concatenate([each[start : start + 24] for start in (0, 24) for each in best])
    if len(values) == 2 * math.prod(_AXES.get(name, (0,))):
        means, logs = values.reshape(2, *_AXES[name])
        yield from ((name, means), (f"{name}_stds", np.exp(logs.clip(max=11))))
    elif name in ("meta", "lead_prob", "lane_lines_prob", "wheel_on_right") or (monitors and "prob" in name):
        yield name, (1 + np.tanh(values / 2)) / 2
    elif (name, len(values)) in (("desire_state", 8), ("desire_pred", 32)):
        yield name, np.squeeze([np.exp(row - np.logaddexp.reduce(row)) for row in values.reshape(-1, 8)])
