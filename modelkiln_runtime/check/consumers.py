"""Steps a model through camera frames as its consumer does: by our own runtime, or by a fork's convention."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
from tinygrad import Tensor

from ..errors import KilnError, first_line
from ..format.families import FEATURES, PULSE, ROAD, WIDE, Wiring
from ..format.manifest import Manifest, units_called, warp_unit
from ..format.signature import FRAMES, IMAGE_QUEUES, MATRICES, PREVIOUS
from ..run import buffers
from ..run.models import DrivingModel, MonitoringModel, model_of
from ..run.outputs import Parsed
from ..run.samples import Array
from ..run.unit import Unit
from .route import Leg, row_of
from .warp_check import newest_pictures
from .watched import IN_PLACE, POISON, Arrays, Watched, arguments

_CAMERA_BUFFERS = 20  # about as many as a camera's frames rotate through
# A caller may pass its frames in any of these forms. Each comes in two buffers, and then the second is filled again.
_REFILLED = 2
_FRAME_FORMS = [(form, turn) for form in (np.ndarray, Tensor, memoryview) for turn in range(_REFILLED + 1)]
_BETWEEN_SLOW_READS = 17  # a fork's ways of reading an output take too long for every frame


@dataclass(frozen=True)
class Moment:
    """All that a consumer has for one frame."""

    frames: list[Array]  # by view
    matrices: Array
    desire: Array | None
    given: Arrays
    pictures: Array  # what a correct warp gives, for a fork that warps by its own code

    @classmethod
    def of(cls, leg: Leg, number: int) -> "Moment":
        desire = None if leg.desires is None else row_of(leg.desires, number)
        given = {name: row_of(rows, number) for name, rows in leg.given.items()}
        return cls(leg.frames(number), row_of(leg.matrices, number), desire, given, leg.pictures(number))

    @property
    def keywords(self) -> Arrays:
        """What the runtime's `step` takes after the frames."""
        desire = {} if self.desire is None else {"desire": self.desire}
        return dict(zip(MATRICES, self.matrices, strict=False)) | self.given | desire


class Consumer(Protocol):
    """It begins with no history."""

    units: Mapping[str, Watched]  # those that it calls, in the order in which it does
    parsed: Parsed | None  # what the runtime's last `step` returned; a fork has its own code for that

    def reset(self) -> None:
        """Clears the history, and keeps the buffers."""

    def step(self, moment: Moment) -> Arrays:
        """Returns each component's main output."""

    def seen(self, moment: Moment) -> Array | None:
        """Returns the pictures of the last step, if one of the units warped them and they can be read."""


@dataclass(frozen=True)
class Shipped:
    """The units of a release, or those of one export."""

    units: Mapping[str, Unit]
    wiring: Wiring
    manifest: Manifest | None = None  # only for a release's own units, which the runtime drives

    def called(self, camera: tuple[int, int]) -> list[str]:
        """The units that a frame from this camera goes through, in order."""
        return units_called({name: unit.signature for name, unit in self.units.items()}, self.wiring.interfaces, camera)

    def consumer(self, leg: Leg) -> Consumer:
        """Gives the units new buffers. Without a warp the runtime cannot step, so its caller keeps the history."""
        units = {name: Watched(self.units[name], self.wiring, _CAMERA_BUFFERS) for name in self.called(leg.camera)}
        for unit in units.values():
            unit.shifts = leg.shifts
        if self.manifest and warp_unit(leg.camera) in units:
            return _Runtime(self.manifest, {**self.units, **units}, units)
        return self.as_a_fork(units, leg)

    def as_a_fork(self, units: Mapping[str, Watched], leg: Leg) -> Consumer:
        """It shares no code with the runtime for keeping a history, so each can check the other."""
        return _Fork(self.wiring, units, leg.shown)


class _Runtime:
    def __init__(self, manifest: Manifest, every: Mapping[str, Unit], units: Mapping[str, Watched]):
        self.units = units
        self._model = cast(DrivingModel | MonitoringModel, model_of(manifest, every, next(iter(units))))
        parse = vars(self._model)["_parse"]
        vars(self._model)["_parse"] = lambda raw: (dict(raw), parse(raw))  # onnxruntime has the unparsed outputs
        self.parsed: Parsed | None = None
        self._frames: list[list[Array]] = []  # on a CPU the warp reads these in place, so they rotate too
        self._on_device: list[list[buffers.Slot]] = []
        self._small: dict[str, Array] = {}
        self._steps = 0

    def reset(self) -> None:
        self._model.reset()

    def step(self, moment: Moment) -> Arrays:
        form, turn = _FRAME_FORMS[self._steps % len(_FRAME_FORMS)]
        if turn != _REFILLED:
            for old in self._frames[0] if self._frames else ():
                old[:] = POISON
            has_all = len(self._frames) == _CAMERA_BUFFERS
            self._frames.insert(0, self._frames.pop() if has_all else [np.empty_like(each) for each in moment.frames])
        for new, frame in zip(self._frames[0], moment.frames, strict=True):
            new[:] = frame
        small = moment.keywords
        if not IN_PLACE[self._steps % len(IN_PLACE)]:  # now and then a caller writes over its last arrays
            self._small = {name: np.empty_like(value) for name, value in small.items()}
        self._steps += 1
        for name, value in small.items():
            self._small[name][...] = value
        given = self._small
        if self._steps % 2:  # a caller may name its inputs in any order, and leave out the desire that means none
            given = {name: given[name] for name in reversed(given) if name != "desire" or not given[name][0]}
        step: Callable[..., Any] = self._model.step
        frames: list[object] = [each.data if form is memoryview else each for each in self._frames[0]]
        own = next(iter(self.units.values())).slots["frame"]
        if form is Tensor and buffers.is_whole(own.tensor):  # to copy a tensor may take a compiler
            self._on_device = self._on_device or [
                [buffers.Slot(own.spec, str(own.tensor.device)) for _ in frames] for _ in range(2)
            ]
            for slot, frame in zip(slots := self._on_device[bool(turn)], moment.frames, strict=True):
                slot.write(frame)
            frames = [slot.tensor for slot in slots]
        raw, self.parsed = step(*frames, **given)
        return dict(raw)

    def seen(self, moment: Moment) -> Array:
        return self._model.warp(*self._frames[0], *moment.matrices)


class _Fork:
    """Gives each JIT what its signature asks for, and keeps on the host whatever history no JIT keeps."""

    def __init__(self, wiring: Wiring, units: Mapping[str, Watched], shown: str | None) -> None:
        self.units, self._wiring, self._shown = units, wiring, shown
        self._steps = 0
        self.parsed: Parsed | None = None
        self._warp = next((unit for unit in units.values() if unit.signature.is_warp), None)
        self.reset()

    def reset(self) -> None:
        wiring, units = self._wiring, self.units
        held = {name for unit in units.values() for name in unit.slots}
        kept = (queue for queue in wiring.queues if queue.name not in held)
        self._queues = {queue: np.zeros(queue.spec.shape, queue.spec.dtype) for queue in kept}
        self._desire: Array = np.zeros(1, np.float32)
        self._carried = {PREVIOUS: np.zeros(len(range(*wiring.features or (0,))), np.float32)}
        self._warped: Mapping[str, Tensor] = {}
        for unit in units.values():
            unit.wait()
            for slot in unit.slots.values():
                slot.clear()

    def step(self, moment: Moment) -> Arrays:
        wiring, values, pictures = self._wiring, moment.given | self._carried, moment.pictures
        values |= dict(zip(FRAMES, moment.frames, strict=False)) | dict(zip(MATRICES, moment.matrices, strict=False))
        self._steps += 1
        if self._warp:
            for unit in self.units.values():  # waiting after the warp would hide a network that does not wait for it
                unit.wait()
            self._warp.write(arguments(self._warp.signature, values))
            self._warped = self._warp.call()
            if all(unit.slots.keys().isdisjoint([*self._warped, "input_img"]) for unit in self.units.values()):
                pictures = self._read_pictures()
        values |= dict.fromkeys(("warped", "new_img", "input_img"), pictures)
        rows = dict(zip((ROAD, WIDE), pictures, strict=False))
        if moment.desire is not None and wiring.desire:
            rises, self._desire = moment.desire - self._desire > 0.99, moment.desire
            rows[PULSE] = values[wiring.desire] = moment.desire * rises * (np.arange(len(rises)) > 0)
        self._advance(rows, values)
        outputs: Arrays = {}
        for name, unit in self.units.items():
            if unit is not self._warp:
                is_first, outputs = not outputs, outputs | self._run(name, unit, values, self._warped)
                if is_first and wiring.features:
                    self._carried[PREVIOUS] = next(iter(outputs.values())).reshape(-1)[slice(*wiring.features)]
                    self._advance({FEATURES: self._carried[PREVIOUS]}, values)
        return outputs

    def _advance(self, rows: Arrays, values: Arrays) -> None:
        for queue, past in self._queues.items():
            if queue.source in rows:
                past[:-1], past[-1] = past[1:], rows[queue.source]
            starts = range(0, len(past), queue.stride)
            values[queue.feeds] = np.maximum.reduceat(past, starts) if queue.pooled else past[starts]

    def _run(self, name: str, unit: Watched, values: Arrays, warped: Mapping[str, Tensor]) -> Arrays:
        """A warp's results go straight in where both are on one device. A JIT refuses them if their layout differs."""
        warped = {**warped, "input_img": warped["warped"]} if "warped" in warped else warped
        warped = {key: tensor for key, tensor in warped.items() if key in unit.slots}
        handed = {key: tensor for key, tensor in warped.items() if tensor.device == unit.slots[key].tensor.device}
        copied = values | {key: buffers.read(tensor) for key, tensor in warped.items() if key not in handed}
        unit.write(arguments(unit.signature, {key: value for key, value in copied.items() if key not in handed}))
        is_as_a_fork = unit.is_strict or self._steps % _BETWEEN_SLOW_READS == 0
        read = (Tensor.numpy, buffers.read_unscheduled)[self._steps % 2] if is_as_a_fork else buffers.read
        try:
            results = {key: np.array(read(tensor)) for key, tensor in unit.call(handed).items()}
        except Exception as error:  # its type differs between tinygrads
            if isinstance(error, KilnError) or not handed:
                raise
            raise KilnError(f"drive: {name} refuses the result of the warp ({first_line(error)})") from error
        if unit.signature.kind != "step":
            self._carried |= {state: results[successor] for state, successor in self._wiring.states.items()}
        return main_outputs(self._wiring, name, unit, results)

    def seen(self, moment: Moment) -> Array | None:
        for unit in self.units.values():
            if unit.signature.camera and IMAGE_QUEUES.keys() <= unit.slots.keys():
                return np.stack([rows[-1] for rows in unit.read(*IMAGE_QUEUES).values()])
            if unit.signature.camera and self._shown in unit.slots:
                return np.asarray(unit.read(self._shown)[self._shown].take(-1, unit.shifts[self._shown]))
        return self._read_pictures() if self._warped else None

    def _read_pictures(self) -> Array:
        return newest_pictures({name: buffers.read(tensor) for name, tensor in self._warped.items()})


def main_outputs(wiring: Wiring, name: str, unit: Unit, results: Arrays) -> Arrays:
    """Picks each component's main output from the results of the unit that has this name."""
    if unit.signature.kind == "step":
        return {component: results[component] for component in wiring.interfaces}
    component = name if name in wiring.interfaces else next(iter(wiring.interfaces))
    return {component: results[wiring.interfaces[component].main_output]}
