"""The inputs that a unit is validated on: all that a drive can bring, packed into few samples.

The selftest's inputs are others, and are part of the release format. These may change from one version to the next.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.signature import Argument
from modelkiln_runtime.run.samples import Array

Ranges = Mapping[str, tuple[float, float]]
_Draw = Callable[[np.random.Generator, int], Array]
_Step = Callable[[dict[str, Array]], Mapping[str, Array]]
_DESIRES = 8  # the first is "none"
_BLACK, _WHITE, _SATURATED, _STATIC = "a black frame", "a white frame", "a saturated frame", "a frame of noise"
ZEROS = "zeros"
_DAY, _NIGHT = "a scene by day", "a scene by night"


@dataclass(frozen=True)
class Sample:
    label: str
    inputs: dict[str, Array]
    optional: bool = False  # the model may fail on it, as a logarithm fails on zeros


@dataclass(frozen=True)
class Dial:
    """A number that a car or a state supplies, and its range."""

    name: str
    place: int | None  # None stands for all of the input's values
    least: float
    most: float
    counts: bool  # it takes whole numbers

    @property
    def label(self) -> str:
        return self.name if self.place is None else f"{self.name}[{self.place}]"


@dataclass(frozen=True)
class _Situation:
    picture: str
    desire: int  # the newest row's desire; older rows take the others in turn. 0 means none in any row.
    pace: float  # from standing still to the highest speed; it also sets how long the delays are


_SITUATIONS = (
    _Situation(_DAY, 0, 0.6),
    _Situation(_NIGHT, 1, 0.15),
    _Situation(_BLACK, 2, 0),
    _Situation(_WHITE, 3, 1),
    _Situation(_SATURATED, 4, 0.8),
    _Situation(_STATIC, 5, 0.3),
    _Situation(_DAY, 6, 0.06),
    _Situation(_DAY, 7, 0.7),
)
_SPEEDS, _DELAYS = (0.0, 45.0), (0.05, 0.8)  # m/s; s
_SPANS = {
    "calib": (-0.1, 0.15),  # rad
    "prev_desired_curv": (-0.05, 0.05),  # 1/m
    "prev_desired_curvs": (-0.05, 0.05),
}
# Neither int16 nor float16 holds an odd count of frames after half an hour. After hours, float16 overflows.
_LATE_FRAMES = {"half an hour": (1 << 15, 65_000), "hours": (1 << 19, 1 << 20)}
_KEPT = 0.001  # a clock loses less than this share of its value in a frame
_FEWEST_KEPT = 100  # the extremes go this far
_ONE_HOT = ("traffic_convention", "passenger", "driving_style")
_FEATURES = ("features_buffer", "initial_state", "feat_q", "state_feat_q")
# The range of each number in the inputs that tell the speed or a delay.
_PACED = {"lateral_control_params": (_SPEEDS, _DELAYS), "sim_speed": (_SPEEDS,), "action_t": (_DELAYS, _DELAYS)}
_MOST_DIALS = 4  # the values of a larger input are moved together
# Float inputs whose meaning is unknown get these samples too, besides the usual values from -1 to 1.
_EXTREMES: dict[str, _Draw] = {
    "values that tie": lambda random, size: random.integers(-32, 33, size) / 8,
    "values of up to 10 either way": lambda random, size: random.uniform(-10, 10, size),
    "values of up to 100 either way": lambda random, size: random.uniform(-100, 100, size),
    "values from 90 to 100": lambda random, size: random.uniform(90, 100, size),
}
# A driving model's may be a single number, such as a speed or a heading, which must meet both signs.
_NEGATIVE: dict[str, _Draw] = {"values from -100 to -90": lambda random, size: random.uniform(-100, -90, size)}


@dataclass(frozen=True)
class Inputs:
    """Makes the samples of one unit."""

    arguments: Mapping[str, Argument]
    plain: bool = False  # the unit is a plain network, whose numbers may mean anything
    ranges: Ranges = field(default_factory=dict)
    features: Array | None = None  # rows that the model's own vision gives
    largest_integer: int | None = None  # set if the graph turns integers into floats, which hold no larger ones
    keeps_digits: bool = False  # set if the model has no float16, so that a unit must not round its inputs to that
    states: Collection[str] = ()
    reaches: Mapping[str, int] = field(default_factory=dict)  # the most that each state which may grow can get to
    rates: Mapping[str, int] = field(default_factory=dict)  # what each integer state gains in a frame, if not 1

    def without_features(self) -> "Inputs":
        widths = (_feature_width(spec) for name, spec in self.arguments.items() if name in _FEATURES)
        return replace(self, features=np.zeros((1, next(widths, 0))))

    def with_clocks(self, step: _Step) -> "Inputs":
        """Finds the `reaches` and the `rates` by trying. `step` gives each state's next value under its own name."""
        counters = self._counters()
        floats = [name for name in self.states if self.arguments[name].dtype == "float32" and self.is_unknown(name)]
        given = self.samples()[0].inputs if counters or floats else {}
        wide = [name for name in counters if self.arguments[name].dtype.endswith(("32", "64"))]
        later = step(given) if wide else {}
        gains = {name: np.ravel(later[name]).astype(np.float64) - given[name].ravel() for name in wide}
        rates = {name: int(each.min()) for name, each in gains.items() if each.min() > 1}
        reaches = {name: self._reach(name, given, step) for name in (*counters, *floats) if name not in rates}
        return replace(self, reaches={name: most for name, most in reaches.items() if most}, rates=rates)

    def _reach(self, name: str, given: Mapping[str, Array], step: _Step) -> int:
        """The largest count of frames that a state keeps, as a timer does until it stops, or 0 if it forgets them."""
        spec, most = self.arguments[name], _LATE_FRAMES["hours"][1]

        def is_lost(count: int) -> bool:
            tried = np.full(spec.shape, count, spec.dtype)
            try:
                later = step({**given, name: tried})[name]
                return not (np.isfinite(later) & (later >= count * (1 - _KEPT))).all()
            except KilnError:  # as when such a value becomes an index
                return True

        most = most if spec.dtype == "float32" else min(most, np.iinfo(spec.dtype).max - 1)
        if not is_lost(most):
            return most + 1
        return 0 if is_lost(_FEWEST_KEPT) else bisect_left(range(most), True, _FEWEST_KEPT, key=is_lost) - 1

    def _counters(self) -> list[str]:
        return [name for name in self.states if self._is_free(name) and "int" in self.arguments[name].dtype]

    def _end(self, name: str) -> int | None:
        """Where a state stops or wraps, if it does within hours. One that stops stays there for the rest of a drive."""
        end = self._top(name)
        return end if end < _LATE_FRAMES["hours"][1] * self.rates.get(name, 1) else None

    def _top(self, name: str) -> int:
        return self.reaches.get(name) or min(np.iinfo(self.arguments[name].dtype).max, 2**53)

    def _late(self, name: str, frames: tuple[int, int], random: np.random.Generator) -> Array:
        """Draws what a state has counted after so many frames, or else values near the most that it gets to."""
        spec, (least, most) = self.arguments[name], (each * self.rates.get(name, 1) for each in frames)
        top = self._top(name)
        return random.integers(*((least, most) if most <= top else (top - top // 4, top)), spec.size) | 1

    def samples(self, seed: int = 0) -> list[Sample]:
        random, samples = np.random.default_rng(seed), []
        pictured = any(is_picture(name, spec) for name, spec in self.arguments.items())
        for number, situation in enumerate(_SITUATIONS):
            values = {name: self._values(name, number, random) for name in self.arguments}
            parts = [situation.picture] * pictured
            if any(_is_desire(*each) for each in self.arguments.items()):
                parts.append(f"desire {situation.desire}" if situation.desire else "no desire")
            samples.append(Sample(" and ".join(parts) or f"sample {number}", self.fitted(values)))
        usual = samples[0].inputs
        zeros = {name: usual[name] if "mask" in name else np.zeros(spec.size) for name, spec in self.arguments.items()}
        samples.append(Sample(ZEROS, self.fitted(zeros), optional=self.plain or pictured))  # no camera gives it
        return samples + list(self._extremes(usual, random))

    def settled(self, step: _Step, states: Collection[str], drawn: list[Sample], frames: int) -> Iterator[Sample]:
        """Holds the darkest and the brightest scene for that long. A slow state gets further so than in any drive."""
        is_unusual = any(self.is_unknown(name) and "float" in self.arguments[name].dtype for name in states)
        for sample in (each for each in drawn if is_unusual and each.label.startswith((_BLACK, _WHITE))):
            given = sample.inputs | {name: np.zeros_like(sample.inputs[name]) for name in states}
            with suppress(KilnError):
                for _ in range(frames):
                    later = step(given)
                    given |= {name: self.within(name, later[name]) for name in states}
                if all(np.isfinite(given[name]).all() for name in states):
                    held = self.fitted({name: given[name] for name in states})
                    yield Sample(f"{sample.label}, held for {frames} frames", given | held, optional=True)

    def changes(self, samples: list[Sample]) -> Iterator[Sample]:
        """Yields changes to the first sample. Each replaces one input, or sets one desire."""
        for name, spec in self.arguments.items():
            if not _is_desire(name, spec):
                yield Sample(name, {name: samples[1].inputs[name]})
                continue
            rows = spec.size // spec.shape[-1]
            places = {"": slice(None)} if rows == 1 else {" of earlier frames": slice(None, -1)}
            places |= {" of the newest frame": slice(-1, None)} if rows > 1 and not name.endswith("_q") else {}
            for words, place in places.items():
                for desire in range(1, spec.shape[-1]):
                    pulses = np.zeros((rows, spec.shape[-1]))
                    pulses[place, desire] = 1
                    yield Sample(f"desire {desire}{words}", self.fitted({name: pulses}))

    def dials(self) -> Iterator[Dial]:
        for name, spec in self.arguments.items():
            counts = "int" in spec.dtype or name in self.reaches
            if span := self._range(name) or _SPANS.get(name):
                spans: tuple[tuple[float, float], ...] = () if is_picture(name, spec) else (span,)
            elif name in (*self._counters(), *self.reaches):
                spans = ((0, min(self._top(name), _LATE_FRAMES["hours"][1] * self.rates.get(name, 1))),)
            else:
                is_open = self.is_unknown(name) and "float" in spec.dtype
                spans = _PACED.get(name, ((-_FEWEST_KEPT, _FEWEST_KEPT),) * is_open)
            places = range(spec.size) if 1 < spec.size <= _MOST_DIALS else [None]
            yield from (Dial(name, place, *span, counts) for place, span in zip(places, cycle(spans)))

    def turned(self, dial: Dial, value: float, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The dial's input, with that number at this value."""
        values = inputs[dial.name].astype(np.float64).ravel()
        values[dial.place] = value
        return self.fitted({dial.name: values})

    def _extremes(self, usual: Mapping[str, Array], random: np.random.Generator) -> Iterator[Sample]:
        ranges = {name: span for name in self.arguments if (span := self._range(name))}
        for end, label in enumerate(("the least of `input_ranges`", "the most of `input_ranges`") * bool(ranges)):
            ends = {name: np.full(self.arguments[name].size, span[end]) for name, span in ranges.items()}
            yield Sample(label, {**usual, **self.fitted(ends)})
        counts = {name: self.arguments[name] for name in (*self._counters(), *self.reaches)}
        for number, (time, span) in enumerate(_LATE_FRAMES.items() if counts else ()):
            values = {name: self._late(name, span, random) - number for name in counts}  # odd, and then even
            yield Sample(f"states that have counted for {time}", {**usual, **self.fitted(values)}, optional=True)
        if stops := {name: stop for name in counts if (stop := self._end(name))}:
            values = {name: np.full(counts[name].size, stop) for name, stop in stops.items()}
            yield Sample("states at their end", {**usual, **self.fitted(values)}, optional=True)
        signed = {name: counts[name].size for name in self._counters() if counts[name].dtype.startswith("int")}
        for least in (1, _FEWEST_KEPT) if signed else ():  # such a state may count down too
            values = {name: -random.integers(1, least, size, endpoint=True) for name, size in signed.items()}
            yield Sample(f"counts down to -{least}", {**usual, **self.fitted(values)}, optional=True)
        free = {name: spec for name, spec in self.arguments.items() if self.is_unknown(name)}
        floats = {name: spec for name, spec in free.items() if "float" in spec.dtype}
        for label, draw in (_EXTREMES if self.plain else _EXTREMES | _NEGATIVE).items() if floats else ():
            values = {name: draw(random, spec.size) for name, spec in floats.items()}
            yield Sample(label, {**usual, **self.fitted(values)}, optional=True)
        if integers := {name: spec for name, spec in free.items() if "int" in spec.dtype and self.plain}:
            values = {name: _large_integers(spec, self.largest_integer, random) for name, spec in integers.items()}
            yield Sample("large integers", {**usual, **self.fitted(values)}, optional=True)

    def _range(self, name: str) -> tuple[float, float] | None:
        """Returns the input's declared range, clipped to what its type can hold."""
        span, dtype = self.ranges.get(name), self.arguments[name].dtype
        if span is None or "float" in dtype:
            return span
        least, most = (
            (0, 1) if dtype == "bool" else (max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53))
        )
        return min(max(math.ceil(span[0]), least), most), min(max(math.floor(span[1]), least), most)

    def _is_free(self, name: str) -> bool:
        """Whether nothing, neither its name nor the registry, tells which values the input takes."""
        spec, known = self.arguments[name], (*self.ranges, *_SPANS, *_ONE_HOT)
        return not (name in known or spec.bound or "mask" in name or is_picture(name, spec) or _is_desire(name, spec))

    def is_unknown(self, name: str) -> bool:
        """Whether an input is free, and not one that a car or the model itself is known to fill."""
        return self._is_free(name) and (self.plain or name not in (*_FEATURES, *_PACED))

    def fitted(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """Gives values their inputs' shapes, types and ranges.

        Floats are rounded to float16, so that they mean the same whichever type a graph takes. With `keeps_digits`,
        those that a car gives are not, and nor are clocks.
        """
        fitted = {}
        for name, value in values.items():
            spec = self.arguments[name]
            is_kept = name in self.reaches or (self.keeps_digits and (name in _SPANS or not self.plain))
            if "float" in spec.dtype and not is_kept:
                with np.errstate(over="ignore"):
                    half = value.astype(np.float16).astype(np.float64)
                value = np.where(np.abs(half - value) <= np.abs(value) / 1024, half, value)
            fitted[name] = self.within(name, value)
        return fitted

    def within(self, name: str, value: Array) -> Array:
        if span := self._range(name):
            value = np.clip(value.astype(np.float64), *span)
        return np.asarray(value).astype(self.arguments[name].dtype).reshape(self.arguments[name].shape)

    def _values(self, name: str, number: int, random: np.random.Generator) -> Array:
        spec, situation = self.arguments[name], _SITUATIONS[number]
        size, width, span = spec.size, (spec.shape or (1,))[-1], self._range(name)
        if is_picture(name, spec):
            low, high = span or ((0, 255) if spec.dtype == "uint8" else (-1, 1))
            return low + _picture(spec.shape, situation.picture, random) * float(high - low) / 255
        if span:
            return _within(span, spec, number, random)
        if "mask" in name:  # a padded sequence's mask is ones, then a few zeros
            return np.asarray(np.arange(size) % width < width - random.integers(0, width // 4 + 1), float)
        if "float" not in spec.dtype:
            return _within((0, (spec.bound or 2) - 1), spec, number, random)
        if _is_desire(name, spec):
            ages = np.arange(size // width)[::-1] + name.endswith("_q")
            pulses = np.arange(width) == 1 + (situation.desire - 1 + ages[:, None]) % (_DESIRES - 1)
            return np.asarray(pulses * (situation.desire > 0), float)
        if name in _ONE_HOT:
            return np.eye(1, size, number % size)
        if name in _FEATURES and self.features is not None and self.features.shape[1] == _feature_width(spec):
            if number % 2:  # real features look alike, which would hide a row that is read in place of another
                return random.normal(0, np.sqrt(np.mean(np.square(self.features))), size)
            return self.features[random.integers(0, len(self.features), size // _feature_width(spec))]
        if name in _PACED:
            delay = np.interp(situation.pace, (0, 1), _DELAYS[::-1] if number % 2 else _DELAYS)
            paced = {_SPEEDS: np.interp(situation.pace, (0, 1), _SPEEDS), _DELAYS: delay}  # a second delay is random
            return np.resize(
                [paced.pop(each) if each in paced else random.uniform(*each) for each in _PACED[name]], size
            )
        return random.uniform(*_SPANS.get(name, (-1, 1)), size)


def _feature_width(spec: Argument) -> int:
    """Returns the size of one row of features, which in the big model has two axes."""
    return math.prod(spec.shape[2:] or spec.shape[-1:])


def _is_desire(name: str, spec: Argument) -> bool:
    return "desire" in name and spec.shape[-1:] == (_DESIRES,)


def is_picture(name: str, spec: Argument) -> bool:
    if spec.dtype == "uint8":
        return spec.bound is None and "mask" not in name
    return "float" in spec.dtype and "img" in name


def _within(span: tuple[float, float], spec: Argument, number: int, random: np.random.Generator) -> Array:
    low, high = span
    if "float" not in spec.dtype:
        values = random.integers(int(low), int(high), spec.size, endpoint=True)
        values[: number in (2, 3)] = low if number == 2 else high
        return values
    if low > 0 and number % 2:  # so that the small values of a wide range are met too
        return np.exp(random.uniform(math.log(low), math.log(high), spec.size))
    return random.uniform(low, high, spec.size)


def _large_integers(spec: Argument, largest: int | None, random: np.random.Generator) -> Array:
    """Without `largest`, they are too large for float32 to hold exactly, but leave room for a few products."""
    limits = np.iinfo(spec.dtype)
    if largest and limits.max > largest:
        return random.integers(-largest * (limits.dtype == np.int16), largest, spec.size)
    if limits.bits <= 16:
        return random.integers(limits.min, limits.max, spec.size, endpoint=True)
    return random.integers(0, 1 << 27, spec.size) | 1


def _picture(shape: tuple[int, ...], kind: str, random: np.random.Generator) -> Array:
    """Draws a picture with values from 0 to 255. If the channels come in sixes, the last two of each six are colour."""
    size = math.prod(shape)
    if len(shape) > 2:
        height, width = shape[-2:]
    else:  # driver monitoring flattens a picture of 3:2
        height = next(rows for rows in range(max(1, math.isqrt(size * 2 // 3)), 0, -1) if size % rows == 0)
        width = size // height
    planes = np.empty((size // (height * width), height, width), np.uint8)
    in_sixes = len(shape) > 2 and shape[-3] % 6 == 0
    for number, plane in enumerate(planes):
        colour = in_sixes and number % 6 >= 4
        if kind in (_BLACK, _WHITE):
            plane[:] = 255 if kind == _WHITE else 128 * colour
        elif kind == _STATIC:
            plane[:] = random.integers(0, 256, plane.shape)
        elif kind == _SATURATED:
            plane[:] = 255 * (_patches(height, width, random) > 0)
        else:
            if colour or not in_sixes or number % 6 == 0:  # the four planes of brightness show the same
                scene = _patches(height, width, random)
            mean, contrast = (128, 10) if colour else (120, 50) if kind == _DAY else (25, 15)
            plane[:] = np.clip(mean + contrast * scene + random.integers(-3, 4, plane.shape), 0, 255)
    return planes.astype(np.float32)


def _patches(height: int, width: int, random: np.random.Generator) -> Array:
    """Draws edges at every scale, as a photograph has. Noise alone averages out, and would look grey to a model."""
    total = np.zeros((height, width))
    for cells, weight in ((2, 0.7), (5, 0.55), (13, 0.4), (37, 0.25)):
        rows, columns = (np.arange(side) * cells // side for side in (height, width))
        total += weight * random.normal(size=(cells, cells))[rows][:, columns]
    return total
