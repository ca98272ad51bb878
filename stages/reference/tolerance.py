"""A tolerance for each output value, from the error that rounding causes in that very value: its noise floor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run.samples import Array
from stages.reference import cores
from stages.reference.expected import DECLARED, HALF, Arrays, Expected
from stages.reference.inputs import Sample
from stages.reference.network import Noise, Peak, Traits
from stages.reference.noise import Jumps, Rounding
from stages.reference.overflow import LARGEST_HALF

FLOORS = 20  # a value may be off by this many times its noise floor
# A float32 sum is rounded at every term, in an order of the compiler's choosing. A float16 sum is kept in float32.
_SUMMING = 8
_HALF_ERROR, _SINGLE_ERROR = 0.43 * 2.0**-11, 0.43 * 2.0**-24  # the mean relative error of one rounding
_SMALLEST_HALF, _SMALLEST_SINGLE = 2.0**-25, 2.0**-126  # many devices take a subnormal float32 for 0
_SHAKE, _PAST_THE_SHAKE = 8, 1.25
_CLEARLY = 2  # a value has jumped if it moved this many times as far as its own rounding is allowed to
_SHAKES = {Jumps.NONE: 0, Jumps.CHOICES: 32, Jumps.STEPS: 32}
_MOST_NAMED = 3  # nodes that overflow
_FEWEST_POOLED = 6  # noise floors are pooled over at least this many samples
_DRAWS = {1 << 19: 16, 1 << 21: 6, 1 << 27: 4, 1 << 62: 2}  # noisy runs for each sample, by the model's size


class NotFinite(KilnError):
    def __init__(self, sample: Sample, output: str, origin: str = "") -> None:
        super().__init__(
            f"with {sample.label}, onnxruntime's own {output} is NaN or infinite{origin}. If the model is not meant "
            "for such inputs, narrow them with `input_ranges`; otherwise the model itself is faulty"
        )
        self.sample, self.output = sample, output


class ReferenceModel(Protocol):
    @property
    def traits(self) -> Traits: ...

    def __call__(self, inputs: Mapping[str, Array], added: Noise | None = None, draw: int = 0) -> Arrays: ...


def expect(
    model: ReferenceModel, samples: Sequence[Sample], precisions: Sequence[str] = (DECLARED, HALF)
) -> list[Expected]:
    """Returns each sample's outputs and tolerances.

    Noise floors are pooled, so give it six samples or more. An optional sample is left out if the model cannot take
    it, and has no tolerance in a precision in which it overflows.
    """
    traits, exact_runs = model.traits, [partial(_exact, model, sample) for sample in samples]
    taken = list(filter(None, cores.results(exact_runs, traits.size, "exact runs")))
    runs = _NoisyRuns(model, taken)
    allowed = {}
    if HALF in precisions or traits.half:
        allowed[HALF] = runs.allowed(Rounding.HALF)
    if not traits.half:
        allowed[DECLARED] = runs.allowed(Rounding.SINGLE) if DECLARED in precisions else []
    elif not traits.single:
        allowed[DECLARED] = allowed[HALF]
    else:  # the floor of its float32 parts is that which they have in float16, scaled down
        ratio = _SUMMING * _SINGLE_ERROR / _HALF_ERROR
        allowed[DECLARED] = [
            own and {name: np.maximum(each, ratio * half[name]) if half else each for name, each in own.items()}
            for own, half in zip(runs.allowed(Rounding.DECLARED), allowed[HALF], strict=True)
        ]
    spoiled = {precision: _overflows(model, taken, precision, allowed[precision]) for precision in precisions}
    lasting = spoiled
    if any(spoiled.values()) and any(peak.is_in_a_norm for each in taken for peak in each.peaks):
        apart = [replace(each, peaks=[peak for peak in each.peaks if not peak.is_in_a_norm]) for each in taken]
        lasting = {precision: _overflows(model, apart, precision, allowed[precision]) for precision in precisions}
    expected = []
    for at, each in enumerate(taken):
        sample, overflows = each.sample, {precision: found[at] for precision, found in spoiled.items() if at in found}
        held = [precision for precision in precisions if not (sample.optional and precision in overflows)]
        bounds = {precision: own for precision in held if (own := allowed[precision][at])}
        unmended = {precision: found[at] for precision, found in lasting.items() if at in found}
        expected.append(
            Expected(sample.label, sample.inputs, each.outputs, bounds, sample.optional, overflows, unmended)
        )
    return expected


def expect_of_few(model: ReferenceModel, samples: list[Sample]) -> list[Expected]:
    """Does what `expect` does, but repeats the samples until there are enough to pool. None may be optional."""
    return expect(model, samples * -(-_FEWEST_POOLED // len(samples)))[: len(samples)]


@dataclass(frozen=True)
class _Taken:
    """A sample's exact run."""

    sample: Sample
    outputs: Arrays
    peaks: list[Peak]


def _exact(model: ReferenceModel, sample: Sample) -> _Taken | None:
    try:
        outputs = model(sample.inputs, watched := Noise(Rounding.WATCHED))
        for name, output in outputs.items():
            if not np.isfinite(output).all():
                raise NotFinite(sample, name)
    except KilnError:
        if sample.optional:
            return None
        raise
    return _Taken(sample, outputs, watched.peaks)


def _overflows(model: ReferenceModel, taken: Sequence[_Taken], precision: str, allowed: list[Arrays]) -> dict[int, str]:
    """Says where each sample overflows, by its number, if that moves an output by more than is allowed.

    Some overflows do no harm, such as that of a masked score before a softmax.
    """
    too_large = {
        at: peaks
        for at, each in enumerate(taken)
        if (peaks := [p for p in each.peaks if p.size > LARGEST_HALF and (p.is_half or precision == HALF)])
    }
    added = Noise(Rounding.EXACT, overflowing=frozenset(peak.value for peaks in too_large.values() for peak in peaks))

    def is_spoiled(at: int) -> bool:
        try:
            outputs = model(taken[at].sample.inputs, added)
        except KilnError:  # as when an infinity becomes an index
            return True
        moves = {name: np.abs(each.astype(np.float64) - taken[at].outputs[name]) for name, each in outputs.items()}
        return not all((moves[name] <= bounds).all() for name, bounds in allowed[at].items())

    spoiled = cores.results([partial(is_spoiled, at) for at in too_large], model.traits.size, "runs that overflow")
    return {at: _named(peaks) for (at, peaks), is_so in zip(too_large.items(), spoiled, strict=True) if is_so}


def _named(peaks: list[Peak]) -> str:
    """Names the nodes at which the overflows begin. An infinity that float32 has too is a mask, and comes last."""
    origins = {
        reference: reference.origins({peak.value for peak in peaks if peak.reference is reference})
        for reference in {peak.reference for peak in peaks}
    }
    first = sorted((p for p in peaks if p.value in origins[p.reference]), key=lambda peak: np.isinf(peak.size)) or peaks
    named = [f"{peak.reference.writer_of(peak.value)}, which reaches {peak.size:.3g}" for peak in first[:_MOST_NAMED]]
    return "; ".join(named + [f"and {len(first) - _MOST_NAMED} more"] * (len(first) > _MOST_NAMED))


class _NoisyRuns:
    def __init__(self, model: ReferenceModel, taken: Sequence[_Taken]) -> None:
        self._model, self._taken = model, taken
        self._large = frozenset(peak.value for each in taken for peak in each.peaks)
        runs = self._runs(Noise(Rounding.NONE), 1) if model.traits.clamps else (each.outputs for each in taken)
        self._unrounded = list(runs)

    def _runs(self, added: Noise, draws: int) -> Iterator[Arrays]:
        """Yields the outputs of each draw of the first sample, then those of the second, and so on."""
        inputs = (each.sample.inputs for each in self._taken for _ in range(draws))
        runs = [partial(self._model, each, added, draw) for draw, each in enumerate(inputs)]
        return cores.results(runs, self._model.traits.size, "noisy runs")

    def allowed(self, rounding: Rounding) -> list[Arrays]:
        """Returns each sample's tolerances. They are empty for an optional sample that rounding turns into NaN."""
        traits, single = self._model.traits, rounding is Rounding.SINGLE
        margin = _SUMMING if single else 1
        error, smallest = (_SINGLE_ERROR, _SMALLEST_SINGLE) if single else (_HALF_ERROR, _SMALLEST_HALF)
        draws = next(count for size, count in _DRAWS.items() if traits.size <= size)
        floors = list(self._spread(Noise(rounding, 0, self._large), draws, largest=False))
        shaken = list(self._spread(Noise(rounding, margin * _SHAKE), _SHAKES[traits.jumps], largest=True))
        held = [at for at, floor in enumerate(floors) if floor is not None]
        allowed: list[Arrays] = [{} for _ in floors]
        for name in self._taken[0].outputs if held else ():
            exact = np.stack([self._taken[at].outputs[name] for at in held])
            if exact.dtype.kind == "f":
                own = np.stack([(floors[at] or {})[name] for at in held])
                # A float32 state changes by less in a frame than float16 could round away.
                least = _SINGLE_ERROR * _SUMMING / margin if name in traits.wide_states else error
                bounds = FLOORS * np.maximum(margin * np.maximum(_pooled(own), least * np.abs(exact)), smallest)
            else:
                bounds = np.zeros(exact.shape, np.uint8)
            if any(shaken):
                jumps = np.stack([(shaken[at] or floors[at] or {})[name] for at in held])
                if traits.jumps is Jumps.STEPS:  # one value that is quantised differently can change many others
                    rounded = _CLEARLY * FLOORS * margin * error * np.abs(exact.astype(np.float32))
                    jumps = np.maximum(_with_whole_rows(jumps, jumps > rounded), np.median(jumps, axis=0))
                bounds = np.maximum(bounds, _PAST_THE_SHAKE * jumps)
            for at, bound in zip(held, bounds, strict=True):
                allowed[at][name] = np.asarray(bound, np.float32 if bound.any() else np.uint8)
        return allowed

    def _spread(self, added: Noise, draws: int, largest: bool) -> Iterator[Arrays | None]:
        """Yields each sample's errors: the largest for each value, or their root mean square.

        None means that some were not finite.
        """
        runs = self._runs(added, draws)
        for taken, unrounded in zip(self._taken, self._unrounded, strict=True):
            exact = taken.outputs if added.shake else unrounded
            judged = [name for name, each in exact.items() if largest or each.dtype.kind == "f"]
            totals, finite = {name: np.zeros(each.shape, np.float32) for name, each in exact.items() if draws}, True
            for outputs in islice(runs, draws):
                for name in judged:
                    if not np.array_equal(outputs[name], exact[name]):
                        error = np.abs(outputs[name].astype(np.float64) - exact[name])
                        finite &= bool(np.isfinite(error).all())
                        error = np.nan_to_num(error, posinf=0)  # an infinity must not widen a tolerance
                        join = np.maximum if largest else np.hypot
                        totals[name] = join(totals[name], error if largest else error / draws**0.5).astype(np.float32)
            yield totals if finite or not taken.sample.optional else None


def _with_whole_rows(jumps: Array, has_jumped: Array) -> Array:
    """Where over a quarter of a row jumped, its other values get the row's least jump.

    Such a row hangs on several ties, which can fall in more ways than the shaken runs try. Its other values moved too,
    and the last quantiser hid that only because they happened to stay within their steps.
    """
    if jumps.ndim == 1:  # the first axis is that of the samples
        return jumps
    least = np.min(jumps, axis=-1, keepdims=True, initial=np.inf, where=has_jumped)
    is_upset = 4 * has_jumped.sum(axis=-1, keepdims=True) > jumps.shape[-1]
    return np.asarray(np.maximum(jumps, np.where(is_upset, least, 0)))


def _pooled(own: Array) -> Array:
    """Raises each value's floor to its usual one, since one sample's few runs may all err little by chance.

    Some samples are noisier throughout, as a flat picture or large inputs are. They do not raise the others' floors.
    """
    rows = own.reshape(len(own), own[0].size).astype(np.float64)
    usual = np.median(rows, axis=0)
    noisy = usual > 0
    levels = np.maximum(1, np.median(rows[:, noisy] / usual[noisy], axis=1, keepdims=True)) if noisy.any() else 1
    pooled = np.sqrt(np.mean(np.square(rows / levels), axis=0))
    return np.asarray(np.maximum(rows, levels * pooled).reshape(own.shape))
