"""Runs the reference's samples through a unit, and chooses the tolerance by which its outputs are judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from modelkiln_runtime.check.parity import Case, Sliced, compare_cases, slices_of
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.quantities import SliceError
from modelkiln_runtime.format.toolchain import Toolchain
from stages.protocol.validate import OwnTolerance
from stages.reference.expected import DECLARED, HALF, Arrays, Expectations, Expected

Run = Callable[[Arrays], Arrays]
_HALF_SETTINGS = ("FLOAT16", "ALLOW_TF32")  # TF32 has float16's digits


@dataclass(frozen=True)
class ParityTolerance:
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
        """Returns the samples that count in this precision.

        Large inputs may overflow in one precision and not in the other.
        """
        return [sample for sample in samples if self.precision in sample.allowed]

    def allowed(self, sample: Expected) -> Arrays:
        allowed = dict(sample.allowed[self.precision])
        for name, output in sample.outputs.items() if self.overrides else ():
            if output.dtype.kind == "f":
                absolute = allowed[name] if self.atol is None else self.atol
                allowed[name] = np.asarray(absolute + (self.rtol or 0) * np.abs(output), np.float32)
        return allowed


def check(run: Run, sliced: Sliced, expectations: Expectations, tolerance: ParityTolerance) -> dict[str, SliceError]:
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
    sliced: Sliced, actual: Sequence[Arrays], samples: Sequence[Expected], tolerance: ParityTolerance
) -> dict[str, SliceError]:
    cases = (
        Case(each.inputs, each.outputs, tolerance.allowed(each), each.label, _advice(each, tolerance))
        for each in samples
    )
    return compare_cases(sliced, actual, cases)


def _advice(sample: Expected, tolerance: ParityTolerance) -> str:
    if where := sample.overflows.get(tolerance.precision):
        return f". With that input float16 overflows in {where}: export the model with smaller values there"
    return ". If the model never gets such inputs, say so with `input_ranges`" * sample.optional


def too_noisy(sliced: Sliced, samples: Sequence[Expected], tolerance: ParityTolerance) -> list[str]:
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
        for name, places in slices_of(output, sliced.get(output), scores.size)
        if np.mean(scores[places] == 1) > 0.5
    ]
