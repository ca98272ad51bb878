"""Compares a unit's outputs with the reference's, value by value, both in a build and on a cross-build's device."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..errors import WrongValues
from ..format.interface import Interface
from ..format.quantities import REST, Quantity, SliceError, quantity
from ..run.samples import Array

Sliced = Mapping[str, Interface]  # for each output, the component whose slices divide it


@dataclass(frozen=True)
class Case:
    """One call. `expected` may also name an argument that the call updates in place."""

    arguments: Mapping[str, Array]
    expected: Mapping[str, Array]
    allowed: Mapping[str, Array]  # how far each value may be off
    label: str = "an input from its build"
    advice: str = ""  # ends the message of a failure


class ParityError(WrongValues):
    """`output` and `index` locate the value that is furthest out of its tolerance."""

    def __init__(self, text: str, inputs: Mapping[str, Array], output: str, index: int) -> None:
        super().__init__(text)
        self.inputs, self.output, self.index = dict(inputs), output, index


def compare_cases(
    sliced: Sliced, actual: Iterable[Mapping[str, Array]], cases: Iterable[Case]
) -> dict[str, SliceError]:
    """Returns the errors by slice. Raises for the value that is furthest out of its tolerance."""
    errors: dict[str, SliceError] = {}
    failures: list[tuple[float, str, ParityError]] = []
    for outputs, case in zip(actual, cases, strict=True):
        for output, allowed in case.allowed.items():
            ours, theirs, bounds = (each.reshape(-1) for each in (outputs[output], case.expected[output], allowed))
            if len(wrong := np.flatnonzero(~np.isfinite(ours))):
                text = f"finite: {len(wrong)} values of {output} are NaN or infinite, with {case.label}{case.advice}"
                raise ParityError(text, case.arguments, output, int(wrong[0]))
            difference = np.abs(ours.astype(np.float64) - theirs)
            shares = difference / np.maximum(bounds, np.float64(1e-200))
            for name, places in slices_of(output, interface := sliced.get(output), ours.size):
                before, at = errors.get(name, SliceError(0, -1)), int(places[shares[places].argmax()])
                largest, share = max(before.error, float(difference[places].max())), float(shares[at])
                value = quantity(interface, interface.main_output, at) if interface else Quantity(f"{output}[{at}]")
                words = f"{value} is off by {value.amount(difference[at])}"
                errors[name] = (
                    SliceError(largest, share, words) if share > before.share else replace(before, error=largest)
                )
                if not share <= 1:  # so that a NaN in the reference fails too
                    text = (
                        f"parity: {words}, and its tolerance is {value.amount(bounds[at])}. With {case.label}, "
                        f"{output if name.startswith(f'{output}/') else 'the unit'} gives {ours[at]:.9g}, "
                        f"and onnxruntime {theirs[at]:.9g}{case.advice}"
                    )
                    failures.append((share, name, ParityError(text, case.arguments, output, at)))
    if not failures:
        return errors
    failures.sort(key=lambda each: -each[0])
    worst, (_, *others) = failures[0][2], dict.fromkeys(name for _, name, _ in failures)
    also = f". Also out: {', '.join(others)}" if others else ""
    raise ParityError(f"{worst}{also}", worst.inputs, worst.output, worst.index)


def slices_of(output: str, interface: Interface | None, size: int) -> Iterator[tuple[str, Array]]:
    """The indices in each slice, and those that no slice covers. A fused model's outputs are named by component."""
    places, rest = np.arange(size), np.ones(size, bool)
    prefix = f"{output}/" if interface and output != interface.main_output else ""
    whole = interface.main_output if interface else output
    for name, span in interface.spans().items() if interface else ():
        rest[span] = False
        yield prefix + name, places[span]
    if rest.any():
        yield prefix + (whole if rest.all() else REST + whole), places[rest]
