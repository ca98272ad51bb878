"""The few internals that even the plain path needs."""

import functools
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tinygrad import Tensor

from stages.accelerate import patches
from stages.protocol.metadata import ReadEarly
from stages.toolchain.onnx_reader import onnx


def use_disk_cache(path: Path) -> None:
    patches.CACHE_FILE.set(str(path))


def _contiguous(value: Tensor) -> Tensor:
    return value.contiguous()


def onnx_operators() -> dict[str, Any]:
    """OnnxRunner's operators, among which this puts `Contiguous`."""
    operators: dict[str, Any] = patches.OPERATORS.current
    operators["Contiguous"] = _contiguous
    return operators


@functools.cache
def signature(operator: str, domain: str, version: int) -> inspect.Signature | None:
    """That of the function which takes a node's inputs by position and its attributes by name, if there is one."""
    if domain not in ("", *(known.value for known in onnx.Domain)):
        return None
    if isinstance(function := onnx_operators().get(operator), dict):
        own = {opset.version: each for opset, each in function.items() if opset.domain.value == (domain or "ai.onnx")}
        function = own.get(max((since for since in own if since <= version), default=None))
    return inspect.signature(function) if function else None


def read_early(operators: Iterable[str]) -> ReadEarly:
    """Only of these operators, so that the answer stays when a tinygrad learns another."""
    known = getattr(onnx, "required_input_python_consts", {})
    return {operator: tuple(known.get(operator, ())) for operator in sorted(set(operators))}


def count_kernels(jit: Any) -> int | None:
    """The kernels that one call launches, or None where this tinygrad keeps them in a way that is not known here."""
    captured = jit.captured
    if hasattr(captured, "linear"):
        return _count_programs(captured.linear)
    if hasattr(captured, "jit_cache"):
        return sum(type(item.prg).__name__ == "CompiledRunner" for item in captured.jit_cache)
    return None


def _count_programs(node: Any) -> int:
    """A call's first source is a program, a copy, or a batch of further calls."""
    if node.op.name == "PROGRAM":
        return 1
    return sum(map(_count_programs, node.src if node.op.name == "LINEAR" else node.src[:1]))


def forget_intermediates(runner: Any) -> None:
    """A runner keeps every node's result, and a JIT gives memory of its own to each stored value that is still kept."""
    for node in runner.graph_nodes:
        for name in filter(None, node.outputs):
            runner.graph_values.pop(name, None)
