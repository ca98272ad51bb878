"""How a product is divided among blocks and warps: the ways that there are, and a guess at how long each takes."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stages.accelerate.cuda.kernel import PROCESSORS, Gpu

_REGISTERS = 1 << 16  # of a processor
_OTHER_REGISTERS = 56  # that a thread needs beside its sums


@dataclass(frozen=True)
class Problem:
    batches: int
    rows: int
    columns: int
    chunks: int  # of 16 bytes, in each row
    is_half: bool
    is_plain: bool = False  # whether both operands are matrices that the copy engine can read


@dataclass(frozen=True)
class Tiling:
    """A block computes a tile of `rows` by `columns`. One frame has few results and long sums, so sums are shared."""

    rows: int
    columns: int
    row_warps: int  # how many warps divide the tile's rows among them
    column_warps: int
    by_warpgroups: bool  # whether four warps multiply together, as only Hopper's can
    slices: int  # how many teams of warps in a block share each sum
    peers: int  # how many blocks of a cluster do
    by_engine: bool = False  # whether Hopper's copy engine fills shared memory, and not the threads
    stages: int = 0  # how many steps fit into shared memory

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps * self.slices

    @property
    def step_bytes(self) -> int:
        return 128 * (self.rows + self.columns) * self.slices

    @property
    def shared_bytes(self) -> int:
        sums = 4 * self.slices * self.rows * (self.columns + 4)
        return max(self.stages * self.step_bytes, sums) + 8 * self.stages * self.by_engine

    def steps(self, problem: Problem) -> int:
        return math.ceil(problem.chunks / (8 * self.slices * self.peers))

    def ahead(self, problem: Problem) -> int:
        """How many steps are being copied. Meanwhile one is multiplied, and a warpgroup's last one may still be."""
        held = 2 if self.by_warpgroups and not self.by_engine else 1
        return self.stages if self.steps(problem) <= self.stages else self.stages - held

    def blocks(self, problem: Problem) -> int:
        tiles = math.ceil(problem.rows / self.rows) * math.ceil(problem.columns / self.columns)
        return problem.batches * tiles * self.peers


def _shapes(problem: Problem, gpu: Gpu) -> Iterator[tuple[int, int, int, int, bool]]:
    """The first five fields of each tiling. A warpgroup's tile can have any multiple of 8 rows, to waste few."""
    for rows, columns in itertools.product((8, 16, 32, 64, 128), (16, 32, 64, 128)):
        if rows < 2 * problem.rows + 8 and columns < 2 * problem.columns + 16:
            for row_warps, column_warps in {(max(rows // side, 1), max(columns // side, 1)) for side in (16, 32)}:
                yield rows, columns, row_warps, column_warps, False
    if gpu.is_hopper and problem.is_half and problem.rows >= 24:
        evenly = {8 * math.ceil(problem.rows / tiles / 8) for tiles in range(1, problem.rows // 24 + 1)}
        for rows, groups in itertools.product(sorted(each for each in evenly if each <= 256), (1, 2, 3, 4)):
            if 64 * groups < problem.columns + 64:
                yield rows, 64 * groups, 1, 4 * groups, True


def candidates(problem: Problem, gpu: Gpu) -> Iterator[Tiling]:
    peer_counts = (1, 2, 4, 8) if gpu.is_hopper else (1,)
    sharings = itertools.product((1, 2, 4, 8, 16), peer_counts, {False, problem.is_plain})
    for shape, (slices, peers, by_engine) in itertools.product(_shapes(problem, gpu), sharings):
        tiling = Tiling(*shape, slices, peers, by_engine)
        if by_engine and (not tiling.by_warpgroups or problem.chunks % (8 * slices * peers)):
            continue
        registers = tiling.rows * tiling.columns * slices + _OTHER_REGISTERS * tiling.threads
        if tiling.threads > 512 or registers > _REGISTERS or 4 * slices * peers > problem.chunks + 3:
            continue
        if peers > 1 and tiling.blocks(problem) > PROCESSORS * 2:
            continue
        # Blocks that share a processor also share its memory.
        room = gpu.shared // min(math.ceil(tiling.blocks(problem) / PROCESSORS), 2) - 1024
        for stages in {min(tiling.steps(problem), limit // tiling.step_bytes, 8) for limit in (room, gpu.shared)}:
            staged = replace(tiling, stages=stages)
            if staged.ahead(problem) >= min(2, staged.steps(problem)) and staged.shared_bytes <= gpu.shared:
                yield staged


def microseconds(problem: Problem, tiling: Tiling) -> float:
    """The numbers were fitted to 2,600 timings on an H200. Its choice took about 4% longer than the best."""
    blocks, steps, is_cluster = tiling.blocks(problem), tiling.steps(problem), tiling.peers > 1
    sums = tiling.rows * tiling.columns * tiling.slices
    turns = math.ceil(blocks / (PROCESSORS if tiling.peers <= 2 else 112))  # large clusters leave processors idle
    at_once = min(228 * 1024 // (tiling.shared_bytes + 1024), _REGISTERS // (sums + _OTHER_REGISTERS * tiling.threads))
    waves, warps = math.ceil(turns / at_once), tiling.threads / 32

    per_sum = 2.65e-5 if tiling.by_warpgroups else 5.66e-5 if problem.is_half else 17.5e-5
    per_byte, opening = 7.03e-6 * turns + 1.92e-6 * blocks / PROCESSORS, 0.0
    if tiling.by_engine:  # the L2 cache is then the limit, which all processors share
        per_sum, per_byte, opening = 1.96e-5, 0.77e-6 * turns + 6.7e-6 * blocks / PROCESSORS, 0.54 * (1 + is_cluster)
    multiplying, loading = steps * sums * per_sum, steps * tiling.step_bytes * per_byte
    waiting = steps * (0.136 + 0.106 / tiling.ahead(problem))
    waiting += 0 if tiling.by_warpgroups else 0.664 * multiplying / warps
    storing = turns * (4.05e-5 + 9.12e-5 * is_cluster) + waves * 53.8e-5 / (warps * tiling.slices * tiling.peers)
    starting = waves * (opening + 0.055 + 0.772 * is_cluster) + 0.03 * turns * warps
    return 1.39 + starting + math.hypot(loading, turns * multiplying, waves * waiting) + sums * storing


@functools.cache
def best(problem: Problem, gpu: Gpu) -> Tiling:
    return min(candidates(problem, gpu), key=lambda each: microseconds(problem, each))
