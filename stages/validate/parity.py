"""Holds a unit's outputs against the reference's, value by value."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from modelkiln_runtime.check.expected import value_named
from modelkiln_runtime.errors import KilnError, WrongValues
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run.samples import Array
from stages.protocol.validate import OwnTolerance, SliceError
from stages.reference.expected import DECLARED, HALF, Arrays, Expectations, Expected

Run = Callable[[Arrays], Arrays]
Sliced = Mapping[str, Interface]  # by output, the component whose slices cut it
_HALF_SETTINGS = ("FLOAT16", "ALLOW_TF32")  # TF32 has float16's digits


class ParityError(WrongValues):
    def __init__(self, text: str, inputs: Arrays, output: str, index: int) -> None:
        super().__init__(text)
        self.inputs, self.output, self.index = inputs, output, index  # of the value that is furthest out


@dataclass(frozen=True)
class Tolerance:
    """A value may be off by what the reference allows it, plus `rtol` of its size. `atol` replaces the former."""

    precision: str = DECLARED
    atol: float | None = None
    rtol: float | None = None

    @classmethod
    def of(cls, tools: Toolchain, own: OwnTolerance, half: bool) -> Self:
        """`half` says whether the model's own files use float16."""
        rounds = any(tools.env.get(setting, "0") not in ("", "0") for setting in _HALF_SETTINGS)
        usual_rtol = None if own.atol is None else 0.03 if half or rounds else 0.01
        return cls(HALF if rounds else DECLARED, own.atol, usual_rtol if own.rtol is None else own.rtol)

    @property
    def overrides(self) -> dict[str, float]:
        return {name: value for name, value in (("atol", self.atol), ("rtol", self.rtol)) if value is not None}

    def judged(self, samples: Sequence[Expected]) -> list[Expected]:
        """Large inputs may overflow in one precision and not in the other."""
        return [sample for sample in samples if self.precision in sample.allowed]

    def allowed(self, sample: Expected) -> Arrays:
        allowed = dict(sample.allowed[self.precision])
        for name, output in sample.outputs.items() if self.overrides else ():
            if output.dtype.kind == "f":
                absolute = allowed[name] if self.atol is None else self.atol
                allowed[name] = np.asarray(absolute + (self.rtol or 0) * np.abs(output), np.float32)
        return allowed


def check(run: Run, sliced: Sliced, expectations: Expectations, tolerance: Tolerance) -> dict[str, SliceError]:
    """Runs every sample, and then each change that the reference responds to."""
    samples = tolerance.judged(expectations.samples)
    actual = [run(sample.inputs) for sample in samples]
    errors = compare(sliced, actual, samples, tolerance)
    for response in expectations.responses:
        if moved := response.moved.get(tolerance.precision):
            outputs = run(samples[0].inputs | response.changed)
            if still := [name for name in moved if np.array_equal(outputs[name], actual[0][name])]:
                raise KilnError(
                    f"responds: {still[0]} stays the same when {response.label} changes, and the reference's does not"
                )
    return errors


def compare(
    sliced: Sliced, actual: Sequence[Arrays], samples: Sequence[Expected], tolerance: Tolerance
) -> dict[str, SliceError]:
    """Returns the errors by slice. Raises for the value that is furthest out of its tolerance."""
    errors: dict[str, SliceError] = {}
    failures: list[tuple[float, str, ParityError]] = []
    for outputs, sample in zip(actual, samples, strict=True):
        for output, allowed in tolerance.allowed(sample).items():
            ours, theirs, bounds = (each.reshape(-1) for each in (outputs[output], sample.outputs[output], allowed))
            _check_finite(output, ours, sample)
            difference = np.abs(ours.astype(np.float64) - theirs)
            shares = difference / np.maximum(bounds, np.float64(1e-200))
            for name, places in _slices(output, sliced.get(output), ours.size):
                before, at = errors.get(name, SliceError(0, -1)), int(places[shares[places].argmax()])
                largest, share = max(before.error, float(difference[places].max())), float(shares[at])
                value = value_named(sliced, output, at)
                words = f"{value} is off by {value.amount(difference[at])}"
                errors[name] = (
                    SliceError(largest, share, words) if share > before.share else replace(before, error=largest)
                )
                if share > 1:
                    text = (
                        f"parity: {words}, and its tolerance is {value.amount(bounds[at])}. With {sample.label}, "
                        f"{output if name.startswith(f'{output}/') else 'the unit'} gives {ours[at]:.9g}, "
                        f"and onnxruntime {theirs[at]:.9g}{_advice(sample)}"
                    )
                    failures.append((share, name, ParityError(text, sample.inputs, output, at)))
    if failures:
        failures.sort(key=lambda each: -each[0])
        worst, (_, *others) = failures[0][2], dict.fromkeys(name for _, name, _ in failures)
        raise (
            ParityError(f"{worst}. Also out: {', '.join(others)}", worst.inputs, worst.output, worst.index)
            if others
            else worst
        )
    return errors


def too_noisy(sliced: Sliced, samples: Sequence[Expected], tolerance: Tolerance) -> list[str]:
    """The slices that parity can say little about, since most of their values may always be off by half their size."""
    held: Arrays = {}
    for sample in samples:
        for output, allowed in tolerance.allowed(sample).items():
            size = np.abs(sample.outputs[output].astype(np.float32))
            score = np.where(allowed <= size / 2, 2, size > 0).astype(np.uint8).reshape(-1)  # 0 while it is only zero
            held[output] = np.maximum(held.get(output, score), score)
    return [
        name
        for output, scores in held.items()
        for name, places in _slices(output, sliced.get(output), scores.size)
        if np.mean(scores[places] == 1) > 0.5
    ]


def _check_finite(output: str, values: Array, sample: Expected) -> None:
    if len(wrong := np.flatnonzero(~np.isfinite(values))):
        text = f"finite: {len(wrong)} values of {output} are NaN or infinite, with {sample.label}{_advice(sample)}"
        raise ParityError(text, sample.inputs, output, int(wrong[0]))


def _advice(sample: Expected) -> str:
    return ". If the model never gets such inputs, say so with `input_ranges`" * sample.optional


def _slices(output: str, interface: Interface | None, size: int) -> Iterator[tuple[str, Array]]:
    """The places of each slice, and of whatever no slice covers. A fused step's outputs are named by component."""
    places, rest = np.arange(size), np.ones(size, bool)
    prefix = f"{output}/" if interface and output != interface.main_output else ""
    whole = interface.main_output if interface else output
    for name, span in interface.spans().items() if interface else ():
        rest[span] = False
        yield prefix + name, places[span]
    if rest.any():
        yield prefix + (whole if rest.all() else f"the rest of {whole}"), places[rest]
