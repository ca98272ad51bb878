"""Lets OnnxRunner build a program around weights that hold nothing yet. Only for the tested tinygrad."""

from collections.abc import Mapping
from typing import Any

from tinygrad import Tensor
from tinygrad.uop.ops import UOp

from stages.backend.onnx_reader import onnx


def inputs_read_early(operator: str) -> tuple[int, ...]:
    """The inputs of an operator whose values shape the program. Any tinygrad may be asked."""
    return tuple(getattr(onnx, "required_input_python_consts", {}).get(operator, ()))


def add_empty_weight(runner: Any, name: str, shape: tuple[int, ...], onnx_type: int) -> UOp:
    weight = runner.graph_values[name] = Tensor.empty(*shape, dtype=onnx.OnnxDataType(onnx_type).to_dtype())
    return weight.uop.base


def give_values(runner: Any, constants: Mapping[str, Any]) -> None:
    """It would otherwise read each shape back from the device, which takes milliseconds."""
    runner._python_const_cache.update(constants)


def fill(node: UOp, content: bytearray) -> None:
    buffer: Any = node.buffer
    if len(content) != buffer.nbytes:
        raise ValueError(f"a weight has {len(content)} bytes, and its shape needs {buffer.nbytes}")
    buffer.ensure_allocated().allocator._copyin(buffer._buf, memoryview(content))
