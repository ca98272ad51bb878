"""A unit that is called as a car calls it, and watched from one call to the next.

A camera's buffers rotate, so a new input goes into another buffer than the last, and that one is poisoned. A fork
writes its other inputs in place, so now and then an input stays where it is. Queues and states stay in their own
memory, where nothing but the unit may change them.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Self

import numpy as np
from tinygrad import Tensor

from ..errors import KilnError
from ..format.families import FEATURES, PULSE, ROAD, WIDE, Wiring
from ..format.signature import FRAMES, IMAGE_QUEUES, PACKED, PREVIOUS, Signature
from ..run import buffers
from ..run.samples import Array
from ..run.unit import Unit

Arrays = dict[str, Array]
FEATURE_QUEUE = "feat_q"
POISON = 0xFF  # a byte that makes NaN in every float type
IN_PLACE = (False, False, True, False)  # for an input's writes, in turn
_HALF_ROUNDING = 2.0**-10, 2.0**-14  # relative and absolute: a state may pass through float16 as it shifts


class Watched(Unit):
    """A fused model needs its `wiring`, which says what its queues and states are."""

    def __init__(self, unit: Unit, wiring: Wiring | None = None, frame_buffers: int = 2) -> None:
        super().__init__(unit.jit, unit.signature, unit.toolchain)
        self._wiring = wiring = wiring if unit.signature.kind == "step" else None
        self.is_strict = True  # whether each call's queues and states are read back and checked
        self.repeats = False  # whether a strict call is made again, from a state that the host wrote
        self.stays = False  # whether all inputs but a camera's frames are written in place
        self.shifts: Mapping[str, int] = {}  # as a Leg has them
        self.lent_history: Mapping[str, Array] = {}  # if it takes any of these, a call is first tried with them
        self.lent_results: Arrays = {}
        specs = self.signature.arguments
        held = [*(queue.name for queue in wiring.queues), *wiring.states] if wiring else [*IMAGE_QUEUES]
        self.held = [name for name in held if name in specs and (wiring or self.signature.is_warp)]
        self._spares: dict[str, list[buffers.Slot]] = {name: [] for name in self.signature.loose - {*self.held}}
        self._frame_buffers, self._writes = frame_buffers, Counter[str]()
        self._left: Arrays = {}  # the queues and states, as the last call left them
        # A fork that copies its inputs into a block or a view must wait before it does so again.
        self._may_drop = not specs.keys().isdisjoint(FRAMES) and self.signature.loose | {*self.held} == specs.keys()
        self._found: Arrays = {}  # if frames may be dropped, all arguments as the last call found them

    def twin(self) -> Self:
        """Nothing else calls a watched unit, so the runtime may step this very one."""
        return self

    def write(self, inputs: Mapping[str, Array]) -> None:
        self.wait()
        for name in inputs.keys() & self._spares.keys():
            if not IN_PLACE[self._writes[name] % len(IN_PLACE)] and (name in FRAMES or not self.stays):
                self._rotate(name)
            self._writes[name] += 1
        self._left = {name: value for name, value in self._left.items() if name not in inputs}
        super().write(inputs)

    def _rotate(self, name: str) -> None:
        old, spares = self.slots[name], self._spares[name]
        spares.append(old)
        count, new_slot = (self._frame_buffers, buffers.camera_slot) if name in FRAMES else (2, buffers.Slot)
        self.slots[name] = spares.pop(0) if len(spares) == count else new_slot(old.spec, str(old.tensor.device))
        poison = np.full(np.dtype(old.spec.dtype).itemsize, POISON, np.uint8).view(old.spec.dtype)
        old.write(np.broadcast_to(poison, old.spec.size))

    def call(self, tensors: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        self.lent_results = self._try_lent_history(tensors) if self.lent_history else {}
        if not self.is_strict or not self.held:
            self._left = {}
            return super().call(tensors)
        before = self.read(*self.held)
        if changed := _differing(self._left, before):
            raise KilnError(f"history: {changed} was overwritten between two calls")
        last, self._found = self._left and self._found, self.read(*self.slots) if self._may_drop else {}
        results = super().call(tensors)
        outputs, after = _values(results), self.read(*self.held)
        self._check_queues(before, after, outputs, tensors or {})
        if self.repeats:
            super().write(before)
            results = super().call(tensors)
            if changed := _differing(outputs | after, _values(results) | self.read(*self.held)):
                raise KilnError(
                    f"history: a call does not read the state that the last one wrote: {changed} comes out otherwise "
                    "once the same state is written again"
                )
            if last:
                results = self._call_after_dropping(last, tensors)
                if changed := _differing(outputs | after, _values(results) | self.read(*self.held)):
                    raise KilnError(f"history: {changed} comes out otherwise after a frame that nothing waited for")
        self._check_shifts(before, after)
        self._left = after
        return results

    def _call_after_dropping(self, last: Arrays, tensors: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        """Makes the last call again, and this one at once. On a dropped frame, a fork reads nothing and does not wait.

        All inputs are written beforehand, since a write may wait for the device.
        """
        dropped = {
            name: buffers.Slot(self.slots[name].spec, str(self.slots[name].tensor.device)) for name in self._spares
        }
        for name, slot in dropped.items():
            slot.write(last[name])
        super().write({name: last[name] for name in self.held})
        super().call({name: slot.tensor for name, slot in dropped.items()})
        results = super().call(tensors)
        self.wait()  # the dropped frame's buffers are about to be freed
        return results

    def _try_lent_history(self, tensors: Mapping[str, Tensor] | None) -> Arrays:
        """Makes the coming call with the lent history in place of its own, and then puts every argument back."""
        own, lent = self.read(*self.slots), dict(self.lent_history)
        given = own | self._unpacked(own)
        if PREVIOUS in given:
            lent = fed_back_by_the_caller(lent)
        if given.keys().isdisjoint(lent):
            return {}
        super().write(arguments(self.signature, given | lent))
        results = _values(super().call(tensors))
        super().write(own)
        return results

    def _unpacked(self, given: Arrays) -> Arrays:
        packed = self.signature.packed
        parts = np.split(given[PACKED].reshape(-1), np.cumsum(list(packed.values()))[:-1]) if packed else []
        return dict(zip(packed, parts, strict=True))

    def read(self, *names: str) -> Arrays:
        """Returns copies of these arguments."""
        self.wait()
        return {name: np.array(self.slots[name].read()).reshape(self.slots[name].spec.shape) for name in names}

    def _check_queues(self, before: Arrays, after: Arrays, outputs: Arrays, tensors: Mapping[str, Tensor]) -> None:
        newest = self._newest_rows(outputs, tensors)
        sources = {queue.name: queue.source for queue in self._wiring.queues} if self._wiring else {}
        for name in (name for name in after if name in sources or self.signature.is_warp):
            row = (-1, 6, *after[name].shape[-2:]) if name in IMAGE_QUEUES else after[name].shape
            old, new = before[name].reshape(row), after[name].reshape(row)
            added = newest.get(sources.get(name, ""), new[-1]).astype(new.dtype)
            if new.tobytes() != old[1:].tobytes() + added.tobytes():
                raise KilnError(f"history: {name} does not drop its oldest row and add the newest, in order")
            if (image := IMAGE_QUEUES.get(name, "")) in outputs and outputs[image].tobytes() != new[[0, -1]].tobytes():
                raise KilnError(f"history: {image} is not the oldest and the newest frame of {name}")

    def _check_shifts(self, before: Arrays, after: Arrays) -> None:
        for name, axis in (each for each in self.shifts.items() if each[0] in after):
            kept, moved = np.delete(before[name], 0, axis), np.delete(after[name], -1, axis)
            if not np.allclose(moved, kept.astype(np.float32), *_HALF_ROUNDING, equal_nan=True):
                raise KilnError(f"history: {name} does not drop its oldest row and keep the others, in order")

    def _newest_rows(self, outputs: Arrays, tensors: Mapping[str, Tensor]) -> Arrays:
        """Returns the row that each kind of queue should have gained, but for a picture that the JIT warps."""
        wiring, signature = self._wiring, self.signature
        if not wiring:
            return {}
        wanted = [name for name in ("warped", PACKED, wiring.desire or "") if name in signature.arguments]
        given = self.read(*wanted) | _values({name: tensors[name] for name in wanted if name in tensors})
        given |= self._unpacked(given)
        rows = dict(zip((ROAD, WIDE), given["warped"].reshape(2, -1), strict=True)) if "warped" in given else {}
        features = next(iter(outputs.values())).reshape(-1)[slice(*wiring.features or (0, 0))]
        return (
            rows | {FEATURES: given.get(PREVIOUS, features)} | ({PULSE: given[wiring.desire]} if wiring.desire else {})
        )


def fed_back_by_the_caller(inputs: Arrays) -> Arrays:
    """Takes the newest features out of their queue, for a fused model that is handed them. It never reads row 0."""
    return inputs | {PREVIOUS: inputs[FEATURE_QUEUE][-1], FEATURE_QUEUE: np.roll(inputs[FEATURE_QUEUE], 1, axis=0)}


def arguments(signature: Signature, values: Mapping[str, Array]) -> Arrays:
    """Picks, packs and shapes a JIT's arguments. Those that are not among the values are left out."""
    values = dict(values)
    if signature.packed:
        values[PACKED] = np.concatenate([values[name].reshape(-1) for name in signature.packed])
    taken = {name: spec for name, spec in signature.arguments.items() if name in values}
    # Some forks copy only a frame's two planes.
    values |= {name: values[name][: taken[name].size] for name in FRAMES if name in taken and "tfm" in taken}
    return {name: values[name].reshape(spec.shape) for name, spec in taken.items()}


def _values(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: buffers.read(tensor) for name, tensor in tensors.items()}


def _differing(old: Arrays, new: Arrays) -> str | None:
    return next((name for name, value in old.items() if value.tobytes() != new[name].tobytes()), None)
