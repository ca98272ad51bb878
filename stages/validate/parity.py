"""Holds outputs against onnxruntime's, slice by slice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run.samples import Array
from stages.protocol.validate import OwnTolerance, SliceError

Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class Tolerance:
    """A value may differ by `atol + rtol * |reference|`.

    Half precision's error follows the size of the terms that were summed, not of their sum. So there, with no `atol`,
    it is `rtol` times the slice's root mean square.
    """

    rtol: float
    atol: float | None

    @classmethod
    def of(cls, interface: Interface, tools: Toolchain, own: OwnTolerance) -> "Tolerance":
        half = interface.half or tools.env.get("FLOAT16", "0") != "0"
        rtol, atol = (3e-2, None) if half else (1e-2, 1e-4)
        return cls(rtol if own.rtol is None else own.rtol, atol if own.atol is None else own.atol)

    def for_slice(self, reference: Array, whole: Array) -> tuple[float, float]:
        """`atol` and `rtol`. Integers must be equal."""
        return (self.absolute(reference, whole), self.rtol) if reference.dtype.kind == "f" else (0.0, 0.0)

    def absolute(self, reference: Array, whole: Array) -> float:
        if self.atol is not None:
            return self.atol
        # A slice of a few values may lie near zero by chance; a larger slice's scale must not excuse a smaller's error.
        floor = min(1.0, _rms(whole)) if reference.shape[1] < 16 else 0.0
        return self.rtol * max(_rms(reference), floor / 2, 1e-3)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def compare(
    interface: Interface, actual: Sequence[Outputs], expected: Sequence[Outputs], tolerance: Tolerance, label: str = ""
) -> dict[str, SliceError]:
    """Takes the outputs of several runs. Raises for the worst slice that is out of tolerance."""
    errors, failures = {}, []
    for name, ours, theirs, whole in _slices(interface, actual, expected):
        if not np.isfinite(theirs).all():
            raise KilnError(
                f"parity: onnxruntime's own {label}{name} is NaN or infinite, so the model itself is faulty"
            )
        atol, rtol = tolerance.for_slice(theirs, whole)
        difference = np.abs(ours.astype(np.float64) - theirs)
        allowed = atol + rtol * np.abs(theirs.astype(np.float64))
        shares = difference / np.maximum(allowed, 1e-30)
        worst = np.unravel_index(shares.argmax(), shares.shape)
        errors[label + name] = SliceError(float(difference.max()), float(shares[worst]))
        if not shares[worst] <= 1:
            text = (
                f"parity: {label}{name}[{worst[1]}] is {ours[worst]:.6g}, and onnxruntime gives {theirs[worst]:.6g}: "
                f"an error of {difference[worst]:.3g} against a tolerance of {allowed[worst]:.3g} "
                f"(atol {atol:.3g}, rtol {rtol:.3g})"
            )
            failures.append((shares[worst], text, name))
    if failures:
        (_, text, _), *others = sorted(failures, reverse=True)
        raise KilnError(text + (f"; also out: {', '.join(name for *_, name in others)}" if others else ""))
    return errors


def allowed_errors(interface: Interface, expected: Sequence[Outputs], tolerance: Tolerance) -> list[dict[str, Array]]:
    """For each run, how far `compare` lets each value be off."""
    allowed = {name: np.zeros((len(expected), array.size), np.float32) for name, array in expected[0].items()}
    for output, bounds in allowed.items():
        positions = [{output: np.arange(bounds.shape[1])}] * len(expected)
        for _, places, theirs, whole in _slices(interface, positions, expected):
            atol, rtol = tolerance.for_slice(theirs, whole)
            bounds[:, places[0]] = atol + rtol * np.abs(theirs.astype(np.float64))
    return [{name: bounds[run] for name, bounds in allowed.items()} for run in range(len(expected))]


def allowed_in_place(state: Array, rtol: float) -> Array:
    """For a queue or a state, which has no slices."""
    if state.dtype.kind != "f":
        return np.zeros_like(state)
    return np.asarray(rtol * (np.abs(state) + _rms(state)))


def _slices(
    interface: Interface, actual: Sequence[Outputs], expected: Sequence[Outputs]
) -> Iterator[tuple[str, Array, Array, Array]]:
    """Each slice, and whatever no slice covers, with a row per run."""
    for output in actual[0]:
        ours, theirs = (np.stack([run[output].reshape(-1) for run in runs]) for runs in (actual, expected))
        if theirs.dtype.kind == "f":
            theirs = theirs.astype(np.float64)
        rest = np.ones(theirs.shape[1], bool)
        for name, span in interface.spans().items() if output == interface.main_output else ():
            rest[span] = False
            yield name, ours[:, span], theirs[:, span], theirs
        if rest.any():
            yield output if rest.all() else f"the rest of {output}", ours[:, rest], theirs[:, rest], theirs
