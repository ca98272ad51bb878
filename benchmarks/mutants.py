"""Faults to plant. Each changes a graph, and the compiler is then handed that graph in place of the model's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.run.samples import Array

Random = np.random.Generator

_PLAN_COLUMNS, _PLAN_MEANS = 15, 495
_Y, _ACCELERATION, _YAW, _YAW_RATE = 1, 6, 11, 14
_LANE_CHANGES = [3, 4]
_MOVING_VALUES = {"Cast", "Concat", "Contiguous", "Identity", "Reshape", "Slice"}


class Mutant:
    """A model whose graph is being changed. `layout` has the slices of its main output."""

    def __init__(self, model: onnx.ModelProto, interface: Interface, layout: dict[str, slice]) -> None:
        self.graph, self.interface, self.layout = model.graph, interface, layout
        self.dtype = interface.outputs[interface.main_output].dtype

    def constant(self, values: Any, dtype: str | None = None) -> str:
        name = f"fault_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype or self.dtype), name))
        return name

    def after(self, node: NodeProto, operator: str, values: Any) -> None:
        """Has the node's result pass through one more operator."""
        result, node.output[0] = node.output[0], f"fault_in_{len(self.graph.node)}"
        added = helper.make_node(operator, [node.output[0], self.constant(values)], [result])
        self.graph.node.insert(list(self.graph.node).index(node) + 1, added)

    def change_output(self, places: Array, gain: float = 1, shift: float = 0) -> None:
        for operator, neutral, value in (("Mul", 1.0, gain), ("Add", 0.0, shift)):
            values = np.full(self.interface.width, neutral)
            values[places] = value
            last = next(node for node in self.graph.node if self.interface.main_output in node.output)
            self.after(last, operator, values.reshape(self.interface.outputs[self.interface.main_output].shape))

    def change_input(self, name: str, *chain: tuple[str, list[str]]) -> None:
        """Passes it, as floats, through operators with these further operands. "x" among them stands for the input."""
        for node in self.graph.node:
            node.input[:] = ["fault_input" if each == name else each for each in node.input]
        nodes = [helper.make_node("Cast", [name], ["x 0"], to=_code(self.dtype))]
        for number, (operator, operands) in enumerate(chain):
            others = ["x 0" if each == "x" else each for each in operands]
            nodes.append(helper.make_node(operator, [f"x {number}", *others], [f"x {number + 1}"]))
        declared = _code(self.interface.inputs[name].dtype)
        nodes.append(helper.make_node("Cast", [f"x {len(chain)}"], ["fault_input"], to=declared))
        for node in reversed(nodes):
            self.graph.node.insert(0, node)

    def ignore(self, name: str, axis: int = -1, places: Any = slice(None)) -> None:
        shape = self.interface.inputs[name].shape
        kept = np.ones(shape[axis])
        kept[places] = 0
        self.change_input(name, ("Mul", [self.constant(kept.reshape(-1, *[1] * len(shape[axis:][1:])))]))

    def plan_columns(self, *columns: int) -> Array:
        """Where the plan is a mixture, this changes every hypothesis."""
        plan = self.layout["plan"]
        starts = np.arange(plan.start, plan.stop, 2 * _PLAN_MEANS + 1)
        return np.ravel(starts[:, None, None] + np.arange(0, _PLAN_MEANS, _PLAN_COLUMNS)[:, None] + columns)


def _code(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


# The faults that a tolerance for a whole slice, and samples that were not a drive's, once let through.


def _steering_negated(mutant: Mutant) -> None:
    places = np.append(mutant.plan_columns(_YAW, _YAW_RATE), mutant.layout["desired_curvature"].start)
    mutant.change_output(places, gain=-1)


def _stuck_on_the_right(mutant: Mutant) -> None:
    mutant.change_input("traffic_convention", ("Mul", [mutant.constant([0, 0])]), ("Add", [mutant.constant([1, 0])]))


def _parameters_clamped(mutant: Mutant) -> None:
    mutant.change_input("lateral_control_params", ("Min", [mutant.constant(1)]), ("Max", [mutant.constant(-1)]))


def _white_read_as_black(mutant: Mutant) -> None:
    below_255 = ("Neg", list[str]()), ("Add", [mutant.constant(255)]), ("Min", [mutant.constant(1)])
    mutant.change_input("img", *below_255, ("Mul", ["x"]))


def _sum_of_exponentials_overflows(mutant: Mutant) -> None:
    del mutant.graph.node[:]
    chain = (("Exp", "x", "e"), ("ReduceSum", "e", "sum"), ("Log", "sum", "outputs"))
    mutant.graph.node.extend(helper.make_node(operator, [source], [result]) for operator, source, result in chain)


def _wrong_behind_a_sigmoid(mutant: Mutant) -> None:
    mutant.graph.node[0].op_type = "Softsign"


@dataclass(frozen=True)
class Known:
    label: str
    model: str
    component: str
    plant: Callable[[Mutant], None]


# Plain networks for two of them, in ONNX's own syntax.
NETWORKS = {
    "log_sum_exp": """
        g (float[1,8] x) => (float[1,1] outputs) {
            top = ReduceMax(x)  below = Sub(x, top)  sum = ReduceLogSumExp(below)  outputs = Add(sum, top)
        }""",
    "small_outputs": """
        g (float[1,8] x) => (float[1,8] outputs) <float bias = {-11}> {
            bounded = Tanh(x)  logit = Add(bounded, bias)  outputs = Sigmoid(logit)
        }""",
}
KNOWN = (
    Known("yaw, yaw rate and curvature negated", "supercombo_20hz", "supercombo", _steering_negated),
    Known(
        "acceleration off by 0.05",
        "split",
        "policy",
        lambda mutant: mutant.change_output(mutant.plan_columns(_ACCELERATION), shift=0.05),
    ),
    Known(
        "the path's y off by 0.05",
        "split",
        "policy",
        lambda mutant: mutant.change_output(mutant.plan_columns(_Y), shift=0.05),
    ),
    Known("traffic_convention stuck", "stateful", "supercombo", _stuck_on_the_right),
    Known(
        "both lane changes ignored", "stateful", "supercombo", lambda mutant: mutant.ignore("desire", 0, _LANE_CHANGES)
    ),
    Known("lateral_control_params clamped to 1", "supercombo_20hz", "supercombo", _parameters_clamped),
    Known("pixel 255 read as 0", "split", "vision", _white_read_as_black),
    Known("ReduceLogSumExp overflows at 100", "log_sum_exp", "network", _sum_of_exponentials_overflows),
    Known("a wrong operator behind a sigmoid of under 1e-4", "small_outputs", "network", _wrong_behind_a_sigmoid),
)


# Seeded faults. Each says what it did. Their sizes run from under the tolerance to far over it.


def _size(mutant: Mutant, random: Random) -> float:
    least = 2e-3 if mutant.dtype == "float16" else 1e-6
    return float(random.choice([-1, 1]) * math.exp(random.uniform(math.log(least), math.log(0.5))))


def _pick(options: list[Any], random: Random) -> Any:
    return options[random.integers(len(options))]


def _operator_off(mutant: Mutant, random: Random) -> str:
    node = _pick([node for node in mutant.graph.node if node.op_type not in _MOVING_VALUES], random)
    name, size = node.name, _size(mutant, random)
    # As a vector, the size is a weight, and mutants that differ only in it share a template.
    if random.random() < 0.5:
        mutant.after(node, "Mul", [1 + size])
        return f"{name} times {1 + size:.7g}"
    mutant.after(node, "Add", [size / 4])
    return f"{name} plus {size / 4:.3g}"


def _weight_wrong(mutant: Mutant, random: Random) -> str:
    floats = [each for each in mutant.graph.initializer if each.data_type == _code(mutant.dtype) and each.dims]
    tensor = _pick([each for each in floats if math.prod(each.dims) > 1], random)
    weights, size = numpy_helper.to_array(tensor).copy(), _size(mutant, random)
    flat, place, way = weights.reshape(-1), int(random.integers(weights.size)), random.integers(5)
    if way == 0:
        flat[place], what = -flat[place], f"value {place} negated"
    elif way == 1:
        flat[-4:], what = 0, "its last 4 values lost"
    elif way == 2:
        flat[:], what = np.roll(flat, 1), "read one place off"
    elif way == 3:
        fractions, exponents = np.frexp(flat)
        flat[:], what = np.ldexp(np.round(fractions * 32) / 32, exponents), "rounded to 5 bits"
    else:
        flat[:], what = flat * (1 + size), f"times {1 + size:.7g}"
    tensor.raw_data = weights.tobytes()
    return f"{tensor.name} {tuple(tensor.dims)}: {what}"


def _input_ignored(mutant: Mutant, random: Random) -> str:
    name = _pick(list(mutant.interface.inputs), random)
    shape = mutant.interface.inputs[name].shape
    if random.random() < 0.25:
        mutant.ignore(name)
        return f"{name} ignored"
    axis = _pick([axis for axis, length in enumerate(shape) if length > 1], random)
    mutant.ignore(name, axis, place := int(random.integers(shape[axis])))
    return f"{name} ignored at {place} of axis {axis}"


def _column(mutant: Mutant, random: Random) -> tuple[Array, str]:
    if "plan" in mutant.layout and random.random() < 0.5:
        return mutant.plan_columns(column := int(random.integers(_PLAN_COLUMNS))), f"column {column} of plan"
    name, span = _pick([*mutant.layout.items()] or [("outputs", slice(0, mutant.interface.width))], random)
    place = int(random.integers(span.stop - span.start))
    return np.array([span.start + place]), f"{name}[{place}]"


def _column_shifted(mutant: Mutant, random: Random) -> str:
    (places, name), shift = _column(mutant, random), _size(mutant, random) / 4
    mutant.change_output(places, shift=shift)
    return f"{name} plus {shift:.3g}"


def _column_scaled(mutant: Mutant, random: Random) -> str:
    (places, name), gain = _column(mutant, random), 1 + _size(mutant, random)
    mutant.change_output(places, gain=gain)
    return f"{name} times {gain:.7g}"


def _column_negated(mutant: Mutant, random: Random) -> str:
    places, name = _column(mutant, random)
    mutant.change_output(places, gain=-1)
    return f"{name} negated"


SEEDED = {
    "an operator slightly off": _operator_off,
    "a weight tensor wrong": _weight_wrong,
    "an input ignored": _input_ignored,
    "an output column shifted": _column_shifted,
    "an output column scaled": _column_scaled,
    "an output column negated": _column_negated,
}
