"""Layer normalisation and softmax as one CUDA kernel each, where tinygrad makes three: two reductions, then the result.

A block of threads takes a row, and keeps it in registers meanwhile.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tinygrad import Tensor
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, KernelInfo, UOp, identity_element

from stages.accelerate import patches

_WARP, _MOST_THREADS = 32, 256
_MOST_VALUES = 8  # that one thread holds


class _Row:
    def __init__(self, values: UOp) -> None:
        self.length = int(values.shape[-1])
        rows = values.max_numel() // self.length
        self._threads = _WARP * math.ceil(self.length / (_WARP * _MOST_VALUES))
        self._row, self._thread = UOp.special(rows, "gidx0"), UOp.special(self._threads, "lidx0")
        self._places = [self._thread + first for first in range(0, self.length, self._threads)]
        self._reductions = 0

    def read(self, source: UOp) -> list[UOp]:
        """This thread's share of its row, or of a vector that all rows share."""
        first = self._row * self.length if len(source.shape) > 1 else 0
        return [source.base.index(first + place.minimum(self.length - 1)) for place in self._places]

    def reduce(self, op: Ops, values: list[UOp]) -> UOp:
        neutral = UOp.const(identity_element(op, dtypes.float), dtypes.float)
        inside = (
            (place < self.length).where(value, neutral) for place, value in zip(self._places, values, strict=True)
        )
        self._reductions += 1
        shared = UOp.placeholder((self._threads,), dtypes.float, self._reductions, AddrSpace.LOCAL)
        stored = shared.index(self._thread).store(functools.reduce(lambda one, other: one.alu(op, other), inside))
        other = UOp.range(self._threads, self._reductions, AxisType.REDUCE)
        reduced: UOp = shared.after(stored).index(other).reduce(other, arg=op)
        return reduced

    def write(self, name: str, result: UOp, values: list[UOp]) -> UOp:
        stores = (  # they go to the base, since an index loses its condition on the way through a view
            result.base.index((self._row * self.length + place).valid(place < self.length)).store(value)
            for place, value in zip(self._places, values, strict=True)
        )
        tree: UOp = UOp.sink(*stores, arg=KernelInfo("_".join(map(str, (name, *result.shape))), opts_to_apply=()))
        return tree


def _softmax(result: UOp, source: UOp) -> UOp:
    row = _Row(source)
    values = [value.cast(dtypes.float) for value in row.read(source)]
    largest = row.reduce(Ops.MAX, values)
    powers = [(value - largest).exp() for value in values]
    scale = row.reduce(Ops.ADD, powers).reciprocal()
    return row.write("softmax", result, [(power * scale).cast(result.dtype) for power in powers])


def _layer_norm(epsilon: float, result: UOp, source: UOp, gain: UOp, shift: UOp | None = None) -> UOp:
    row = _Row(source)
    values = [value.cast(dtypes.float) for value in row.read(source)]
    mean = row.reduce(Ops.ADD, values) / row.length
    values = [value - mean for value in values]
    scale = (row.reduce(Ops.ADD, [value * value for value in values]) / row.length + epsilon).sqrt().reciprocal()
    values = [(value * scale).cast(result.dtype) * each for value, each in zip(values, row.read(gain), strict=True)]
    if shift is not None:
        values = [value + each for value, each in zip(values, row.read(shift), strict=True)]
    return row.write("layer_norm", result, values)


def _suits(x: Tensor, axis: int, *vectors: Tensor) -> bool:
    return bool(
        str(x.device).startswith("CUDA")
        and x.dtype in (dtypes.half, dtypes.float)
        and axis in (-1, x.ndim - 1)
        and x.numel() > 0
        and 1 < x.shape[-1] <= _MOST_THREADS * _MOST_VALUES
        and all((each.shape, each.dtype, each.device) == (x.shape[-1:], x.dtype, x.device) for each in vectors)
    )


def _by_rows(kernel: Callable[..., UOp], x: Tensor, *vectors: Tensor) -> Tensor:
    x.replace(x.contiguous())  # so that its later readers, such as a residual sum, use the same memory
    result = Tensor.empty(x.shape, dtype=x.dtype, device=x.device)
    return result.custom_kernel(x, *(vector.contiguous() for vector in vectors), fxn=kernel)[0]


def _cancelled(inner: UOp, result: Tensor) -> Tensor:
    """Drops two transpositions that cancel, or the rows would be copied on their way to and from such a kernel."""
    outer = result.uop
    is_pair = str(result.device).startswith("CUDA") and inner.op is outer.op is Ops.PERMUTE and outer.src[0] is inner
    if is_pair and [inner.arg[axis] for axis in outer.arg] == list(range(result.ndim)):
        return Tensor(inner.src[0])
    return result


@contextmanager
def fusing_rows() -> Iterator[None]:
    """Meanwhile, an ONNX graph's operators make these kernels where they can."""
    operators: dict[str, Any] = patches.OPERATORS.current
    plain = {name: operators[name] for name in ("LayerNormalization", "Softmax", "Transpose")}
    newest = max(plain["Softmax"], key=lambda opset: opset.version)  # earlier ones flatten their input first

    def layer_norm(x: Tensor, gain: Tensor, shift: Tensor | None = None, **attributes: Any) -> tuple[Tensor, ...]:
        result, *statistics = plain["LayerNormalization"](x, gain, shift, **attributes)
        vectors = (gain,) if shift is None or not shift.ndim else (gain, shift)
        if _suits(x, attributes.get("axis", -1), *vectors):
            result = _by_rows(functools.partial(_layer_norm, attributes.get("epsilon", 1e-5)), x, *vectors)
            result = result if shift is None or shift.ndim else result + shift  # a normalised graph's 0, for none
        return result, *statistics

    def softmax(x: Tensor, axis: int = -1) -> Tensor:
        return _by_rows(_softmax, x) if _suits(x, axis) else x.softmax(axis)

    def transpose(x: Tensor, **attributes: Any) -> Tensor:
        return _cancelled(x.uop, plain["Transpose"](x, **attributes))

    operators.update(LayerNormalization=layer_norm, Softmax=plain["Softmax"] | {newest: softmax}, Transpose=transpose)
    try:
        yield
    finally:
        operators.update(plain)
