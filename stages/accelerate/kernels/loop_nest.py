"""Reads a kernel's tree as a nest of loops with strided accesses, which is all that the choice of options looks at."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.codegen.simplify import pm_flatten_range, pm_load_collapse, pm_simplify_ranges, pm_split_ranges
from tinygrad.renderer import Renderer
from tinygrad.schedule.rangeify import pm_mops
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import AxisType, UOp, graph_rewrite
from tinygrad.uop.symbolic import sym

_TRANSCENDENTAL_OPERATIONS = 14


@dataclass(frozen=True)
class Access:
    """A load or a store. An axis that it does not depend on is absent; a stride of None is not constant."""

    strides: Mapping[int, int | None]
    gated: frozenset[int]  # the axes on which its validity depends
    size: int  # bytes in the buffer
    itemsize: int


@dataclass(frozen=True)
class Body:
    """Work that is done once for each point of some axes: one reduction, or all that is outside the reductions."""

    axes: tuple[int, ...]  # those that it reduces
    accesses: tuple[Access, ...]
    operations: int
    is_sum: bool


@dataclass(frozen=True)
class LoopNest:
    """Axes are numbered as tinygrad's options number them: the output's first, then the reduced ones."""

    sizes: tuple[int, ...]
    outputs: tuple[int, ...]
    reductions: tuple[Body, ...]
    rest: Body
    switches: frozenset[int]  # axes that choose between branches, as a concatenation's does

    def depth(self, body: Body) -> int:
        return math.prod(self.sizes[axis] for axis in body.axes)

    @property
    def main(self) -> Body:
        return max(self.reductions, key=self.depth, default=self.rest)


@functools.lru_cache(maxsize=1)  # a kernel is simplified to choose its options, and then to lower it
def simplified(tree: UOp) -> UOp:
    tree = graph_rewrite(tree, pm_mops, bottom_up=True)
    tree = graph_rewrite(tree, pm_load_collapse)
    tree = graph_rewrite(tree, pm_split_ranges + pm_flatten_range, ctx={})
    tree = graph_rewrite(tree, sym + pm_flatten_range)
    result: UOp = graph_rewrite(tree, pm_flatten_range + pm_simplify_ranges, ctx={})
    return result


def simplify(tree: UOp, renderer: Renderer) -> Scheduler:
    """Gives the kernel as it stands when tinygrad applies options to it."""
    kernel = Scheduler(simplified(tree), renderer)
    kernel.convert_loop_to_global()
    return kernel


def element_of(buffer: Any) -> Any:
    """Gives the type of a buffer's values. In older trees the node itself has the type of a pointer, with a length."""
    return getattr(buffer.dtype, "base", buffer.dtype)


def length_of(buffer: Any) -> int:
    return int(buffer.dtype.size if hasattr(buffer.dtype, "addrspace") else buffer.max_numel())


def _access(index: UOp, axes: Mapping[UOp, int]) -> Access:
    buffer, position = index.src
    strides: dict[int, int | None] = {}
    for term in position.get_idx().split_uop(Ops.ADD):
        loop, stride = term, 1
        if term.op is Ops.MUL and term.src[1].op is Ops.CONST:
            loop, stride = term.src[0], int(term.src[1].arg)
        if loop in axes and axes[loop] not in strides:
            strides[axes[loop]] = stride
        else:
            strides.update({axes[inner]: None for inner in term.ranges if inner in axes})
    gated = frozenset(axes[loop] for loop in position.get_valid().ranges if loop in axes)
    return Access(strides, gated, length_of(buffer) * element_of(buffer).itemsize, element_of(buffer).itemsize)


def _body(root: UOp, reduced: tuple[int, ...], is_sum: bool, axes: Mapping[UOp, int]) -> Body:
    nodes = root.toposort(gate=lambda node: node.op is not Ops.REDUCE)
    operations = sum(
        _TRANSCENDENTAL_OPERATIONS if node.op in (Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.POW) else 1
        for node in nodes
        if node.op in GroupOp.ALU and node.dtype.name in ("float", "half", "double")
    )
    return Body(reduced, tuple(_access(node, axes) for node in nodes if node.op is Ops.INDEX), operations, is_sum)


def _is_sum(reduction: UOp) -> bool:
    return (reduction.arg[0] if isinstance(reduction.arg, tuple) else reduction.arg) is Ops.ADD


def read_nest(kernel: Scheduler) -> LoopNest | None:
    """Gives None for a kernel that is not one store in loops of fixed sizes, or that updates its output in place."""
    nodes = kernel.ast.toposort()
    stores = [node for node in nodes if node.op is Ops.STORE]
    indexes = [node for node in nodes if node.op is Ops.INDEX]
    if (
        len(stores) != 1
        or not all(isinstance(size, int) for size in kernel.full_shape)
        or not all(index.src[0].op is Ops.PARAM and len(index.src) == 2 for index in indexes)
        or stores[0].src[0].src[0] in stores[0].src[1].toposort()
    ):
        return None
    axes = {loop: axis for axis, loop in enumerate(kernel.rngs)}
    reductions = tuple(
        _body(node.src[0], tuple(axes[loop] for loop in node.src[1:] if loop in axes), _is_sum(node), axes)
        for node in nodes
        if node.op is Ops.REDUCE
    )
    switches = frozenset(
        axes[loop]
        for node in nodes
        if node.op is Ops.WHERE and not any(source.op is Ops.INDEX for source in node.src[0].toposort())
        for loop in node.src[0].ranges
        if loop in axes
    )
    outputs = tuple(axis for loop, axis in axes.items() if loop.arg[-1] is not AxisType.REDUCE)
    return LoopNest(tuple(kernel.full_shape), outputs, reductions, _body(stores[0], (), False, axes), switches)
