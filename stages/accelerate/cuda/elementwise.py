"""Writes the elementwise operators that follow a layer into its kernel, which computes them all in float32."""

import math
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stages.accelerate.cuda.tape import Call
from stages.accelerate.cuda.views import View, merged, place

# {0}, {1} and so on are the inputs. Attributes go by name. Max and Min pass a NaN on, which fmaxf would hide.
_FORMULAS = {
    "Abs": "fabsf({0})",
    "Add": "{0} + {1}",
    "BatchNormalization": "({0} - {3}) * rsqrtf({4} + {epsilon}) * {1} + {2}",
    "Div": "{0} / {1}",
    "Elu": "{0} > 0 ? {0} : {alpha} * (exponential({0}) - 1)",
    "Erf": "error_function({0})",
    "Exp": "expf({0})",
    "HardSigmoid": "clamped({alpha} * {0} + {beta}, 0, 1)",
    "HardSwish": "{0} * clamped({0} * (1 / 6.f) + 0.5f, 0, 1)",
    "LeakyRelu": "{0} < 0 ? {alpha} * {0} : {0}",
    "Max": "{0} < {1} || {1} != {1} ? {1} : {0}",
    "Min": "{0} > {1} || {1} != {1} ? {1} : {0}",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "PRelu": "{0} < 0 ? {1} * {0} : {0}",
    "Relu": "fmaxf({0}, 0.f)",
    "Sigmoid": "sigmoid({0})",
    "Sqrt": "sqrtf({0})",
    "Sub": "{0} - {1}",
    "Tanh": "2 * sigmoid(2 * {0}) - 1",
    "Where": "{0} ? {1} : {2}",
}
_DEFAULTS: dict[str, dict[str, float]] = {
    "BatchNormalization": {"epsilon": 1e-5},
    "Elu": {"alpha": 1},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
}
_SCALING = re.compile(r"float x\d+ = x(\d+)(?: \* \((\d[\d.e-]*)f\))?;")
_GELU = {
    "none": "0.5f * {0} * (1 + error_function({0} * 0.70710678f))",
    "tanh": "{0} * sigmoid({0} * (1.59576912f + 0.07135481f * {0} * {0}))",
}


def literal(number: float) -> str:
    if math.isfinite(number) and abs(number) < 1e38:
        return f"({float(number)!r}f)"
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', number))[0]}u)"


def formula(call: Call) -> str | None:
    """The C expression for one element of the call's result, with a place for each of its tensors."""
    operator, values = call.operator, call.values
    numbers = values[1:] if operator == "Where" else values
    if len(call.outputs) != 1 or any(each.type not in ("half", "float") for each in (*numbers, *call.outputs)):
        return None
    if operator == "Cast":
        return "as_half({0})" if call.outputs[0].type == "half" else "{0}"
    if operator == "Gelu":
        return _GELU.get(call.attributes.get("approximate", "none"))
    if operator == "Clip" and not call.attributes:
        low, high = (call.argument(position, "") is not None for position in (1, 2))
        return f"clamped({{0}}, {'{1}' if low else '-INFINITE'}, {f'{{{1 + low}}}' if high else 'INFINITE'})"
    if operator == "Pow" and values[1].number in (2, 3):
        return " * ".join(["{0}"] * int(values[1].number))
    if operator == "Div" and 1e-30 < abs(divisor := values[1].number or 0) < 1e30:
        return f"{{0}} * {literal(1 / divisor)}"
    if operator not in _FORMULAS or (operator in ("Max", "Min") and len(values) != 2):
        return None
    settings = {name: literal(call.attributes.get(name, each)) for name, each in _DEFAULTS.get(operator, {}).items()}
    return _FORMULAS[operator].format(*(f"{{{number}}}" for number in range(len(values))), **settings)


@dataclass
class Chain:
    """What a kernel does with each number `x0` that it has computed, as C statements."""

    statements: list[str] = field(default_factory=list)
    operands: list[View] = field(default_factory=list)  # with their axes in the order of the kernel's results

    @property
    def last(self) -> str:
        return f"x{len(self.statements)}"

    def add(self, expression: str) -> str:
        self.statements.append(f"float x{len(self.statements) + 1} = {expression};")
        return self.last

    def without_scales(self) -> float:
        """Takes out the last statements that only multiply by a positive number, and gives their product."""
        scale = 1.0
        while self.statements and (found := _SCALING.fullmatch(self.statements[-1])):
            if int(found[1]) != len(self.statements) - 1 or not float(found[2] or 1):
                break
            scale *= float(found[2] or 1)
            self.statements.pop()
        return scale

    def read(self, operand: View | float, results: View) -> str:
        """The operand's element that goes with the present one of `results`."""
        if not isinstance(operand, View):
            return literal(operand)
        self.operands.append(operand.broadcast(results.shape).permuted(results.order))
        element = f"operands.o{len(self.operands) - 1}.at[j]"
        return element if operand.type == "bool" else f"widened({element})"

    def source(self, name: str, width: int, pointer: Callable[[View], str]) -> str:
        """Defines two functions for the `width` results that begin at an index.

        `fetch_<name>(index)` loads their operands, so a kernel can call it early. `<name>(x, operands)` changes them.
        """
        fields = "".join(f" Vector<{each.type}, {width}> o{number};" for number, each in enumerate(self.operands))
        loads = (_load(f"operands.o{number}", pointer(each), each, width) for number, each in enumerate(self.operands))
        return _lines(
            [f"struct Operands_{name} {{{fields} }};", f"auto fetch_{name} = [&](unsigned index) {{"],
            [f"  Operands_{name} operands;", *(f"  {load}" for load in loads), "  return operands;", "};"],
            [f"auto {name} = [&](float (&x)[{width}], const Operands_{name}& operands) {{ EACH(j, {width}) {{"],
            ["  float x0 = x[j];", *(f"  {each}" for each in self.statements), f"  x[j] = {self.last};", "}};"],
        )


def _load(target: str, pointer: str, operand: View, width: int) -> str:
    """A C statement that fills `target`: with one load if the elements lie side by side, or else one at a time."""
    axes = merged(operand.axes) or [(1, 0)]
    (length, stride), starts = axes[-1], (operand.offset, *(stride for _, stride in axes[:-1]))
    if length % width == 0 and stride == 1 and not any(start % width for start in starts):
        return f"{target} = load<{width}>({pointer} + ({place('index', axes)}));"
    index = "index" if length % width == 0 and stride == 0 else "index + j"
    return f"EACH(j, {width}) {target}.at[j] = {pointer}[{place(index, axes)}];"


def _lines(*groups: Sequence[str]) -> str:
    return "\n".join(line for group in groups for line in group)
