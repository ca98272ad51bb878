"""Unrolls LSTM, GRU and RNN. The inputs of all steps share one product, and each step has one for its state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from stages.prepare.nodes import Input, attribute, inputs_of
from stages.prepare.normalize.loops import MOST_STEPS, item_of, stacked, stored
from stages.prepare.writer import Results, Writer

_PLAIN_ACTIVATIONS = {"Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"}  # the others take settings


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer."""

    write: Writer
    node: ir.Node
    size: int
    weights: Input  # these and the bias act on the hidden state, with `size` rows for each gate
    bias: Input
    peepholes: Input
    activations: Sequence[str]

    def gates(self, value: Input, first: int, count: int = 1, axis: int = -1) -> Input:
        return value and self.write.cut(value, axis, first * self.size, (first + count) * self.size)

    def product(self, hidden: Input, first: int, count: int) -> Input:
        """The hidden state's share in these gates."""
        operands = [self.weights, self.bias]
        if count * self.size < self.write.shape(self.weights)[0]:
            operands = [self.gates(each, first, count, 0) for each in operands]
        return stored(self.write, self.write("Gemm", hidden, *operands, transB=1))

    def activate(self, which: int, value: Input) -> Input:
        if limit := attribute(self.node, "clip"):
            value = self.write("Clip", value, self.write.like(value, -limit), self.write.like(value, limit))
        return self.write(self.activations[which], value)

    def complement(self, gate: Input) -> Input:
        return self.write("Sub", self.write.like(gate, 1), gate)


def _rnn(cell: _Cell, given: Input, states: list[Input]) -> list[Input]:
    return [cell.activate(0, cell.write("Add", given, cell.product(states[0], 0, 1)))]


def _gru(cell: _Cell, given: Input, states: list[Input]) -> list[Input]:
    write, (hidden,), resets_last = cell.write, states, attribute(cell.node, "linear_before_reset")
    own = cell.product(hidden, 0, 3 if resets_last else 2)
    update, reset = (cell.activate(0, write("Add", cell.gates(given, at), cell.gates(own, at))) for at in (0, 1))
    kept = write("Mul", reset, cell.gates(own, 2)) if resets_last else cell.product(write("Mul", reset, hidden), 2, 1)
    new = cell.activate(1, write("Add", cell.gates(given, 2), kept))
    return [write("Add", write("Mul", cell.complement(update), new), write("Mul", update, hidden))]


def _lstm(cell: _Cell, given: Input, states: list[Input]) -> list[Input]:
    """ONNX orders the gates as input, output, forget and cell."""
    write, (hidden, memory) = cell.write, states
    sums = write("Add", given, cell.product(hidden, 0, 4))

    def gate(at: int, seen: Input) -> Input:
        peeped = cell.peepholes and write("Mul", cell.gates(cell.peepholes, at), seen)
        return cell.activate(0, write("Add", cell.gates(sums, at), peeped) if peeped else cell.gates(sums, at))

    admitted = gate(0, memory)
    kept = cell.complement(admitted) if attribute(cell.node, "input_forget") else gate(2, memory)
    memory = write("Add", write("Mul", kept, memory), write("Mul", admitted, cell.activate(1, cell.gates(sums, 3))))
    return [write("Mul", gate(1, memory), write(cell.activations[2], memory)), memory]


_Step = Callable[[_Cell, Input, list[Input]], list[Input]]
# For each operator: its step, its number of states, and its default activations.
_KINDS: dict[str, tuple[_Step, int, list[str]]] = {
    "GRU": (_gru, 1, ["Sigmoid", "Tanh"]),
    "LSTM": (_lstm, 2, ["Sigmoid", "Tanh", "Tanh"]),
    "RNN": (_rnn, 1, ["Tanh"]),
}


def unroll(write: Writer, node: ir.Node) -> Results:
    batch_first, usual = attribute(node, "layout", 0), _KINDS[node.op_type][2]
    directions = write.shape(node.inputs[1])[0]
    activations = attribute(node, "activations") or usual * directions
    if write.shape(node.inputs[0])[batch_first] > MOST_STEPS or not _PLAIN_ACTIVATIONS.issuperset(activations):
        return None
    passes = [_one_way(write, node, way, activations[way * len(usual) :]) for way in range(directions)]
    sequences, *states = zip(*passes, strict=True)
    results = [stacked(write, sequences, 1 + batch_first), *(stacked(write, each, batch_first) for each in states)]
    return results[: len(node.outputs)]


def _one_way(write: Writer, node: ir.Node, way: int, activations: Sequence[str]) -> list[Input]:
    """Returns the hidden states of all steps, and then each last state."""
    sequence, *parameters, lengths, first_hidden, first_memory, peepholes = inputs_of(node, 8)
    (step, count, _), time = _KINDS[node.op_type], attribute(node, "layout", 0)

    def own(value: Input, axis: int = 0) -> Input:
        if value and write.shape(value)[axis] > 1:
            value = write.cut(value, axis, way, way + 1)
        return value and write("Squeeze", value, [axis])

    weights, state_weights, biases = map(own, parameters)
    (rows, size), shape = write.shape(state_weights), write.shape(sequence)
    bias, state_bias = (biases and write.cut(biases, 0, start, start + rows) for start in (0, rows))
    cell = _Cell(write, node, size, state_weights, state_bias, own(peepholes), activations)
    given = write("Gemm", write.reshape(sequence, [-1, shape[2]]), weights, bias, transB=1)
    given, zero = write.reshape(stored(write, given), [*shape[:2], rows]), write.like(sequence, 0)
    firsts = (own(each, time) for each in (first_hidden, first_memory)[:count])
    states: list[Input] = [each or write("Expand", zero, [shape[1 - time], size]) for each in firsts]
    outputs: list[Input] = [None] * shape[time]
    for at in range(shape[time])[:: -1 if way or attribute(node, "direction") == "reverse" else 1]:
        new = step(cell, item_of(write, given, at, time), states)
        if is_within := lengths and write("Greater", write.reshape(lengths, [-1, 1]), write.like(lengths, at)):
            new = [write("Where", is_within, *pair) for pair in zip(new, states, strict=True)]
        states = [stored(write, each) for each in new]
        outputs[at] = write("Where", is_within, states[0], zero) if is_within else states[0]
    return [stacked(write, outputs, time), *states]


RULES = dict.fromkeys(_KINDS, unroll)
