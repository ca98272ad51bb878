"""Finds samples on both sides of each threshold in a driving model, such as a speed limit or a timer's end.

A fault in a branch that no sample takes would pass parity. So each number that a car or a state supplies is moved
through its range until a comparison turns. One that only pictures can turn is left to the usual samples.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice, pairwise, product

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from modelkiln_runtime.errors import KilnError
from stages.onnx_io import onnx_graph
from stages.onnx_io.shape_analysis import varying_values
from stages.reference.expected import Arrays
from stages.reference.inputs import Dial, Inputs, Sample
from stages.reference.network import Reference
from stages.reference.rewriting import NodeRewriter

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LOGIC = ("And", "Or", "Xor")
MOST_COMPARED = 64  # a comparison of more is a mask or an activation, and takes both sides in any sample
_GRID = 17  # the points of a range that are tried first
_NEAR = 0.02  # a sample lies about this share off a threshold, which is too far for rounding to cross
_MOST_EDGES, _MOST_PAIRS = 16, 8  # samples in which one number is moved; those that need a second condition too
_MOST_WORK = 1 << 32  # the runs, times the weights that each of them reads

Outcomes = set[tuple[str, int, bool]]  # a condition, the place of one of its values, and that value


class Branches:
    """Runs the part of a network that leads to its conditions."""

    def __init__(self, reference: Reference, fed: Callable[[Arrays], Arrays] = dict) -> None:
        """`fed` turns a sample into the network's own inputs."""
        self._reference, self._fed, self._taken = reference, fed, Outcomes()
        self._conditions = [node.output[0] for node in reference.graph.node if self._is_condition(node)]
        varying = varying_values(reference.graph) if self._conditions else set()
        self._conditions = [name for name in self._conditions if name in varying]
        self._differences: list[str] = []  # between the sides of each comparison
        self._read: set[str] = set()
        self._constants: set[float] = set()
        self._runs_left = 0
        if self._conditions:
            self._run = reference.altered(self._instrument)

    def _is_condition(self, node: NodeProto) -> bool:
        result = self._reference.declared.get(node.output[0]) if node.op_type in (*COMPARISONS, *_LOGIC) else None
        return result is not None and math.prod(side or 1 for side in result.shape) <= MOST_COMPARED

    def _instrument(self, graph: GraphProto, floats: set[str]) -> None:
        writer, needed = NodeRewriter(graph, "branches"), []
        self._read.update(self._conditions)
        for node in reversed(writer.nodes):
            if self._read.intersection(node.output):
                self._read.update(onnx_graph.reads(node))
                needed.append(node)
        for node in reversed(needed):
            writer.keep(node)
            if node.output[0] in self._conditions and node.op_type in COMPARISONS:
                sides = (writer.add("Cast", side, to=TensorProto.DOUBLE) for side in node.input)
                self._differences.append(writer.add("Sub", *sides))
        del graph.output[:]
        graph.output.extend(helper.make_empty_tensor_value_info(x) for x in (*self._conditions, *self._differences))
        held = [each for each in graph.initializer if each.name in self._read]
        held += [each.t for node in needed for each in node.attribute if each.HasField("t")]
        scalars = (each for each in held if math.prod(each.dims) == 1 and not each.external_data)
        self._constants.update(float(numpy_helper.to_array(each).item()) for each in scalars)
        self._runs_left = _MOST_WORK // max(1 << 20, sum(math.prod(each.dims) for each in held))

    def samples(self, inputs: Inputs, drawn: list[Sample]) -> list[Sample]:
        """Returns samples to add to those that were drawn."""
        if not self._conditions:
            return []
        bases = [(each, self._fed(each.inputs)) for each in drawn]
        for _, fed in bases:
            self._taken |= self._outcomes(fed)
        dials = [each for each in inputs.dials() if each.name in self._read]
        edges = list(islice(_in_turn(self._edges(inputs, dial, bases[0][1]) for dial in dials), _MOST_EDGES))

        def moved(base: tuple[Sample, Arrays], edge: tuple[Dial, float]) -> tuple[Sample, Arrays]:
            (sample, fed), (dial, value) = base, edge
            changed = inputs.turned(dial, value, sample.inputs)
            label = f"{sample.label}, and {dial.label} at {value:.9g}"
            return Sample(label, sample.inputs | changed, optional=True), _with(fed, changed)

        found = [moved(bases[0], edge) for edge in edges]
        for _, fed in found:
            self._taken |= self._outcomes(fed)
        for base, edge in product(bases[1:] + found, edges):  # for a branch that needs two things at once
            if len(found) == len(edges) + _MOST_PAIRS or not self._one_sided() or self._runs_left <= 0:
                break
            if not (outcomes := self._outcomes((pair := moved(base, edge))[1])) <= self._taken:
                self._taken |= outcomes
                found.append(pair)
        return [sample for sample, _ in found]

    def untaken(self) -> list[str]:
        """Describes each side of a condition that neither the drawn samples nor the added ones take."""
        return [
            f"the {str(side).lower()} side of {self._reference.writer_of(name)}" for name, side in self._one_sided()
        ]

    def _one_sided(self) -> list[tuple[str, bool]]:
        sides = {(name, side) for name, _, side in self._taken}
        return [(name, not side) for name, side in sorted(sides) if (name, not side) not in sides]

    def _outcomes(self, fed: Arrays) -> Outcomes:
        self._runs_left -= 1
        with suppress(KilnError):  # the model need not take every value
            results = zip(self._conditions, self._run(fed, {}, self._conditions), strict=True)
            return {(name, place, bool(side)) for name, sides in results for place, side in enumerate(sides.flat)}
        return set()

    def _edges(self, inputs: Inputs, dial: Dial, fed: Arrays) -> Iterator[tuple[Dial, float]]:
        """Yields the values on either side of each point at which a comparison turns in a new way."""

        @cache
        def signs(value: float) -> list[float]:
            self._runs_left -= 1
            with suppress(KilnError):
                differences = self._run(_with(fed, inputs.turned(dial, value, fed)), {}, self._differences)
                return [float(sign) for each in differences for sign in np.sign(np.nan_to_num(each)).flat]
            return []

        points = [*np.linspace(dial.least, dial.most, _GRID), *self._constants]
        points += [each + step for each in self._constants for step in (-1, 1) if dial.counts]
        points = sorted({round(each) if dial.counts else each for each in points if dial.least <= each <= dial.most})
        spans, turned = list(pairwise(points))[::-1], set[tuple[int, float, float]]()
        smallest = 1 if dial.counts else _NEAR**3 * (dial.most - dial.least)
        while spans and self._runs_left > 0:
            low, high = spans.pop()
            turns = {
                (at, *two) for at, two in enumerate(zip(signs(low), signs(high), strict=False)) if two[0] != two[1]
            }
            if turns <= turned:
                continue
            if high - low > max(smallest, 0 if dial.counts else _NEAR * abs(high)):
                middle = (low + high) // 2 if dial.counts else (low + high) / 2
                spans += [(middle, high), (low, middle)]
                continue
            turned |= turns
            away = 0 if dial.counts else max(smallest, _NEAR * abs(high))
            yield from ((dial, each) for each in (low - away, high + away) if dial.least <= each <= dial.most)


def _with(fed: Arrays, changed: Arrays) -> Arrays:
    return fed | {name: value.reshape(fed[name].shape) for name, value in changed.items()}


def _in_turn(lists: Iterable[Iterable[tuple[Dial, float]]]) -> Iterator[tuple[Dial, float]]:
    """Takes from each dial's edges in turn, once each, so that no dial uses up the samples."""
    ranked = [each for edges in lists for each in enumerate(dict.fromkeys(edges))]
    return (edge for _, edge in sorted(ranked, key=lambda each: each[0]))
