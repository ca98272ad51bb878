"""Where a tensor's elements lie in a buffer, so that a kernel reads through reshapes, transpositions and slices."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from stages.accelerate.cuda.tape import Call

RESHAPES = frozenset({"Contiguous", "Flatten", "Reshape", "Squeeze", "Unsqueeze"})
SIZES = {"half": 2, "float": 4, "bool": 1}  # in bytes
Axes = Iterable[tuple[int, int]]  # each one's size and stride, from the outermost in


@dataclass(frozen=True, eq=False)
class View:
    buffer: Any  # a tensor with memory of its own, or None for the result of the kernel that is being written
    type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, buffer: Any, type: str, shape: Sequence[int], order: Sequence[int] | None = None) -> Self:
        """`order` lists the axes as they lie in memory, from the outermost in."""
        order = list(range(len(shape)) if order is None else order)
        strides = (math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape)))
        return cls(buffer, type, tuple(shape), tuple(strides))

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def permuted(self, order: Sequence[int]) -> Self:
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def cut(self, axis: int, start: int, length: int, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return replace(self, shape=(*shape,), strides=(*strides,), offset=self.offset + start * self.strides[axis])

    def broadcast(self, shape: Sequence[int]) -> Self:
        strides = (*[0] * (len(shape) - len(self.shape)), *(stride * (size > 1) for size, stride in self.axes))
        return replace(self, shape=tuple(shape), strides=strides)

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """None where the new shape would join axes that do not follow one another in memory."""
        runs, strides = merged(self.axes), []
        left = stride = 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def is_aligned(self, width: int) -> bool:
        """Whether each run along the last axis has its elements side by side, and starts at a multiple of `width`."""
        *outer, (length, stride) = self.axes
        starts = (self.offset, *(step for size, step in outer if size > 1))
        return (length == 1 or stride == 1) and not any(start % width for start in starts)


def merged(axes: Axes) -> list[tuple[int, int]]:
    """The fewest axes that give the same places."""
    runs: list[tuple[int, int]] = []
    for size, stride in axes:
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    return runs


def coordinates(index: str, sizes: Sequence[int]) -> list[str]:
    """Splits an unsigned index in C into one expression for each axis."""
    quotients = [f"({index}) / {math.prod(sizes[axis + 1 :])}" for axis in range(len(sizes))]
    return [f"({each} % {sizes[axis]})" if axis else f"({each})" for axis, each in enumerate(quotients)]


def place(index: str, axes: Axes) -> str:
    """The C expression for the offset of the element that comes at `index`, when counted along `axes`."""
    runs = merged(axes)
    parts = zip(coordinates(index, [size for size, _ in runs]), runs, strict=True)
    return " + ".join(f"{coordinate} * {stride}" for coordinate, (_, stride) in parts if stride) or "0"


def through(call: Call, view: View) -> Sequence[View | None]:
    """The views of a call's results, if it only rearranges its first input, which has this view."""
    shape, rank = call.outputs[0].shape, len(view.shape)
    axis = call.attributes.get("axis", 0) % max(rank, 1)
    if not all(size for output in call.outputs for size in output.shape):
        return ()
    if call.operator in RESHAPES:
        return [view.reshaped(shape)]
    if call.operator == "Transpose":
        return [view.permuted(call.attributes.get("perm") or range(rank)[::-1])]
    if call.operator == "Expand":
        return [view.broadcast(shape)]
    if call.operator == "Split":
        lengths = [output.shape[axis] for output in call.outputs]
        return [view.cut(axis, sum(lengths[:number]), length) for number, length in enumerate(lengths)]
    if call.operator == "Gather" and isinstance(row := call.inputs[1], int):
        return [view.cut(axis, row % view.shape[axis], 1).reshaped(shape)]
    if call.operator == "Slice":
        starts, ends = call.argument(1, "starts"), call.argument(2, "ends")
        axes, steps = call.argument(3, "axes") or range(rank), call.argument(4, "steps") or [1] * rank
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=False):
            view = view.cut(axis, range(view.shape[axis])[start:end:step].start, shape[axis], step)
        return [view] if min(steps) > 0 else ()
    return ()
