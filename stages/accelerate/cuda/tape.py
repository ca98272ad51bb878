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
    results: dict[int, Value] = field(default_factory=dict)  # the new tensors, by their place among all that it returns

    @property
    def outputs(self) -> list[Value]:
        return list(self.results.values())

    @property
    def values(self) -> list[Value]:
        return [each for each in self.inputs if isinstance(each, Value)]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """Many of an operator's attributes became inputs in later operator sets."""
        given = self.inputs[position] if position < len(self.inputs) else None
        return self.attributes.get(name, default) if given is None else given

    def repeated(self, tensor_of: Callable[[Value], Tensor]) -> dict[Value, Tensor]:
        """Has tinygrad apply the operator again, to other tensors."""
        arguments = (tensor_of(each) if isinstance(each, Value) else each for each in self.inputs)
        returned = _as_tuple(self.function(*arguments, **self.attributes))
        return {value: returned[number] for number, value in self.results.items()}


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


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
        arguments = [self.value_of(each) if isinstance(each, Tensor) else each for each in inputs]
        call = Call(len(self.calls), operator, function, arguments, attributes)
        for number, result in enumerate(_as_tuple(returned)):
            if isinstance(result, Tensor) and id(result) not in map(id, inputs):
                call.results[number] = self._values[id(result)] = Value(result, call)
        if call.results:  # an operator that only hands back its input leaves no trace
            self.calls.append(call)
            for value in call.values:
                value.readers.append(call)
        return returned
