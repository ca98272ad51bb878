"""A finished JIT that lacks only its weights, and the linking of weights into it.

A template is captured while the weights' buffers hold nothing, so no value of theirs can be part of it. Every compile
ends by linking, whether its template is new or from the cache, and so both give the same bytes.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from tinygrad import Context, Tensor
from tinygrad.engine import jit as tinygrad_jit
from tinygrad.engine import realize
from tinygrad.helpers import disable_gc
from tinygrad.nn import onnx
from tinygrad.uop.ops import Ops, UOp

from modelkiln_runtime.run.unit import Unit
from stages.backend import canonical
from stages.backend.weightless import fill


@dataclass(frozen=True)
class Template:
    jit: Any
    weights: tuple[UOp, ...]  # empty buffers
    rearranging: UOp  # the calls that compute from weights alone, such as those that lay them out as images

    def encode(self) -> bytes:
        canonical.dump((self.jit, self.weights, self.rearranging), file := io.BytesIO(), "plain")
        return file.getvalue()

    @classmethod
    def decode(cls, body: bytes) -> Self:
        with disable_gc():
            return cls(*pickle.loads(body))

    def link(self, contents: Iterable[bytearray]) -> Any:
        """Gives the JIT, which has not run yet. `contents` has the bytes of each weight in turn."""
        for weight, content in zip(self.weights, contents, strict=True):
            fill(weight, content)
        _run_once(self.rearranging, jit=True)
        return self.jit


def _buffers_of(call: UOp) -> list[UOp]:
    """Also those that it is given a view of."""
    return [node for argument in call.src[1:] for node in argument.toposort() if node.op is Ops.BUFFER]


def _run_once(linear: UOp, jit: bool) -> None:
    """Clears what is written first: memory that a kernel passes over would bring an earlier buffer's bytes along."""
    for node in (node for call in linear.src for node in _buffers_of(call)):
        if not node.is_realized and not str(node.device).startswith("DISK"):
            fill(node, bytearray(node.nbytes()))
    realize.run_linear(linear, jit=jit)


def _split(once: UOp, weights: Iterable[UOp]) -> tuple[UOp, UOp]:
    """The calls that can run now, and those that must wait for the weights."""
    waiting, now, later = set(weights), [], []
    for call in once.src:
        if waiting.isdisjoint(buffers := _buffers_of(call)):
            now.append(call)
        else:
            later.append(call)
            waiting.update(buffers)
    return once.replace(src=tuple(now)), once.replace(src=tuple(later))


@contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)


def _outside_the_capture(read: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """A graph computes some shapes from constants. Those are all that an uncaptured first call is needed for."""

    def read_now(tensor: Tensor) -> Any:
        capturing = realize.capturing[:]
        realize.capturing.clear()
        try:
            return read(tensor)
        finally:
            realize.capturing.extend(capturing)

    return read_now


def capture(unit: Unit, weights: Sequence[UOp]) -> Template:
    """Captures `unit.jit` in one call, which runs no kernel that needs the weights or the inputs."""
    rearranging: list[UOp] = []

    def hold_back(linear: UOp, *_: Any, jit: bool = False, **__: Any) -> None:
        if not jit:  # these are the pruned calls; next would come the captured ones
            now, later = _split(linear, weights)
            _run_once(now, jit=False)
            for node in (node for call in later.src for node in _buffers_of(call)):
                node.buffer  # noqa: B018  # with none, the memory planner would take the node for scratch
            rearranging.append(realize.compile_linear(later))

    jit: Any = unit.jit
    jit.cnt = 1
    with (
        Context(TRACEMETA=0),
        _replaced(tinygrad_jit, "run_linear", hold_back),
        _replaced(onnx, "_to_python_const", _outside_the_capture(onnx._to_python_const)),
    ):
        unit.call()
    return Template(type(jit)(None, jit.captured), tuple(weights), *rearranging)
