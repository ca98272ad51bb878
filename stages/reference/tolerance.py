"""A tolerance for each output value, from the error that rounding causes in that very value: its noise floor."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run.samples import Array
from stages.reference.expected import DECLARED, HALF, Arrays, Expected
from stages.reference.inputs import Sample
from stages.reference.network import Noise, Traits
from stages.reference.noise import Jumps, Rounding

FLOORS = 20  # a value may be off by this many times its noise floor
# A float32 sum is rounded at every term, in an order of the compiler's choosing. A float16 sum is kept in float32.
_SUMMING = 8
_HALF_ERROR, _SINGLE_ERROR = 0.43 * 2.0**-11, 0.43 * 2.0**-24  # the mean relative error of one rounding
_SMALLEST_HALF, _SMALLEST_SINGLE = 2.0**-25, 2.0**-126  # many devices take a subnormal float32 for 0
_SHAKE, _PAST_THE_SHAKE = 8, 1.25
_SHAKES = {Jumps.NONE: 0, Jumps.CHOICES: 32, Jumps.STEPS: 32}
_FEWEST_POOLED = 6  # noise floors are pooled over at least this many samples
_DRAWS = {1 << 19: 16, 1 << 21: 6, 1 << 27: 4, 1 << 62: 3}  # noisy runs for each sample, by the model's size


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

    Noise floors are pooled, so give it six samples or more. An optional sample that the model cannot take is left out.
    """
    taken = [(sample, outputs) for sample in samples if (outputs := _exact(model, sample)) is not None]
    runs, traits = _NoisyRuns(model, taken), model.traits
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
    return [
        Expected(
            sample.label,
            sample.inputs,
            outputs,
            {precision: each for precision in precisions if (each := allowed[precision][at])},
            sample.optional,
        )
        for at, (sample, outputs) in enumerate(taken)
    ]


def expect_of_few(model: ReferenceModel, samples: list[Sample]) -> list[Expected]:
    """Does what `expect` does, but repeats the samples until there are enough to pool. None may be optional."""
    return expect(model, samples * -(-_FEWEST_POOLED // len(samples)))[: len(samples)]


def _exact(model: ReferenceModel, sample: Sample) -> Arrays | None:
    try:
        outputs = model(sample.inputs)
        for name, output in outputs.items():
            if not np.isfinite(output).all():
                raise NotFinite(sample, name)
    except KilnError:
        if sample.optional:
            return None
        raise
    return outputs


class _NoisyRuns:
    def __init__(self, model: ReferenceModel, taken: Sequence[tuple[Sample, Arrays]]) -> None:
        self._model, self._taken = model, taken
        unrounded = Noise(Rounding.NONE)
        self._unrounded = [model(sample.inputs, unrounded) if model.traits.clamps else exact for sample, exact in taken]

    def allowed(self, rounding: Rounding) -> list[Arrays]:
        """Returns each sample's tolerances. They are empty for an optional sample that overflows."""
        traits, single = self._model.traits, rounding is Rounding.SINGLE
        margin = _SUMMING if single else 1
        error, smallest = (_SINGLE_ERROR, _SMALLEST_SINGLE) if single else (_HALF_ERROR, _SMALLEST_HALF)
        draws = next(count for size, count in _DRAWS.items() if traits.size <= size)
        floors = list(self._spread(Noise(rounding), draws, largest=False))
        shaken = list(self._spread(Noise(rounding, margin * _SHAKE), _SHAKES[traits.jumps], largest=True))
        held = [at for at, floor in enumerate(floors) if floor is not None]
        allowed: list[Arrays] = [{} for _ in floors]
        for name in self._taken[0][1] if held else ():
            exact = np.stack([self._taken[at][1][name] for at in held])
            if exact.dtype.kind == "f":
                own = np.stack([(floors[at] or {})[name] for at in held])
                bounds = FLOORS * np.maximum(margin * np.maximum(_pooled(own), error * np.abs(exact)), smallest)
            else:
                bounds = np.zeros(exact.shape, np.uint8)
            if any(shaken):
                jumps = np.stack([(shaken[at] or floors[at] or {})[name] for at in held])
                if traits.jumps is Jumps.STEPS:  # one value that is quantised differently can change many others
                    jumps = np.maximum(jumps, np.median(jumps, axis=0))
                bounds = np.maximum(bounds, _PAST_THE_SHAKE * jumps)
            for at, bound in zip(held, bounds, strict=True):
                allowed[at][name] = np.asarray(bound, np.float32 if bound.any() else np.uint8)
        return allowed

    def _spread(self, added: Noise, draws: int, largest: bool) -> Iterator[Arrays | None]:
        """Yields each sample's errors: the largest for each value, or their root mean square.

        None means an overflow.
        """
        for number, (sample, true) in enumerate(self._taken):
            exact = true if added.shake else self._unrounded[number]
            judged = [name for name, each in exact.items() if largest or each.dtype.kind == "f"]
            totals, finite = {name: np.zeros(each.shape, np.float32) for name, each in exact.items() if draws}, True
            for draw in range(draws):
                outputs = self._model(sample.inputs, added, number * draws + draw)
                for name in judged:
                    if not np.array_equal(outputs[name], exact[name]):
                        error = np.abs(outputs[name].astype(np.float64) - exact[name])
                        finite &= bool(np.isfinite(error).all())
                        error = np.nan_to_num(error, posinf=0)  # an overflow must not widen a tolerance
                        join = np.maximum if largest else np.hypot
                        totals[name] = join(totals[name], error if largest else error / draws**0.5).astype(np.float32)
            yield totals if finite or not sample.optional else None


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
