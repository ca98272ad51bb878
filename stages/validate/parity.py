"""Runs the reference's samples through a unit, and chooses the tolerance by which its outputs are judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from modelkiln_runtime.check.parity import Case, Sliced, compare_cases, slices_of
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.manifest import SPARES_CONTROLS
from modelkiln_runtime.format.quantities import SliceError, controls_in, is_control
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run.samples import Array
from stages.protocol.validate import Margins, OwnTolerance
from stages.reference.expected import DECLARED, HALF, Arrays, Expectations, Expected
from stages.reference.inputs import ZEROS

Run = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class ParityTolerance:
    """The reference's tolerances in the target's precision, as the model's own entry changes them."""

    precision: str = DECLARED
    own: OwnTolerance = field(default_factory=OwnTolerance)
    sliced: dict[str, Interface] = field(default_factory=dict)
    half_range: bool = False  # the target may hold any value in float16, whatever the file declares

    @classmethod
    def of(cls, tools: Toolchain, own: OwnTolerance, sliced: Sliced) -> Self:
        half, tf32 = (tools.env.get(setting, "0") not in ("", "0") for setting in ("FLOAT16", "ALLOW_TF32"))
        rounds = half or tf32  # TF32 has float16's digits, and float32's range
        usual_rtol = 0.03 if rounds or any(interface.half for interface in sliced.values()) else 0.01

        def filled(given: Margins) -> Margins:
            return replace(given, rtol=usual_rtol) if given.atol is not None and given.rtol is None else given

        own = replace(own, whole=filled(own.whole), slices={name: filled(each) for name, each in own.slices.items()})
        return cls(HALF if rounds else DECLARED, own, dict(sliced), half)

    @property
    def overrides(self) -> dict[str, float]:
        """The model's own tolerance, as the manifest shows it."""
        own = self.own
        named = {"": own.whole} | {f"{name}.": each for name, each in own.slices.items()}
        shown = {prefix + key: value for prefix, each in named.items() for key, value in vars(each).items()}
        shown[SPARES_CONTROLS] = 1 if own.driving and own.whole != Margins() else None
        return {key: value for key, value in shown.items() if value is not None}

    def judged(self, samples: Sequence[Expected]) -> list[Expected]:
        """Returns the samples that count in this precision.

        Large inputs may overflow in one precision and not in the other.
        """
        return [sample for sample in samples if self.precision in sample.allowed]

    def allowed(self, sample: Expected) -> Arrays:
        allowed = dict(sample.allowed[self.precision])
        for output, values in sample.outputs.items() if self.overrides else ():
            if values.dtype.kind == "f":
                bounds, sizes = allowed[output].astype(np.float32).reshape(-1), np.abs(values).reshape(-1)
                for name, places in slices_of(output, self.sliced.get(output), values.size):
                    bounds[places] = self._changed(name, bounds[places], sizes[places])
                allowed[output] = bounds.reshape(values.shape)
        return allowed

    def _changed(self, name: str, bounds: Array, sizes: Array) -> Array:
        by_slice = self.own.slices.get(name) or self.own.slices.get(name.rpartition("/")[2])
        margins = by_slice or self.own.whole
        changed: Array = (bounds if margins.atol is None else margins.atol) + (margins.rtol or 0) * sizes
        return np.minimum(bounds, changed) if self.own.driving and is_control(name) and not by_slice else changed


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
    return compare_cases(sliced, actual, cases_of(samples, replace(tolerance, sliced=dict(sliced))))


def cases_of(samples: Sequence[Expected], tolerance: ParityTolerance) -> list[Case]:
    _refuse_overflow(samples, tolerance)
    return [
        Case(each.inputs, each.outputs, tolerance.allowed(each), each.label, _advice(each, tolerance))
        for each in samples
    ]


def _refuse_overflow(samples: Sequence[Expected], tolerance: ParityTolerance) -> None:
    """The unit's outputs cannot clear a driving model: a kernel here may keep in float32 what the car's does not."""
    if not tolerance.own.driving or (tolerance.own.widened and not tolerance.half_range):
        return
    for sample in (each for each in samples if not each.optional):
        if where := sample.unmended.get(HALF if tolerance.half_range else DECLARED):
            raise KilnError(
                f"overflow: with {sample.label}, float16 overflows in {where}. A device may then steer by wrong "
                "values: export the model with smaller values there"
            )


def _advice(sample: Expected, tolerance: ParityTolerance) -> str:
    if where := sample.overflows.get(tolerance.precision):
        return f". With that input float16 overflows in {where}: export the model with smaller values there"
    if tolerance.precision == HALF and not tolerance.half_range:
        return ". The target's ALLOW_TF32 rounds to float16's digits: try it without that"
    return ". If the model never gets such inputs, say so with `input_ranges`" * (
        sample.optional and bool(sample.inputs) and (sample.label != ZEROS or not tolerance.own.driving)
    )


def too_noisy(sliced: Sliced, samples: Sequence[Expected], tolerance: ParityTolerance) -> list[str]:
    """The slices that parity can say little about, since most of their values may always be off by half their size.

    A control is only a small part of its slice, so it is named by itself if most of its values could as well be zero.
    """
    least: Arrays = {}  # each value's smallest tolerance, as a share of its size; NaN if it is always zero
    for sample in samples:
        for output, allowed in tolerance.allowed(sample).items():
            size = np.abs(sample.outputs[output].astype(np.float64))
            shares = np.where(allowed == 0, 0, allowed / np.where(size > 0, size, np.nan)).reshape(-1)
            least[output] = np.fmin(least.get(output, shares), shares)
    names = []
    for output, shares in least.items():
        for name, places in slices_of(output, sliced.get(output), shares.size):
            if np.mean(shares[places] > 0.5) > 0.5:
                names.append(name)
            elif tolerance.own.driving:
                controls = controls_in(name.rpartition("/")[2], len(places))
                names += [f"{name} ({what})" for what, at in controls.items() if np.mean(shares[places[at]] > 1) > 0.5]
    return names
