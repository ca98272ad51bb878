"""Writes a float16 matrix product or convolution for NVIDIA's tensor cores, in tinygrad's own instructions.

One frame has few outputs and long sums, and tinygrad's options give each sum to a single warp. Here several warps share
it, and add their parts up in shared memory. A sum may be taken in any order, so each thread loads neighbouring terms.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import AxisType, KernelInfo, UOp

from stages.accelerate.kernels.cuda.cuda_lowering import is_cuda

_COLUMNS, _ROWS, _DEPTH = _CORE = (8, 16, 16)  # the sizes of one tensor core instruction
_WARP, _QUAD = 32, 4  # the threads of a quad hold the same rows and columns, and different terms
_TERMS = 8  # a thread loads this many in one step, for two instructions
_STEP = _QUAD * _TERMS
_MOST_BLOCKS = 65535  # along the grid's second and third axes
_SHARED_FLOATS = 12288
_SKEW = 8  # floats between rows in shared memory, which puts them in different banks


@dataclass(frozen=True)
class WarpTiling:
    rows: int  # one warp computes a tile of `rows` by `columns`
    columns: int
    splits: int  # how many warps share the tile's sums


def _extent(loops: Sequence[UOp]) -> int:
    return math.prod(int(loop.vmax) + 1 for loop in loops)


def _place(loops: Sequence[UOp], position: UOp, run: int = 1, offset: int = 0) -> dict[UOp, UOp]:
    """The loops' values at `position * run + offset`, where `run` divides the last loop."""
    values = {}
    for loop in reversed(loops):
        size = (int(loop.vmax) + 1) // run
        values[loop] = (position if loop is loops[0] else position % size) * run + offset
        position, run, offset = position // size, 1, 0
    return values


def _within(position: UOp, count: int) -> UOp:
    """Past the end, a thread repeats the last one's loads."""
    return position.minimum(count - 1) if position.vmax >= count else position


@dataclass(frozen=True)
class Product:
    """`store` writes a function of `total`, which is the sum over `terms` of `left * right`, times the `scales`."""

    store: UOp
    total: UOp
    left: UOp
    right: UOp
    scales: tuple[UOp, ...]
    batches: tuple[UOp, ...]  # these four are loops, from the outermost in
    rows: tuple[UOp, ...]
    columns: tuple[UOp, ...]
    terms: tuple[UOp, ...]

    @classmethod
    def of(cls, tree: UOp) -> Self | None:
        """Reads a simplified tree that has a loop nest. Gives None unless it is such a product."""
        nodes = tree.toposort()
        (store,), totals = ([node for node in nodes if node.op is op] for op in (Ops.STORE, Ops.REDUCE))
        if len(totals) != 1 or (total := totals[0]).arg[0] is not Ops.ADD or total.dtype != dtypes.float:
            return None
        if (cast := total.src[0]).op is not Ops.CAST or cast.src[0].op is not Ops.MUL:
            return None
        loops = sorted((node for node in nodes if node.op is Ops.RANGE), key=lambda loop: loop.arg[0])
        terms, outputs = (
            [loop for loop in loops if loop in total.src[1:]],
            [loop for loop in loops if loop in store.ranges],
        )
        parts = list(cast.src[0].split_uop(Ops.MUL))
        if len(varying := [part for part in parts if part.ranges]) != 2:
            return None
        factors = {
            factor: tuple(loop for loop in outputs if loop in factor.ranges and loop not in other.ranges)
            for factor, other in itertools.permutations(varying)
        }
        if len(factors) != 2 or not all(own and factor.dtype == dtypes.half for factor, own in factors.items()):
            return None
        # Neighbours in the output should be neighbouring columns.
        (left, rows), (right, columns) = sorted(factors.items(), key=lambda item: item[1][-1].arg[0])
        batches = tuple(loop for loop in outputs if loop not in rows + columns)
        scales = tuple(part.cast(dtypes.float) for part in parts if not part.ranges)
        return cls(store, total, left, right, scales, batches, rows, columns, _by_distance(terms, cast))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return _extent(self.batches), _extent(self.rows), _extent(self.columns), _extent(self.terms)

    def fits(self, tiling: WarpTiling) -> bool:
        batches, rows, _, _ = self.shape
        return (
            all(size > 0 and size.bit_count() == 1 for size in (tiling.rows, tiling.columns, tiling.splits))
            and _ROWS <= tiling.rows <= _WARP * tiling.splits <= 1024
            and tiling.columns >= _COLUMNS
            and tiling.splits * tiling.rows * (tiling.columns + _SKEW) <= _SHARED_FLOATS
            and max(batches, math.ceil(rows / tiling.rows)) <= _MOST_BLOCKS
        )


def _by_distance(loops: Sequence[UOp], value: UOp) -> tuple[UOp, ...]:
    """The loops along which the most loads find neighbours come last."""
    parts = [
        part for node in value.toposort() if node.op is Ops.INDEX for part in node.src[1].get_idx().split_uop(Ops.ADD)
    ]
    return tuple(sorted(loops, key=parts.count))


def has_tensor_cores(renderer: Renderer) -> bool:
    return is_cuda(renderer) and any(core.dims == _CORE for core in renderer.tensor_cores)


def tilings(product: Product) -> Iterator[WarpTiling]:
    """The most promising first. For 18 products on an H100, that one took on average 6% longer than the best."""
    batches, rows, columns, terms = product.shape
    steps = math.ceil(terms / _STEP)

    def cost(tiling: WarpTiling) -> float:
        tiles = batches * math.ceil(rows / tiling.rows) * math.ceil(columns / tiling.columns)
        loads = math.ceil(steps / tiling.splits) * (tiling.rows + tiling.columns) / 8
        return (
            loads * 0.04
            + tiles * tiling.splits * (loads + 4) * 2e-5
            + tiling.rows * tiling.columns / tiling.splits * 0.002
        )

    if min(rows, columns) > 2 and terms >= _TERMS:
        every = itertools.starmap(WarpTiling, itertools.product((16, 32, 64), (8, 16, 32, 64), (1, 2, 4, 8, 16)))
        yield from sorted((tiling for tiling in every if product.fits(tiling) and tiling.splits < 2 * steps), key=cost)


class _Writer:
    def __init__(self, product: Product, tiling: WarpTiling) -> None:
        self._product, self._tiling = product, tiling
        batches, self._rows, self._columns, self._terms = product.shape
        grid = math.ceil(self._columns / tiling.columns), math.ceil(self._rows / tiling.rows), batches
        self._tile_column, self._tile_row, batch = (UOp.special(size, f"gidx{axis}") for axis, size in enumerate(grid))
        block = _QUAD, _WARP // _QUAD, tiling.splits
        self._member, self._quad, self._warp = (UOp.special(size, f"lidx{axis}") for axis, size in enumerate(block))
        self._batch = _place(product.batches, batch)
        steps = math.ceil(self._terms / (_STEP * tiling.splits))
        self._step = UOp.range(steps, 0, AxisType.REDUCE) if steps > 1 else None

    def _loaded(self, factor: UOp, loops: Sequence[UOp], position: UOp) -> list[UOp]:
        """This thread's terms of one row or column, in one step."""
        terms, values = self._product.terms, []
        factor = factor.substitute(self._batch | _place(loops, _within(position, _extent(loops))))
        run = math.gcd(_extent(terms[-1:]), _TERMS)
        chunk = self._warp if self._step is None else self._step * self._tiling.splits + self._warp
        for part, offset in itertools.product(range(_TERMS // run), range(run)):
            at, count = (chunk * (_TERMS // run) + part) * _QUAD + self._member, self._terms // run
            value = factor.substitute(_place(terms, _within(at, count), run, offset), walk=True)
            values.append(value if at.vmax < count else (at < count).where(value, value.const_like(0)))
        return values

    def _sums(self) -> Iterator[tuple[UOp, UOp, UOp]]:
        """This thread's parts of the tile's sums, each after its row and column."""
        product, tiling = self._product, self._tiling
        first_row, first_column = self._tile_row * tiling.rows, self._tile_column * tiling.columns
        left = {
            row: self._loaded(product.left, product.rows, first_row + self._quad + row)
            for row in range(0, tiling.rows, _ROWS // 2)
        }
        for column in range(0, tiling.columns, _COLUMNS):
            right = self._loaded(product.right, product.columns, first_column + self._quad + column)
            for row in range(0, tiling.rows, _ROWS):
                upper, lower, sums = left[row], left[row + _ROWS // 2], UOp.const((0.0,) * 4, dtypes.float)
                for at in (0, 4):  # the order of a thread's values is the one that `mma.m16n8k16` prescribes
                    pairs = (*upper[at : at + 2], *lower[at : at + 2], *upper[at + 2 : at + 4], *lower[at + 2 : at + 4])
                    sums = UOp.wmma(UOp.stack(*pairs), UOp.stack(*right[at : at + 4]), sums, _CORE, "CUDA", _WARP)
                sums = sums if self._step is None else sums.reduce(self._step, arg=Ops.ADD)
                for at in range(4):
                    yield self._quad + row + at // 2 * 8, self._member * 2 + column + at % 2, sums.index(at)

    def stores(self) -> Iterator[UOp]:
        """Once the warps have met, each thread finishes a few neighbours in one row."""
        product, tiling = self._product, self._tiling
        width = tiling.columns + _SKEW
        parts = UOp.placeholder((tiling.splits * tiling.rows * width,), dtypes.float, 0, AddrSpace.LOCAL)
        kept = (
            parts.index((self._warp * tiling.rows + row) * width + column).store(value)
            for row, column, value in self._sums()
        )
        parts = parts.after(UOp.group(*kept))

        share = max(1, tiling.rows * tiling.columns // (_WARP * tiling.splits))
        thread = self._warp * _WARP + self._quad * _QUAD + self._member
        row, group = thread // (tiling.columns // share), thread % (tiling.columns // share)
        output_row, run = self._tile_row * tiling.rows + row, math.gcd(_extent(product.columns[-1:]), share)
        place = self._batch | _place(product.rows, _within(output_row, self._rows))
        for member in range(share):
            first = _within(row, tiling.rows) * width + group * share + member
            total = functools.reduce(
                operator.add, (parts.index(first + warp * tiling.rows * width) for warp in range(tiling.splits))
            )
            total = math.prod(product.scales, start=total)
            at = (self._tile_column * (tiling.columns // share) + group) * (share // run) + member // run
            column = _place(product.columns, _within(at, self._columns // run), run, member % run)
            target, value = product.store.substitute(place | column | {product.total: total}, walk=True).src
            is_inside = (row < tiling.rows) & (output_row < self._rows) & (at < self._columns // run)
            buffer, index = target.src
            yield buffer.index(index.get_idx().valid(index.get_valid() & is_inside)).store(value)


def written(product: Product, tiling: WarpTiling) -> UOp:
    """Gives a finished tree, which tinygrad lowers without applying options."""
    name = "_".join(map(str, ("product", *product.shape)))
    tree: UOp = UOp.sink(*_Writer(product, tiling).stores(), arg=KernelInfo(name=name)).rtag(1)
    return tree
