"""The model families: how each is recognised, and how frames, history and outputs flow between its components."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ..errors import KilnError
from .interface import Interface, TensorSpec

POLICIES = ("on_policy", "off_policy", "policy")  # in the order in which they run
DRIVING = ("vision", "supercombo", *POLICIES)
COMPONENTS = (*DRIVING, "dmonitoring", "network")
MAX_FRAME_SKIP = 20

_CAMERA_INPUTS = (("img", "input_imgs"), ("big_img", "big_input_imgs"))
_DESIRE_INPUTS = ("desire_pulse", "desire")
_FULL_RATE_ROWS = 99  # a history this long holds every frame; a shorter one, every fourth

# What a queue is filled with.
ROAD, WIDE, PULSE, FEATURES = "road", "wide", "pulse", "features"


@dataclass(frozen=True)
class HistoryQueue:
    """A queue starts as zeros. Each frame drops the oldest row and appends the newest."""

    name: str
    source: str
    feeds: str  # the model input that is sampled from it
    spec: TensorSpec  # rows first
    stride: int
    pooled: bool = False  # the model gets the maximum of each `stride` rows, not the first of them
    lagged: bool = False  # a frame's row is appended after the model has run


class FamilyTraits:
    """What follows from a model's family. Code elsewhere asks these, and does not compare the family's name."""

    family: str

    @property
    def has_warp(self) -> bool:
        """A plain network takes no camera frames. A driver-monitoring model that predates the luma warp is one."""
        return self.family != "network"

    @property
    def monitoring(self) -> bool:
        return self.family == "dmonitoring"

    @property
    def driving(self) -> bool:
        return self.has_warp and not self.monitoring

    @property
    def stateful(self) -> bool:
        """The model keeps its own history, in inputs that its `next_` outputs replace."""
        return self.family == "stateful"

    @property
    def queued_supercombo(self) -> bool:
        """It is one network whose history the caller keeps in queues, so its features come back a frame later."""
        return self.family == "supercombo"


@dataclass(frozen=True)
class Wiring(FamilyTraits):
    """How a model's components, the cameras and the queues of its history are connected."""

    family: str
    interfaces: dict[str, Interface]  # by component, in running order
    model_size: tuple[int, int] = (0, 0)
    frame_skip: int = 1
    images: tuple[str, ...] = ()  # the inputs that the cameras feed, road first
    desire: str | None = None
    queues: tuple[HistoryQueue, ...] = ()
    features: tuple[int, int] | None = None  # where the first component's output holds what is fed back
    states: dict[str, str] = field(default_factory=dict)  # input -> the output that replaces it

    @property
    def road_only(self) -> bool:
        return [queue.source for queue in self.queues if queue.source in (ROAD, WIDE)] == [ROAD]

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {name: spec for interface in self.interfaces.values() for name, spec in interface.inputs.items()}

    @property
    def given(self) -> dict[str, TensorSpec]:
        """The inputs that only the caller can know."""
        wired = {*self.images, self.desire, *self.states, *(queue.feeds for queue in self.queues)}
        return {name: spec for name, spec in self.inputs.items() if name not in wired}

    def anonymous(self) -> "Wiring":
        """Leaves out the checkpoints, in which alone two models of one architecture differ."""
        unnamed = {name: replace(interface, checkpoint=None) for name, interface in self.interfaces.items()}
        return replace(self, interfaces=unnamed)


def in_merge_order(components: Iterable[str]) -> list[str]:
    """Orders components so that, where two give the same slice, the later one wins."""
    return sorted(components, key=lambda name: -POLICIES.index(name) if name in POLICIES else -len(POLICIES))


def wire(interfaces: Mapping[str, Interface], model_size: tuple[int, int], frame_skip: int | None = None) -> Wiring:
    """Tells the family from the components and their inputs, and refuses components that do not fit together."""
    names = set(interfaces)
    if names == {"network"}:
        return Wiring("network", dict(interfaces))
    if names == {"dmonitoring"}:
        return _monitoring(interfaces["dmonitoring"], model_size)
    if names == {"supercombo"}:
        base = Wiring("supercombo", dict(interfaces), model_size)
        inputs = base.inputs
        if "new_img" in inputs or "initial_state" in inputs:
            if frame_skip not in (None, 1):
                raise KilnError("this model carries its own state from frame to frame: remove `frame_skip`")
            return _stateful(base) if "new_img" in inputs else _recurrent(base)
        return _with_history(base, frame_skip, lagged=True)
    if not names <= {"vision", *POLICIES}:
        raise KilnError(f"{', '.join(sorted(names))} are not one model: give each an entry of its own")
    for needed in (("vision",), ("policy", "on_policy")):
        if names.isdisjoint(needed):
            raise KilnError(f"a component is missing: {' and '.join(sorted(names))} cannot run without a {needed[0]}")
    ordered = {name: interfaces[name] for name in ("vision", *POLICIES) if name in names}
    _check_policies(ordered)
    family = "split" if len(names) == 2 else "multi_policy"
    return _with_history(Wiring(family, ordered, model_size), frame_skip, lagged=False)


def _monitoring(interface: Interface, model_size: tuple[int, int]) -> Wiring:
    image = interface.inputs.get("input_img")
    if image is None or image.dtype != "uint8" or len(image.shape) != 2:
        return Wiring("network", {"dmonitoring": interface})  # it predates the luma warp
    _check_image("input_img", image, (1, model_size[0] * model_size[1]), model_size)
    return Wiring("dmonitoring", {"dmonitoring": interface}, model_size, images=("input_img",))


def _stateful(base: Wiring) -> Wiring:
    interface = base.interfaces["supercombo"]
    width, height = base.model_size
    _check_image("new_img", interface.inputs["new_img"], (2, 6, height // 2, width // 2), base.model_size)
    states = interface.states
    for name, successor in states.items():
        if (shape := interface.outputs[successor].shape) != interface.inputs[name].shape:
            raise KilnError(f"{successor} is {shape}, so it cannot replace {name}, {interface.inputs[name].shape}")
    return replace(base, family="stateful", images=("new_img",), desire=_desire_input(base), states=states)


def _recurrent(base: Wiring) -> Wiring:
    width, state = base.interfaces["supercombo"].width, base.inputs["initial_state"].size
    if state > width:
        raise KilnError(f"initial_state takes {state} values, but the output has only {width}")
    wiring = _with_cameras(replace(base, family="recurrent", desire=_desire_input(base)))
    queue = HistoryQueue("feat_q", FEATURES, "initial_state", TensorSpec((1, 1, state), "float32"), 1, lagged=True)
    return replace(wiring, queues=(*wiring.queues, queue), features=(width - state, width))


def _with_history(base: Wiring, frame_skip: int | None, lagged: bool) -> Wiring:
    desire = _desire_input(base)
    histories = {name: base.inputs[name].shape for name in ("features_buffer", desire) if name in base.inputs and name}
    for name, shape in histories.items():
        if len(shape) < 3 or shape[0] != 1 or (len(shape) > 3 and name == desire):
            raise KilnError(f"{name} is {shape}, but a history must be (1, rows, width)")
    rows = next((shape[1] for shape in histories.values()), 0)
    skip = frame_skip or (1 if rows >= _FULL_RATE_ROWS else 4)
    wiring = _with_cameras(replace(base, frame_skip=skip, desire=desire))
    queues, features = list(wiring.queues), None
    if "features_buffer" in histories:
        _, rows, *sides = histories["features_buffer"]
        width = math.prod(sides)  # the big model's features have two sides, and every fork keeps them flat
        features = _hidden_state(base, width)
        spec = TensorSpec((skip * rows if lagged else skip * (rows - 1) + 1, 1, width), "float32")
        queues.append(HistoryQueue("feat_q", FEATURES, "features_buffer", spec, skip, lagged=lagged))
    if desire:
        _, rows, width = histories[desire]
        spec = TensorSpec((skip * rows, 1, width), "float32")
        queues.append(HistoryQueue("desire_q", PULSE, desire, spec, skip, pooled=True))
    return replace(wiring, queues=tuple(queues), features=features)


def _with_cameras(base: Wiring) -> Wiring:
    component, interface = next(iter(base.interfaces.items()))
    width, height = base.model_size
    queues = []
    for queue, source, names in zip(("img_q", "big_img_q"), (ROAD, WIDE), _CAMERA_INPUTS, strict=True):
        if name := next((name for name in names if name in interface.inputs), None):
            image = interface.inputs[name]
            frames = max(1, image.shape[1] // 6) if len(image.shape) == 4 else 2
            _check_image(name, image, (1, 6 * frames, height // 2, width // 2), base.model_size)
            spec = TensorSpec((base.frame_skip * (frames - 1) + 1, 6, height // 2, width // 2), "uint8")
            queues.append(HistoryQueue(queue, source, name, spec, base.frame_skip))
        elif source == ROAD:
            raise KilnError(
                f"{component} takes {', '.join(interface.inputs)}, but no camera image (img or input_imgs): "
                "check which file is which, or declare it as a `network`"
            )
    return replace(base, images=tuple(queue.feeds for queue in queues), queues=tuple(queues))


def _desire_input(base: Wiring) -> str | None:
    return next((name for name in _DESIRE_INPUTS if name in base.inputs), None)


def _hidden_state(base: Wiring, width: int) -> tuple[int, int]:
    component, interface = next(iter(base.interfaces.items()))
    span = interface.spans().get("hidden_state")
    if span is None:
        raise KilnError(f"{component} has no hidden_state slice to fill features_buffer: declare `output_slices`")
    if span.stop - span.start != width:
        raise KilnError(
            f"features_buffer takes features {width} wide, but {component}'s hidden_state is {span.stop - span.start} "
            "wide: use files that were trained together"
        )
    return span.start, span.stop


def _check_image(name: str, image: TensorSpec, expected: tuple[int, ...], model_size: tuple[int, int]) -> None:
    if image.shape != expected:
        size = "x".join(map(str, model_size))
        raise KilnError(f"{name} is {image.shape}, but a model_size of {size} gives {expected}: set `model_size`")


def _check_policies(interfaces: Mapping[str, Interface]) -> None:
    shapes: dict[str, tuple[int, ...]] = {}
    for component, interface in interfaces.items():
        if component != "vision" and "features_buffer" not in interface.inputs:
            raise KilnError(f"{component} takes no features_buffer, so it is no policy: check which file is which")
        for name, shape in interface.input_shapes.items():
            if shapes.setdefault(name, shape) != shape:
                raise KilnError(f"{name} is {shape} in {component}, but {shapes[name]} in another component")
    if shapes.keys() >= set(_DESIRE_INPUTS):
        raise KilnError("one policy takes desire and another desire_pulse: use files that were trained together")
