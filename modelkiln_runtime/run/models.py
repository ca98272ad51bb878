"""What `load` returns: a model that runs frame by frame."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
from tinygrad import Tensor

from ..errors import InputError
from ..format.families import FEATURES, PULSE, ROAD, WIDE, Wiring, in_merge_order, wire
from ..format.interface import Interface, TensorSpec
from ..format.manifest import Manifest
from ..format.signature import PACKED
from ..lock import LOCK
from . import arguments, buffers
from .frames import FrameWarper
from .history import HostQueue
from .outputs import OutputParser, Parsed
from .samples import Array
from .unit import Unit

_ORDINARY = 256  # no input on the road is larger


class Component:
    """One network alone, for a caller that keeps its own history."""

    def __init__(self, interface: Interface, unit: Unit, zeros: Collection[str]) -> None:
        self._unit, self._zeros = unit, zeros
        self.input_shapes = interface.input_shapes
        self.output_slices = interface.output_slices
        self.image_inputs = tuple(name for name in interface.inputs if "img" in name)

    def run(self, /, **inputs: Any) -> dict[str, Array]:
        """The raw outputs, by their ONNX names. An image that is a tensor on the model's device stays there."""
        unit = self._unit
        with LOCK:
            tensors = {
                name: buffers.whole(inputs.pop(name), unit.slots[name].spec.shape)
                for name in self.image_inputs
                if unit.slots[name].takes(inputs.get(name))
            }
            others = {name: spec for name, spec in unit.signature.arguments.items() if name not in tensors}
            unit.write(arguments.checked(inputs, others, self._zeros))
            return {name: buffers.read(tensor) for name, tensor in unit.call(buffers.distinct(tensors)).items()}


class LoadedModel:
    def __init__(
        self, manifest: Manifest, wiring: Wiring, units: Mapping[str, Unit], warp: Unit | None, zeros: Collection[str]
    ) -> None:
        zeros = (zeros,) if isinstance(zeros, str) else tuple(zeros)
        arguments.check_names(zeros, wiring.inputs)
        self._wiring, self._units, self._zeros = wiring, units, zeros
        self._given, self._parse = wiring.given, OutputParser(wiring.interfaces)
        self._bound_warp = FrameWarper(warp) if warp else None
        self._cameras = manifest.cameras
        self.name, self.family, self.synthetic = manifest.model, manifest.family, manifest.synthetic
        self.behavior_version, self.frame_skip = manifest.behavior_version, manifest.frame_skip
        self.components = {name: Component(spec, units[name], zeros) for name, spec in wiring.interfaces.items()}
        self.input_shapes = {name: spec.shape for name, spec in wiring.inputs.items()}
        self.output_slices = {
            name: part
            for component in in_merge_order(wiring.interfaces)
            for name, part in wiring.interfaces[component].output_slices.items()
        }
        self.image_inputs = wiring.images
        self.reset()

    def reset(self) -> None:
        """Clears the history, where there is one."""

    def parse(self, raw: Mapping[str, Mapping[str, Array]]) -> Parsed:
        """Parses and merges what each component's `run` returned, given by component. Some may be left out."""
        interfaces = self._wiring.interfaces
        if unknown := [name for name in raw if name not in interfaces]:
            raise InputError(f"{unknown[0]} is not a component: give the outputs by {', '.join(interfaces)}")
        return self._parse({name: outputs[interfaces[name].main_output] for name, outputs in raw.items()})

    @property
    def _warp(self) -> FrameWarper:
        if self._bound_warp is None:
            if not self._cameras:
                raise InputError(f"{self.name} was released with no warp: give it `cameras` and build")
            raise InputError(f"no camera was chosen: load with `camera` set to one of {list(self._cameras)}")
        return self._bound_warp


class NetworkModel(LoadedModel):
    def run(self, /, **inputs: Any) -> Parsed:
        """The outputs by their ONNX names, and parsed slices where the network has any."""
        ((name, component),) = self.components.items()
        outputs = component.run(**inputs)
        return outputs | self.parse({name: outputs}) if component.output_slices else outputs


class MonitoringModel(LoadedModel):
    def warp(self, frame: Any, tfm: Any) -> Array:
        """What the model sees."""
        with LOCK, self._warp({"frame": frame}, {"tfm": tfm}) as warped:
            return buffers.read(warped)

    def step(self, frame: Any, tfm: Any, **inputs: Any) -> Parsed:
        return self._parse(self.raw_step(frame, tfm, **inputs))

    def raw_step(self, frame: Any, tfm: Any, **inputs: Any) -> dict[str, Array]:
        """Gives the main output unparsed, under the component's name."""
        given = arguments.checked(inputs, self._given, self._zeros)
        unit = self._units["dmonitoring"]
        with LOCK, self._warp({"frame": frame}, {"tfm": tfm}) as warped:
            in_place = warped.device == unit.slots["input_img"].tensor.device
            unit.write(given if in_place else given | {"input_img": buffers.read(warped)})
            outputs = unit.call({"input_img": warped} if in_place else None)
            return {"dmonitoring": buffers.read(outputs[self._wiring.interfaces["dmonitoring"].main_output])}


class DrivingModel(LoadedModel):
    def reset(self) -> None:
        wiring = self._wiring
        self._desire = TensorSpec(wiring.inputs[wiring.desire].shape[-1:] if wiring.desire else (8,), "float32")
        with LOCK:
            self._last_desire = np.zeros(self._desire.shape, np.float32)
            # A fused step needs only a lagged queue here, whose oldest row could not be had back from the device.
            self._queues = [HostQueue(queue) for queue in wiring.queues if queue.lagged or "step" not in self._units]
            for unit in self._stepped.values():
                unit.wait()
                for slot in unit.slots.values():
                    slot.clear()

    @cached_property
    def _stepped(self) -> dict[str, Unit]:
        """The units that `step` calls. Their arguments hold state, so a component that is run alone has others."""
        if "step" in self._units:
            return {"step": self._units["step"]}
        return {name: self._units[name].twin() for name in self._wiring.interfaces}

    def warp(self, frame: Any, big_frame: Any, tfm: Any, big_tfm: Any) -> Array:
        """What the model sees: uint8 (cameras, 6, height / 2, width / 2), the road camera first."""
        with LOCK, self._warp_both(frame, big_frame, tfm, big_tfm) as warped:
            return buffers.read(warped)[: 1 if self._wiring.road_only else 2]

    def step(self, frame: Any, big_frame: Any, tfm: Any, big_tfm: Any, desire: Any = None, **inputs: Any) -> Parsed:
        """Runs one frame. `desire` is the current one-hot desire, or None for none; the pulse is made here."""
        return self._parse(self.raw_step(frame, big_frame, tfm, big_tfm, desire, **inputs))

    def states(self) -> dict[str, Array]:
        """Gives what a stateful model carries to its next step."""
        with LOCK:
            unit = next(iter(self._stepped.values()))
            return {name: buffers.read(unit.slots[name].tensor) for name in self._wiring.states}

    def raw_step(
        self, frame: Any, big_frame: Any, tfm: Any, big_tfm: Any, desire: Any = None, **inputs: Any
    ) -> dict[str, Array]:
        """Gives each component's main output unparsed."""
        if made := [name for name in inputs if name in self.input_shapes and name not in self._given]:
            raise InputError(f"`step` makes {made[0]} itself: leave it out, or run the components with your own")
        given = arguments.checked(inputs, self._given, self._zeros)
        current = np.zeros_like(self._last_desire)
        if desire is not None:
            current[:] = arguments.array_of("desire", desire, self._desire)
        pulse = np.where(current - self._last_desire > 0.99, current, 0)
        pulse[0] = 0
        if self._wiring.desire:
            given[self._wiring.desire] = pulse
        with LOCK, self._warp_both(frame, big_frame, tfm, big_tfm) as warped:
            raw = self._fused(warped, given) if "step" in self._units else self._apart(warped, pulse, given)
            self._last_desire = current  # only now, so that a refused call leaves no trace
            return raw

    def _warp_both(self, frame: Any, big_frame: Any, tfm: Any, big_tfm: Any) -> AbstractContextManager[Tensor]:
        if self._wiring.road_only:  # the warp's second picture is then of whatever its own buffer holds
            return self._warp({"frame": frame}, {"tfm": tfm})
        return self._warp({"frame": frame, "big_frame": big_frame}, {"tfm": tfm, "big_tfm": big_tfm})

    def _fused(self, warped: Tensor, given: Mapping[str, Array]) -> dict[str, Array]:
        unit, wiring = self._units["step"], self._wiring
        # Copying the states takes too long for every frame.
        states = (
            self.states() if wiring.states and any(np.abs(each).max() > _ORDINARY for each in given.values()) else {}
        )
        if unit.signature.packed:
            unit.write({PACKED: np.concatenate([given[name].reshape(-1) for name in unit.signature.packed])})
        raw = {name: unit.peek(name, tensor).copy() for name, tensor in unit.call({"warped": warped}).items()}
        if not _finite(raw):
            if wiring.states and not states:
                self.reset()
                raise _overflow("was cleared")
            # Any other queue drops its oldest row before the model reads it.
            queues = {each.name: np.roll(buffers.read(unit.slots[each.name].tensor), 1, 0) for each in wiring.queues}
            unit.write(states | queues | {history.queue.name: history.rows for history in self._queues})
            raise _overflow("is as it was")
        for history in self._queues:
            history.append(raw["supercombo"][0, slice(*wiring.features or ())])
        return raw

    def _apart(self, warped: Tensor, pulse: Array, given: Mapping[str, Array]) -> dict[str, Array]:
        wiring, pictures = self._wiring, self._warp.peek(warped)
        inputs = {**given, "new_img": pictures}
        self._advance({ROAD: pictures[0], WIDE: pictures[1], PULSE: pulse}, inputs)
        raw: dict[str, Array] = {}
        for name, unit in self._stepped.items():
            unit.write({key: value for key, value in inputs.items() if key in unit.slots})
            outputs = unit.call()
            raw[name] = unit.peek(name, outputs[wiring.interfaces[name].main_output]).copy()
            if len(raw) == 1 and wiring.features:
                self._advance({FEATURES: raw[name].reshape(-1)[slice(*wiring.features)]}, inputs)
        if not _finite(raw):
            for history in self._queues:
                history.take_back()
            raise _overflow("is as it was")
        unit.write({state: unit.peek(state, outputs[successor]) for state, successor in wiring.states.items()})
        return raw

    def _advance(self, rows: Mapping[str, Array], inputs: dict[str, Array]) -> None:
        """Appends the rows that are known by now, and samples the queues that the next network reads."""
        for history in self._queues:
            if history.queue.source in rows:
                history.append(rows[history.queue.source])
            if history.queue.source in rows or history.queue.lagged:
                inputs[history.queue.feeds] = history.sample()


def model_of(
    manifest: Manifest, units: Mapping[str, Unit], warp: str | None, zeros: Collection[str] = ()
) -> DrivingModel | MonitoringModel | NetworkModel:
    """`load` returns this, and validation drives it."""
    wiring = wire(manifest.interfaces, manifest.model_size, manifest.frame_skip)
    kind = DrivingModel if wiring.driving else MonitoringModel if wiring.monitoring else NetworkModel
    return kind(manifest, wiring, units, units.get(warp or ""), zeros)


def _finite(raw: Mapping[str, Array]) -> bool:
    return all(np.isfinite(output).all() for output in raw.values())


def _overflow(fate: str) -> InputError:
    return InputError(f"the model overflows on this step's inputs, and gives NaN or infinity; its history {fate}")
