"""The interfaces that `synthetic:` offers. Standard library only: the pipeline reads them on every run."""

from dataclasses import dataclass

Ports = dict[str, tuple[tuple[int, ...], str]]  # name to shape and NumPy dtype name, in the file's order
Slices = dict[str, tuple[int, int | None]]

SIZES = ("small", "full", "huge")


@dataclass(frozen=True)
class Blueprint:
    """All that a caller can see of one ONNX file. The first output is the vector that the slices cut."""

    inputs: Ports
    outputs: Ports
    slices: Slices | None
    opset: int = 20
    contiguous: bool = False  # uses the operator `Contiguous` of the domain org.tinygrad
    unnamed_slices: Slices | None = None  # the vector's layout, if the file is too old to carry `output_slices`

    @property
    def layout(self) -> Slices:
        return self.slices or self.unnamed_slices or {}


def consecutive(**widths: int) -> Slices:
    """Slices of these widths, one after another from 0."""
    slices: Slices = {}
    start = 0
    for name, width in widths.items():
        slices[name] = (start, start + width)
        start += width
    return slices


def _ports(dtype: str, **shapes: tuple[int, ...]) -> Ports:
    return {name: (shape, dtype) for name, shape in shapes.items()}


def _vector(width: int, dtype: str = "float16") -> Ports:
    return _ports(dtype, outputs=(1, width))


_FRAMES = (1, 12, 128, 256)
_CAMERAS = _ports("uint8", img=_FRAMES, big_img=_FRAMES)
_INTENT = _ports("float16", desire_pulse=(1, 25, 8), traffic_convention=(1, 2))
_TIMED_INTENT = _INTENT | _ports("float16", action_t=(1, 2))
_FEATURES = _ports("float16", features_buffer=(1, 25, 512))
_STATES = _ports("uint8", state_img_q=(2, 5, 6, 128, 256)) | _ports(
    "float32", state_desire_q=(132, 1, 8), state_feat_q=(128, 1, 512)
)

_EGO = {"meta": 55, "desire_pred": 32, "pose": 12, "wide_from_device_euler": 6, "road_transform": 12}
_ROAD = {"lane_lines": 528, "lane_lines_prob": 8, "road_edges": 264}
_LEAD = {"lead": 144, "lead_prob": 3}
_FACE = {
    "face_descs": 12,
    "face_prob": 1,
    "left_eye_prob": 1,
    "right_eye_prob": 1,
    "sunglasses_prob": 1,
    "left_blink_prob": 1,
    "right_blink_prob": 1,
    "using_phone_prob": 1,
    "sleep_prob": 1,
}
_BOTH_SEATS = {f"{name}_{seat}": width for seat in ("lhd", "rhd") for name, width in _FACE.items()}
_SUPERCOMBO = consecutive(**_ROAD, **_EGO, plan=990, **_LEAD, desire_state=8, action=4, hidden_state=512)
_SUPERCOMBO["pad"] = (-2, None)
_OLDEST = {"plan": 4955, **_ROAD, "lead": 102, "lead_prob": 3, "desire_state": 8, "meta": 48, "desire_pred": 32}
_MIXTURES = consecutive(
    **_OLDEST, pose=12, wide_from_device_euler=6, sim_pose=12, road_transform=12, desired_curvature=2
)

FAMILIES: dict[str, dict[str, Blueprint]] = {
    "split": {
        "vision": Blueprint(
            _CAMERAS, _vector(1576), consecutive(**_EGO, **_ROAD, **_LEAD, hidden_state=512) | {"pad": (0, None)}
        ),
        "policy": Blueprint(
            _INTENT | _FEATURES, _vector(1000), consecutive(plan=990, desire_state=8) | {"pad": (-2, None)}
        ),
    },
    "multi_policy": {
        "vision": Blueprint(
            _CAMERAS, _vector(632), consecutive(**_EGO, hidden_state=512) | {"pad": (-3, None)}, contiguous=True
        ),
        "on_policy": Blueprint(
            _TIMED_INTENT | _FEATURES,
            _vector(1992),
            consecutive(plan=990, desire_state=8, planplus=990, action=4) | {"pad": (0, None)},
            contiguous=True,
        ),
        "off_policy": Blueprint(
            _TIMED_INTENT | _FEATURES,
            _vector(1940),
            consecutive(plan=990, **_ROAD, **_LEAD) | {"pad": (-3, None)},
            contiguous=True,
        ),
    },
    "supercombo": {
        "supercombo": Blueprint(
            _CAMERAS | _TIMED_INTENT | _ports("float16", features_buffer=(1, 24, 512)), _vector(2580), _SUPERCOMBO
        ),
    },
    "supercombo_20hz": {
        "supercombo": Blueprint(
            _ports(
                "float16",
                input_imgs=_FRAMES,
                big_input_imgs=_FRAMES,
                desire=(1, 100, 8),
                traffic_convention=(1, 2),
                lateral_control_params=(1, 2),
                prev_desired_curv=(1, 100, 1),
                nav_features=(1, 256),
                nav_instructions=(1, 150),
                features_buffer=(1, 99, 512),
            ),
            _vector(6508),
            _MIXTURES | {"hidden_state": (5992, -4), "pad": (-4, None)},
            opset=14,
        ),
    },
    "recurrent": {
        "supercombo": Blueprint(
            _ports(
                "float32",
                input_imgs=_FRAMES,
                big_input_imgs=_FRAMES,
                desire=(1, 8),
                traffic_convention=(1, 2),
                initial_state=(1, 512),
            ),
            _vector(6472, "float32"),
            None,
            opset=9,
            unnamed_slices=consecutive(**_OLDEST, pose=12, hidden_state=512),
        ),
    },
    "stateful": {
        "supercombo": Blueprint(
            _ports("uint8", new_img=(2, 6, 128, 256))
            | _ports("float32", desire=(8,), traffic_convention=(1, 2), action_t=(1, 2))
            | _STATES,
            _vector(2580) | {f"next_{name}": port for name, port in _STATES.items()},
            _SUPERCOMBO,
        ),
    },
    "dmonitoring": {
        "dmonitoring": Blueprint(
            _ports("uint8", input_img=(1, 1382400)) | _ports("float32", calib=(1, 3)),
            _vector(553),
            consecutive(**_BOTH_SEATS, wheel_on_right=1, features=512),
        ),
    },
    "network": {"network": Blueprint(_ports("float32", x=(1, 16)), _vector(8, "float32"), None)},
}
