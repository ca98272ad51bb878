"""Records which ONNX operators a call of a network applies to which tensors.

tinygrad computes nothing until it is asked to, so the call only works out every shape, type and constant for us.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tinygrad import Tensor, dtypes

_TYPE_NAMES = {dtypes.half: "half", dtypes.float: "float", dtypes.bool: "bool"}


@dataclass(eq=False)
class Value:
    plain: Tensor  # as tinygrad alone would compute it
    call: "Call | None" = None  # None for an input or a weight
    readers: list["Call"] = field(default_factory=list)
    is_output: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.plain.shape))

    @property
    def type(self) -> str:
        """Its name in our CUDA source, which is empty for a type that our kernels do not read."""
        return _TYPE_NAMES.get(self.plain.dtype, "")

    @property
    def is_used(self) -> bool:
        return self.is_output or bool(self.readers)

    @property
    def number(self) -> float | None:
        """The value of a scalar that tinygrad holds as a constant, and not in memory."""
        node = self.plain.uop.base
        return float(node.arg) if node.op.name == "CONST" and self.plain.numel() == 1 else None


@dataclass(eq=False)
class Call:
    position: int
    operator: str
    function: Callable[..., Any]
    inputs: list[Any]  # a Value for each tensor; shapes and axes are plain Python
    attributes: dict[str, Any]
    outputs: list[Value] = field(default_factory=list)

    @property
    def values(self) -> list[Value]:
        return [each for each in self.inputs if isinstance(each, Value)]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """Many of an operator's attributes became inputs in later operator sets."""
        given = self.inputs[position] if position < len(self.inputs) else None
        return self.attributes.get(name, default) if given is None else given


class Tape:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._values: dict[int, Value] = {}  # by the id of the tensor, which the value keeps alive

    def value_of(self, tensor: Tensor) -> Value:
        return self._values.setdefault(id(tensor), Value(tensor))

    @contextmanager
    def recording(self, operators: dict[str, Any]) -> Iterator[None]:
        """`operators` is tinygrad's table. An entry is a function, or has one for each operator set."""
        plain = dict(operators)
        for name, entry in plain.items():
            if isinstance(entry, dict):
                operators[name] = {opset: self._recorded(name, each) for opset, each in entry.items()}
            else:
                operators[name] = self._recorded(name, entry)
        try:
            yield
        finally:
            operators.update(plain)

    def _recorded(self, operator: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs, **attributes: self._apply(operator, function, inputs, attributes)

    def _apply(self, operator: str, function: Callable[..., Any], inputs: Any, attributes: dict[str, Any]) -> Any:
        returned = function(*inputs, **attributes)
        results = returned if isinstance(returned, tuple) else (returned,)
        # An operator that hands back its input leaves no trace. Nor does one with a list, whose items stay plain.
        if all(isinstance(result, Tensor) and id(result) not in map(id, inputs) for result in results):
            arguments = [self.value_of(each) if isinstance(each, Tensor) else each for each in inputs]
            self.calls.append(call := Call(len(self.calls), operator, function, arguments, attributes))
            for value in call.values:
                value.readers.append(call)
            for result in results:
                call.outputs.append(value := Value(result, call))
                self._values[id(result)] = value
        return returned
