"""Turns a network's flat output into named arrays, batch dimension first."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ..format.families import in_merge_order
from ..format.interface import Interface
from ..format.quantities import DISTRIBUTIONS, MIXTURES
from .samples import Array

Parsed = dict[str, Array]
Reader = Callable[[str, Array], Parsed]
_ZERO, _MAX_LOG_STD = (np.array(value, np.float32) for value in (0, 11))  # NumPy takes longer over Python's numbers

_SOFTMAXES: dict[str, tuple[int, ...]] = {"desire_state": (8,), "desire_pred": (4, 8)}
_SIGMOIDS = ("meta", "lane_lines_prob", "lead_prob", "wheel_on_right")


class OutputParser:
    """Works out once how each slice is read. One with an unknown name or width comes back raw."""

    def __init__(self, interfaces: Mapping[str, Interface]) -> None:
        self._slices: dict[str, list[tuple[str, slice, Reader]]] = {}
        for component in in_merge_order(interfaces):
            interface = interfaces[component]
            unsliced = interface.main_output if len(interfaces) == 1 else f"{component}_{interface.main_output}"
            spans = interface.spans() or {unsliced: slice(0, interface.width)}
            self._slices[component] = [
                (name, span, _reader(component, name, span.stop - span.start)) for name, span in spans.items()
            ]

    def __call__(self, raw: Mapping[str, Array]) -> Parsed:
        """`raw` has the main output of some or all of the components."""
        parsed: Parsed = {}
        for component, slices in self._slices.items():
            if component in raw:
                values = raw[component].reshape(-1)
                for name, span, read in slices:
                    parsed |= read(name, values[span])
        if "planplus" in parsed and "plan" in parsed and parsed["plan"].shape == parsed["planplus"].shape:
            parsed["plan"] = parsed["plan"] + parsed["planplus"]
        return parsed


def _reader(component: str, name: str, width: int) -> Reader:
    if (name, width) in MIXTURES:
        return partial(_mixture, DISTRIBUTIONS[name], *MIXTURES[name, width])
    if name in DISTRIBUTIONS and width == 2 * math.prod(DISTRIBUTIONS[name]):
        return partial(_distribution, DISTRIBUTIONS[name])
    if name.startswith("face_descs_") and width == 12:
        return partial(_distribution, (6,))
    if name in _SOFTMAXES and width == math.prod(_SOFTMAXES[name]):
        return partial(_softmax, _SOFTMAXES[name])
    if name in _SIGMOIDS or (component == "dmonitoring" and "prob" in name):
        return _sigmoid
    return lambda name, values: {name: values[None]}


def _distribution(shape: tuple[int, ...], name: str, values: Array) -> Parsed:
    halves = values.reshape(2, 1, *shape)
    return {name: halves[0], f"{name}_stds": np.exp(np.minimum(halves[1], _MAX_LOG_STD))}


def _mixture(shape: tuple[int, ...], hypotheses: int, selections: int, name: str, values: Array) -> Parsed:
    rows = values.reshape(hypotheses, -1)
    chosen = rows[rows[:, -selections:].argmax(axis=0), :-selections]
    return _distribution(shape, name, chosen.reshape(selections, 2, -1).swapaxes(0, 1))


def _softmax(shape: tuple[int, ...], name: str, values: Array) -> Parsed:
    logits = values.reshape(1, *shape)
    weights = np.exp(logits - np.maximum.reduce(logits, -1, keepdims=True))
    return {name: weights / np.add.reduce(weights, -1, keepdims=True)}


def _sigmoid(name: str, values: Array) -> Parsed:
    return {name: np.exp(-np.logaddexp(_ZERO, -values))[None]}
