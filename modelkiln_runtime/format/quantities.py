"""What the values in a model's output mean, so that a message can say "yaw rate at 0 s" for plan[14]."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .interface import Interface

# A distribution is all its means, in this shape, and then as many log deviations.
DISTRIBUTIONS: dict[str, tuple[int, ...]] = {
    "pose": (6,),
    "road_transform": (6,),
    "sim_pose": (6,),
    "wide_from_device_euler": (3,),
    "lane_lines": (4, 33, 2),
    "road_edges": (2, 33, 2),
    "plan": (33, 15),
    "planplus": (33, 15),
    "lead": (3, 6, 4),
    "action": (2,),
    "desired_curvature": (1,),
    "face_descs_lhd": (6,),
    "face_descs_rhd": (6,),
}
MIXTURES = {("plan", 4955): (5, 1), ("lead", 102): (2, 3)}  # by name and width: hypotheses, selections
PLAN_SECONDS = tuple(10 * (point / 32) ** 2 for point in range(33))
LINE_METRES = tuple(192 * (point / 32) ** 2 for point in range(33))
# These slices are only drawn or logged. All else that a driving model gives may steer or brake, now or through its
# history, so a slice that we have never met counts as a control.
_ONLY_SHOWN = ("lane_lines", "lane_lines_prob", "road_edges", "desire_pred", "sim_pose")
_STEERED_BY = ("plan", "lead", "action", "desired_curvature", "pose")  # the controls whose quantities we know
REST = "the rest of "  # begins the name of those values of an output that no slice covers

Meaning = tuple[str, str]  # a name and a unit


def _axes(pattern: str, unit: str, names: tuple[str, ...] = ("forward", "sideways", "vertical")) -> list[Meaning]:
    return [(pattern.format(name), unit) for name in names]


_ANGLES = ("roll", "pitch", "yaw")
_POSITION, _SPEED, _RATE = _axes("{} position", "m"), _axes("{} speed", "m/s"), _axes("{} rate", "rad/s", _ANGLES)
_PLAN = (*_POSITION, *_SPEED, *_axes("{} acceleration", "m/s\u00b2"), *_axes("{}", "rad", _ANGLES), *_RATE)
_LEAD = (("distance", "m"), _POSITION[1], ("speed", "m/s"), ("acceleration", "m/s\u00b2"))
_FACE = (*_axes("{}", "rad", ("pitch", "yaw", "roll")), *_axes("{} position", "", ("sideways", "vertical", "forward")))


def _of(pattern: str, meaning: Meaning) -> Meaning:
    return pattern.format(meaning[0]), meaning[1]


def _plan(at: int) -> Meaning:
    return _of(f"{{}} at {PLAN_SECONDS[at // 15]:.2g} s", _PLAN[at % 15])


def _line(at: int, *names: str) -> Meaning:
    return _of(f"the {names[at // 66]}'s {{}} at {LINE_METRES[at // 2 % 33]:.3g} m", _POSITION[1 + at % 2])


_MEANINGS: dict[str, Callable[[int], Meaning]] = {  # by a mean's place
    "plan": _plan,
    "planplus": lambda at: _of("the correction to {}", _plan(at)),
    "pose": lambda at: _of("the car's {}", (*_SPEED, *_RATE)[at]),
    "sim_pose": lambda at: _of("the simulated car's {}", (*_SPEED, *_RATE)[at]),
    "road_transform": lambda at: _of("the road's {}", (*_POSITION, *_axes("{}", "rad", _ANGLES))[at]),
    "wide_from_device_euler": lambda at: (f"the wide camera's {_ANGLES[at]}", "rad"),
    "lane_lines": lambda at: _line(at, *(f"{side} lane line" for side in ("far left", "left", "right", "far right"))),
    "road_edges": lambda at: _line(at, "left road edge", "right road edge"),
    "lead": lambda at: _of(f"lead {at // 24 + 1}'s {{}} at {at // 4 % 6 * 2} s", _LEAD[at % 4]),
    "action": lambda at: (("the steering action", ""), ("the desired acceleration", "m/s\u00b2"))[at],
    "desired_curvature": lambda at: ("the desired curvature", "1/m"),
    "face_descs_lhd": lambda at: _of("the left seat's face {}", _FACE[at]),
    "face_descs_rhd": lambda at: _of("the right seat's face {}", _FACE[at]),
}


@dataclass(frozen=True)
class Quantity:
    place: str  # as in plan[14]
    name: str | None = None  # where a driver has a word for it
    unit: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.place})" if self.name else self.place

    def amount(self, value: float, digits: int = 3) -> str:
        return f"{value:.{digits}g} {self.unit}".rstrip()


def is_control(name: str) -> bool:
    """Whether a driving model's slice, or its output that has no slices, may steer or brake.

    The name may begin with its component, as in `policy/plan`.
    """
    name = name.rpartition("/")[2]
    return name not in _ONLY_SHOWN and not name.startswith(REST)


def controls_in(name: str, width: int) -> dict[str, list[int]]:
    """The places in a slice of each quantity that steers or brakes, such as the yaw rate at all of a plan's times."""
    places: dict[str, list[int]] = {}
    for index in range(width if name in _STEERED_BY else 0):
        meaning = in_slice(name, width, index).name
        if meaning and not any(word in meaning for word in ("the log", "vertical", "roll", "pitch")):
            places.setdefault(meaning.partition(" at ")[0], []).append(index)
    return places


def quantity(interface: Interface, output: str, index: int) -> Quantity:
    """`index` is into the flat output."""
    for name, span in interface.spans().items() if output == interface.main_output else ():
        if span.start <= index < span.stop:
            return in_slice(name, span.stop - span.start, index - span.start)
    return Quantity(f"{output}[{index}]")


def in_slice(name: str, width: int, index: int) -> Quantity:
    place, count, suffix = f"{name}[{index}]", math.prod(DISTRIBUTIONS.get(name, (0,))), ""
    if (name, width) in MIXTURES:
        hypotheses, selections = MIXTURES[name, width]
        hypothesis, index = divmod(index, width // hypotheses)
        count, suffix = count // selections, f" in hypothesis {hypothesis + 1}"
        if index >= 2 * count:
            return Quantity(place, f"the logit of {name} hypothesis {hypothesis + 1}")
    elif width != 2 * count:
        return Quantity(place)
    meaning, unit = _MEANINGS[name](index % count)
    if index >= count:
        return Quantity(place, f"the log deviation of {meaning}{suffix}")
    return Quantity(place, meaning + suffix, unit)


@dataclass(frozen=True)
class SliceError:
    error: float  # the largest absolute difference
    share: float  # the largest share of its tolerance that any value used
    worst: str | None = None  # that value and its error, in a driver's words
