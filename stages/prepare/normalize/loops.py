"""Unrolls Loop and Scan, since a compiled model is a fixed list of kernels."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.prepare.nodes import Input, attribute, inputs_of
from stages.prepare.normalize.structure import hoist_constants, inline
from stages.prepare.writer import Results, Writer

MOST_STEPS = 1024
_MOST_JOINED = 8  # values in one kernel, which tests for each of them at every place


def stacked(write: Writer, steps: Sequence[Input], axis: int) -> Input:
    """Joins the results of the steps along a new axis."""
    parts: list[Input] = [write("Unsqueeze", each, [axis]) for each in steps]
    while len(parts) > _MOST_JOINED:
        groups = (parts[start : start + _MOST_JOINED] for start in range(0, len(parts), _MOST_JOINED))
        parts = [stored(write, write("Concat", *group, axis=axis)) for group in groups]
    return write("Concat", *parts, axis=axis)


def stored(write: Writer, value: Input) -> Input:
    """Makes a state go through memory, or else one kernel would grow with every step."""
    is_tensor = write.type(value).HasField("tensor_type")
    return write("Contiguous", value) if is_tensor and not write.is_constant(value) else value


def item_of(write: Writer, sequence: Input, step: int, axis: int) -> Input:
    """A step's share of a sequence. Once it is stored, all steps have the same kernels, which are compiled once."""
    return stored(write, write("Gather", sequence, np.int64(step), axis=axis))


def loop(write: Writer, node: ir.Node) -> Results:
    """If values decide when it ends, every step up to its count is computed, and the late ones change nothing."""
    (given, first), states, body = inputs_of(node, 2), list(node.inputs[2:]), attribute(node, "body")
    count = write.value(given).item() if given else MOST_STEPS + 1
    goes_on, gathered = first or write.operand(np.True_), list[Sequence[Input]]()
    hoist_constants(write, body)
    for step in range(count):
        is_decided = not first or write.is_constant(goes_on)
        if first and is_decided and not write.value(goes_on).item():
            break
        if step == MOST_STEPS or (not is_decided and (count > MOST_STEPS or len(node.outputs) > len(states))):
            return None
        again, *results = inline(write, body, write.operand(np.int64(step)), goes_on, *states)
        gathered.append(results[len(states) :])
        if not is_decided:
            if any(write.shape(new) != write.shape(old) for new, old in zip(results, states, strict=True)):
                return None
            again, scalar = write("And", goes_on, again), write.reshape(goes_on, [])
            results = [write("Where", scalar, new, old) for new, old in zip(results, states, strict=True)]
        goes_on, states = again, [stored(write, each) for each in results[: len(states)]]
    results = [*states, *(stacked(write, each, 0) for each in zip(*gathered, strict=True))]
    return results[: len(node.outputs)] if len(results) >= len(node.outputs) else None


def scan(write: Writer, node: ir.Node) -> Results:
    if None in node.inputs:  # opset 8 has an input for lengths, and a batch
        return None
    carried, body = len(node.inputs) - attribute(node, "num_scan_inputs"), attribute(node, "body")
    states, rows, gathered = list(node.inputs[:carried]), node.inputs[carried:], list[Sequence[Input]]()

    def ways(side: str, count: int) -> list[tuple[int, int]]:
        """For each scanned value, its axis and whether it runs backwards."""
        settings = (attribute(node, f"scan_{side}_{name}") or [0] * count for name in ("axes", "directions"))
        return list(zip(*settings, strict=True))

    read = ways("input", len(rows))
    if not 0 < (count := write.shape(rows[0])[read[0][0]]) <= MOST_STEPS:
        return None
    hoist_constants(write, body)
    for step in range(count):
        items = [
            item_of(write, each, count - 1 - step if is_backwards else step, axis)
            for each, (axis, is_backwards) in zip(rows, read, strict=True)
        ]
        results = inline(write, body, *states, *items)
        states = [stored(write, each) for each in results[:carried]]
        gathered.append(results[carried:])
    written = zip(zip(*gathered, strict=True), ways("output", len(gathered[0])), strict=True)
    return [*states, *(stacked(write, steps[:: -1 if back else 1], axis) for steps, (axis, back) in written)]


RULES = {"Loop": loop, "Scan": scan}
