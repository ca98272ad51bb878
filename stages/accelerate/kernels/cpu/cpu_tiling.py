"""The ways to tile a loop nest for a CPU's vector registers, ranked by an estimate of their cycles."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from stages.accelerate.kernels.loop_nest import Access, Body, LoopNest

_TILE_SIZES = (2, 3, 4, 5, 6, 8)
_MAX_UNROLL = 7
_MAX_BRANCHES = 16
_PORTS = 2  # multiply-adds, and loads, that start in one cycle
_LATENCY = 4
_LINE_ELEMENTS = 16
_SPARE_REGISTERS = 2  # with only one to spare, clang spills


@dataclass(frozen=True)
class VectorUnit:
    lanes: int  # the float32 values in one register
    registers: int


@dataclass(frozen=True)
class Tiling:
    """Axis `vector` runs `lanes` at a time. One pass of the loop body covers `tiles[axis]` steps of each axis."""

    order: tuple[int, ...]  # outermost loop first
    tiles: tuple[int, ...]  # a reduced axis has 1, or its whole size when it is unrolled
    vector: int
    lanes: int

    def span(self, axis: int) -> int:
        return self.tiles[axis] * (self.lanes if axis == self.vector else 1)

    def fits(self, nest: LoopNest) -> bool:
        """An output axis may end in a tile that overlaps the one before. A reduced one would count that twice."""
        axes = list(range(len(nest.sizes)))
        if sorted(self.order) != axes or len(self.tiles) != len(axes) or self.vector not in axes:
            return False
        if self.lanes not in (1, 2, 4, 8, 16) or not all(1 <= self.span(axis) <= nest.sizes[axis] for axis in axes):
            return False
        return all(
            body.is_sum and self.tiles[axis] == 1 and nest.sizes[axis] % self.lanes == 0
            if axis == self.vector and self.lanes > 1
            else self.tiles[axis] in (1, nest.sizes[axis])
            for body in nest.reductions
            for axis in body.axes
        )


def _distinct_addresses(access: Access, tiling: Tiling, axes: tuple[int, ...]) -> int:
    """Two axes of one stride, such as a window's column and the output's, meet the same addresses."""
    windows: dict[object, int] = {}
    for axis in axes:
        if axis in access.strides:
            group = (access.strides[axis] if axis != tiling.vector else None) or ("alone", axis)
            windows[group] = windows.get(group, 1) + tiling.tiles[axis] - 1
    return math.prod(windows.values())


def _load_slots(access: Access, tiling: Tiling) -> float:
    if access.strides.get(tiling.vector, 0) not in (0, 1):
        return 2.5 * tiling.lanes
    leaves_half_a_line = tiling.vector in access.strides and tiling.span(tiling.vector) < _LINE_ELEMENTS
    return 1 + 0.3 * leaves_half_a_line + (4 if tiling.vector in access.gated else 0.5 if access.gated else 0)


def _cycles_of_pass(nest: LoopNest, body: Body, tiling: Tiling, unit: VectorUnit) -> float:
    axes = nest.outputs + body.axes
    copies = math.prod(tiling.tiles[axis] for axis in axes)
    counts = [_distinct_addresses(access, tiling, axes) for access in body.accesses]
    loads = sum(count * _load_slots(access, tiling) for count, access in zip(counts, body.accesses, strict=True))
    arithmetic = copies * max(1, body.operations)
    if not body.axes:
        return (arithmetic + loads) / _PORTS + 1 + 0.02 * copies * arithmetic  # the last term is for the code's size
    sums = math.prod(tiling.tiles[axis] for axis in nest.outputs)
    spilled = max(0, sums + min(counts, default=0) // (copies // sums) + _SPARE_REGISTERS - unit.registers)
    widenings = sum(count for count, access in zip(counts, body.accesses, strict=True) if access.itemsize < 4)
    busiest = max(arithmetic / _PORTS, loads / _PORTS, _LATENCY * copies / sums)
    return busiest + 0.15 * (loads + widenings) + 2 * spilled * copies / sums + 0.5


def estimated_cycles(nest: LoopNest, tiling: Tiling, unit: VectorUnit) -> float:
    def passes(axes: tuple[int, ...]) -> int:
        return math.prod(-(-nest.sizes[axis] // tiling.span(axis)) for axis in axes)

    cycles = sum(
        passes(body.axes) * _cycles_of_pass(nest, body, tiling, unit) for body in (nest.rest, *nest.reductions)
    )
    if tiling.vector not in nest.outputs:
        cycles += tiling.lanes * math.prod(tiling.tiles[axis] for axis in nest.outputs)
    return cycles * passes(nest.outputs)


def _loop_orders(nest: LoopNest) -> list[tuple[int, ...]]:
    """The loops that walk the largest buffer go outside, so that it is read once and the smaller stay in the cache."""
    accesses = sorted(nest.main.accesses, key=lambda access: -access.size)

    def shortest_stride(axis: int) -> int:
        strides = (access.strides.get(axis) for body in nest.reductions for access in body.accesses)
        return min((abs(stride) for stride in strides if stride), default=0)

    reduced = sorted(set(range(len(nest.sizes))) - set(nest.outputs), key=shortest_stride, reverse=True)
    orders = [(*nest.outputs, *reduced)]
    if len(nest.reductions) == 1:
        for access in reversed(accesses):
            outer = [axis for axis in nest.outputs if axis in access.strides]
            orders.insert(0, (*outer, *(axis for axis in nest.outputs if axis not in outer), *reduced))
    return list(dict.fromkeys(orders))


def _register_tiles(nest: LoopNest, vector: int, unit: VectorUnit) -> Iterator[dict[int, int]]:
    # Short axes that choose between branches are unrolled, which leaves each copy only its own branch.
    branches: dict[int, int] = {}
    for axis in nest.outputs:
        short = math.prod(branches.values()) * nest.sizes[axis] <= _MAX_BRANCHES
        if axis in nest.switches and axis != vector and short and not nest.reductions:
            branches[axis] = nest.sizes[axis]
    yield branches
    if not nest.reductions:
        return
    for count in (1, 2, 3):
        for axes in itertools.combinations(nest.outputs, count):
            for sizes in itertools.product(_TILE_SIZES, repeat=count):
                if math.prod(sizes) <= unit.registers - 2:
                    yield dict(zip(axes, sizes, strict=True))


def _tilings(nest: LoopNest, order: tuple[int, ...], unit: VectorUnit) -> Iterator[Tiling]:
    innermost = [axis for axis in order if axis in nest.main.axes][-1:]
    unrolls = [{}, *({axis: nest.sizes[axis]} for axis in innermost if nest.sizes[axis] <= _MAX_UNROLL)]
    for vector, size in enumerate(nest.sizes):
        lanes = min(unit.lanes, 1 << (size.bit_length() - 1))
        for tile, unroll in itertools.product(_register_tiles(nest, vector, unit), unrolls):
            tiles = tuple({**tile, **unroll}.get(axis, 1) for axis in range(len(nest.sizes)))
            if (tiling := Tiling(order, tiles, vector, lanes)).fits(nest):
                yield tiling


def ranked_tilings(nest: LoopNest, unit: VectorUnit) -> list[Tiling]:
    """The most promising first. Each is followed by itself in the other loop orders, which the estimate cannot rank."""
    orders = _loop_orders(nest)
    ranked = sorted(_tilings(nest, orders[0], unit), key=lambda tiling: estimated_cycles(nest, tiling, unit))
    return [Tiling(order, tiling.tiles, tiling.vector, tiling.lanes) for tiling in ranked[:40] for order in orders]
