"""Plans the legs of a model's drive. It tries the source files, to learn which legs their states call for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from modelkiln_runtime.check.route import Leg, Route, row_of
from modelkiln_runtime.check.warp_reference import spanning
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import COMPUTE, Argument, network_signature
from modelkiln_runtime.run.samples import Array
from stages.protocol.drive import Itinerary
from stages.protocol.footage import FOOTAGE
from stages.reference.expected import Arrays
from stages.reference.footage import fitted_leg
from stages.reference.fused import FusedModelReference
from stages.reference.history import History
from stages.reference.inputs import ZEROS, Inputs, Ranges
from stages.reference.network import Noise

# Two calibrations, each for the road camera and the wide one. All have perspective, and reach past edges of the frame.
# The first has as little perspective as a car's, which could be taken for none, and a last entry as near to 1.
_VIEWS = (
    (
        ((1.13, 0.04, -0.09), (-0.03, 1.17, -0.08), (0.0009, -0.0007, 0.996)),
        ((1.2, -0.05, -0.06), (0.04, 1.14, -0.1), (-0.03, 0.06, 1.01)),
    ),
    (
        ((0.93, -0.03, 0.13), (0.02, 0.91, -0.11), (-0.04, 0.03, 1.04)),
        ((0.89, 0.05, -0.1), (-0.04, 0.95, 0.14), (0.04, -0.02, 0.95)),
    ),
)
# The calibration of each of the first frames. One frame differs from the last only by a speck, in the road's view.
_CALIBRATIONS, _NEARLY_STILL = (0, 1, 1, 0, 1, 0), 2
# In the first six frames one desire is held, and one rises twice within the four frames that a model pools.
_DESIRES = (2, 2, 2, 1, 0, 1, 3, 4, 4, 5, 6, 7, 0)
FIRST_LEG, _OTHER_LEGS = 6, 2  # frames. By the sixth, a model that sees every fourth frame has had two in its history.
# An error in a state that averages 128 frames has all but reached its height by then. Larger models get fewer.
_ACCUMULATING, _ACCUMULATING_SIZE = 384, 1 << 25
_NUDGE, _NUDGED_FRAMES, _FORGOTTEN = 0.25, 12, 0.5  # a state that halves it by then averages under 20 frames
_GONE, _STRIDE = 0.125, 4  # a queue has lost a nudge if so little of it comes back in that many frames
_GLARE = ("a white frame", "a saturated frame")
# Some models get these legs too. Each of their frames is judged, by floors that are pooled over that leg alone.
_QUIET, _AFTER_HOURS = EXTRA = "a quiet drive", "a drive after two hours"
_TWO_HOURS = 1 << 17  # frames, roughly
_CREEP = 0.001  # a car's speed and calibration change by such a share in a frame, and a drive must not miss that


class LegRun:
    """Steps the source files through one leg, and keeps their history and states."""

    def __init__(self, leg: Leg, fused: FusedModelReference, wiring: Wiring) -> None:
        self._leg, self._fused, self._desire = leg, fused, wiring.desire
        self.history = History.of(wiring)
        zeros = {name: np.zeros(wiring.inputs[name].shape, np.float32) for name in wiring.states}
        self._states: Arrays = {**zeros, **leg.begins}

    def inputs(self, frame: int) -> Arrays:
        leg, pictures = self._leg, self._leg.pictures(frame)
        inputs = {name: row_of(rows, frame) for name, rows in leg.given.items()} | self._states
        inputs |= {"warped": pictures, "input_img": pictures}
        if self._desire and leg.desires is not None:
            is_new = row_of(leg.desires, frame) > (row_of(leg.desires, frame - 1) if frame else 0)
            inputs[self._desire] = is_new * (np.arange(len(is_new)) > 0).astype(np.float32)
        return inputs

    def step(self, frame: int, added: Noise | None = None, draw: int = 0) -> tuple[Arrays, Arrays]:
        """Returns all that the networks were given, and each one's main output."""
        fed, outputs = self._fused.advance(self.history, self.inputs(frame), added, draw)
        self._states = {name: outputs.pop(name) for name in self._states}
        return fed, outputs


class Planner:
    def __init__(self, fused: FusedModelReference, wiring: Wiring) -> None:
        self._fused, self._wiring = fused, wiring

    def legs(self, itinerary: Itinerary) -> Iterator[Leg]:
        """A model with no cameras is given one, so that its pictures are made as any other's."""
        wiring, (width, height) = self._wiring, self._wiring.model_size
        own = _inputs(wiring, itinerary.input_ranges)
        drawn = [x for x in own.samples(itinerary.seed) if not x.optional or x.label == ZEROS]  # others may fail
        usual = [each for each in drawn if "scene" in each.label][:3]
        scenes = np.stack([each.inputs["warped"] for each in usual + [x for x in drawn if x.label.startswith(_GLARE)]])
        scenes[0, ..., :2, -2:] = 255  # every drive has the brightest byte, and so the sign bit, somewhere
        scenes = np.insert(scenes, _NEARLY_STILL, _with_a_speck(scenes[_NEARLY_STILL - 1]), 0)
        given = {name: _then_creeping([each.inputs[name] for each in drawn]) for name in wiring.given}
        kinds = wiring.inputs[wiring.desire].shape[-1] if wiring.desire else 8
        desires = np.eye(kinds, dtype=np.float32)[np.array(_DESIRES) % kinds] if wiring.driving else None
        length = FIRST_LEG
        frames = [dict(each.inputs) for each in drawn if not each.optional]
        for inputs in frames if wiring.desire else ():  # a frame brings only the newest desire
            inputs[str(wiring.desire)] = inputs[str(wiring.desire)].ravel()[-kinds:]
        shifts, shown = self._queues_among_states(frames)
        if any(self._accumulates(inputs, shifts) for inputs in frames[:2]):  # without a desire, and with one
            length = self._long
            if desires is not None:  # most of a real drive has none, and one may restart a state
                desires = np.resize(desires, (max(length, len(desires)), kinds))
                desires[max(len(_DESIRES), length // 4) :] = np.eye(1, kinds)
        calibrations = np.array(_VIEWS)[[*_CALIBRATIONS]]
        calibrations = np.concatenate([calibrations, calibrations[-1:] * [[1 + _CREEP], [1 + _CREEP], [1]]])
        legs = []
        for camera in itinerary.cameras or ((2 * width, 2 * height),):
            name = f"a drive with the {camera[0]}x{camera[1]} camera" if itinerary.cameras else "a drive"
            views = spanning(calibrations, camera, wiring.model_size)[:, : scenes.shape[1]]
            legs.append(Leg(name, camera, length, views, scenes, desires, given, shifts, shown))
            length, calibrations = _OTHER_LEGS, calibrations[:1]
        yield from legs
        rows = [
            frames[0][name].shape[axis] for name, axis in shifts.items() if replace(own, ranges={}).is_unknown(name)
        ]
        if rows or wiring.states.keys() - shifts.keys():
            yield _quiet(legs[0], min(self._long, max(rows, default=0) + FIRST_LEG), own)
            yield from self._after_hours(legs[0], frames[:2], itinerary.input_ranges)
        for leg in Route.read(itinerary.footage.path).legs if itinerary.footage else ():
            yield replace(fitted_leg(leg, given, desires, wiring.frame_skip), shifts=shifts, shown=shown)

    @property
    def _long(self) -> int:
        return settling_frames(self._fused.traits.size)

    def _after_hours(self, first: Leg, samples: Sequence[Arrays], ranges: Ranges) -> Iterator[Leg]:
        """A count of frames or metres may index a ring or time a cycle, so any one frame may be the only wrong one.

        The count begins late, or else at zero if the model cannot take that, or the registry gives its range.
        """
        zeros = {name: np.zeros_like(samples[0][name]) for name in self._wiring.states if name not in first.shifts}
        one, other = (self._fused.advance(History.of(self._wiring), each | zeros)[1] for each in samples)
        gains = {name: one[name] for name in zeros if one[name].any()}
        gains = {
            name: gain
            for name, gain in gains.items()
            if np.array_equal(gain, other[name]) or self._adds_up(name, gain, samples[0] | zeros)
        }
        for frames in (_TWO_HOURS - self._long // 2, 0) if gains else ():
            counts = {name: gain.astype(np.float64) * frames * (name not in ranges) for name, gain in gains.items()}
            begins = {name: count.astype(zeros[name].dtype) for name, count in counts.items()}
            leg = replace(first, name=_AFTER_HOURS, length=self._long, begins=begins)
            if all(self._can_hold(name, count) for name, count in counts.items()) and self._can_drive(leg):
                yield leg
                return

    def _adds_up(self, state: str, gain: Array, inputs: Arrays) -> bool:
        """Whether a state still grows after hours, as a distance does."""
        late = gain.astype(np.float64) * _TWO_HOURS
        if self._can_hold(state, late):
            with suppress(KilnError):
                given = inputs | {state: late.astype(inputs[state].dtype)}
                growth = np.abs(self._fused.advance(History.of(self._wiring), given)[1][state]) - np.abs(given[state])
                return bool(growth.min() >= 0 and growth.max() > 0)
        return False

    def _can_drive(self, leg: Leg) -> bool:
        run = LegRun(leg, self._fused, self._wiring)
        with suppress(KilnError):
            return all(np.isfinite(each).all() for frame in range(leg.length) for each in run.step(frame)[1].values())
        return False

    def _can_hold(self, state: str, count: Array) -> bool:
        dtype = np.dtype(self._wiring.inputs[state].dtype.replace("bfloat", "float"))
        return dtype.kind != "b" and np.abs(count).max() <= (np.finfo if dtype.kind == "f" else np.iinfo)(dtype).max

    def _queues_among_states(self, samples: Sequence[Arrays]) -> tuple[dict[str, int], str | None]:
        """Returns a Leg's `shifts` and `shown`. Each must hold on every sample."""
        states = self._wiring.states
        steps = [(each, self._fused.advance(History.of(self._wiring), each)[1]) for each in samples if states]
        shifts, shown = {}, None
        for name in states:
            for axis in (axis for axis, side in enumerate(samples[0][name].shape) if side > 1):
                if all(np.array_equal(np.delete(a[name], 0, axis), np.delete(b[name], -1, axis)) for a, b in steps):
                    shifts[name] = axis
                    if all(a["warped"].tobytes() == b[name].take(-1, axis).tobytes() for a, b in steps):
                        shown = name
                    break
        return shifts, shown

    def _accumulates(self, inputs: Arrays, shifts: Mapping[str, int]) -> bool:
        """Whether errors can build up: a nudge stays for long in a state, or keeps coming back to a queue's end."""
        wiring, width = self._wiring, len(range(*self._wiring.features or (0,)))
        mixes = "initial_state" in wiring.inputs or any(name not in shifts for name in wiring.states)
        if not wiring.states and (not width or len(wiring.interfaces) > 1):  # a vision network has no memory
            return False
        newest = {name: (slice(None),) * shifts[name] + (-1,) if name in shifts else (...,) for name in wiring.states}
        newest = {name: at for name, at in newest.items() if name not in shifts or inputs[name].dtype.kind == "f"}

        def later(nudge: float) -> Iterator[Array]:
            history, given = History.of(wiring), inputs | {name: inputs[name].astype(np.float32) for name in newest}
            history.past["features"].append(np.full(width, nudge, np.float32))
            for name, at in newest.items():
                given[name][at] += nudge
            for _ in range(_NUDGED_FRAMES):
                outputs = self._fused.advance(history, given)[1]
                given |= {name: outputs[name] for name in wiring.states}
                yield np.concatenate(
                    [history.past["features"][-1], *(given[n][at].ravel() for n, at in newest.items())]
                )

        left = []
        for nudged, plain in zip(later(_NUDGE), later(0), strict=True):
            left.append(np.abs(nudged - plain).max(initial=0) / _NUDGE)
            if not mixes and len(left) == _STRIDE and max(left) < _GONE:
                return False
        return not np.max(left[-1 if mixes else -_STRIDE :]) < _FORGOTTEN


def settling_frames(model_size: int) -> int:
    return max(FIRST_LEG, _ACCUMULATING * _ACCUMULATING_SIZE // max(model_size, _ACCUMULATING_SIZE))


def _inputs(wiring: Wiring, ranges: Ranges) -> Inputs:
    width, height = wiring.model_size
    shape = (2, 6, height // 2, width // 2) if wiring.driving else (1, height, width)
    arguments = {"warped": Argument(shape, "uint8", COMPUTE)}
    wanted = (*wiring.given, *wiring.states, wiring.desire)
    for component, interface in wiring.interfaces.items():
        arguments |= {
            key: each for key, each in network_signature(component, interface).arguments.items() if key in wanted
        }
    return Inputs(arguments, ranges=ranges)


def _with_a_speck(scene: Array) -> Array:
    changed, (height, width) = scene.copy(), scene.shape[-2:]
    changed[0, ..., height * 5 // 8, width // 2] ^= 0x80
    return changed


def _quiet(first: Leg, length: int, inputs: Inputs) -> Leg:
    """On a real road a frame is much like the last. What a model makes of their difference drowns in other frames."""
    random, steady = np.random.default_rng(0), first.steady_between(0, 1)
    grain = random.integers(-2, 3, (FIRST_LEG, *first.scenes.shape[1:]))
    scenes = np.clip(first.scenes[0] + grain, 0, 255).astype(np.uint8)
    given = {
        name: np.stack([inputs.within(name, row * gain) for gain in 1 + _CREEP * random.uniform(-1, 1, length)])
        for name, (row,) in steady.given.items()
        if row.dtype.kind == "f" and not np.isin(row, (0, 1)).all()
    }
    return replace(steady, name=_QUIET, length=length, scenes=scenes, given={**steady.given, **given})


def _then_creeping(rows: list[Array]) -> Array:
    """Adds rows that move slowly from the first towards the third, which has the same traffic convention."""
    shares = (_CREEP * step for step in range(4) if rows[0].dtype.kind == "f")
    return np.stack([*rows, *(rows[0] + (rows[2] - rows[0]) * share for share in shares)])


def judged_frames(leg: Leg) -> Sequence[int]:
    """Any frame of footage may be the only one of its kind, while drawn scenes come round again."""
    return range(leg.length) if leg.name in (FOOTAGE, *EXTRA) else leg.milestones
