"""Lowers a kernel with a Tiling to a program for tinygrad's CPU device."""

import functools
from collections.abc import Mapping
from typing import Any

from tinygrad import codegen
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.helpers import Target
from tinygrad.renderer import Renderer, cstyle
from tinygrad.uop.ops import UOp, graph_rewrite

from stages.accelerate.kernels.cpu.cpu_tiling import Tiling, VectorUnit
from stages.accelerate.kernels.cpu.exponential import short_exp2
from stages.accelerate.kernels.cpu.vector_source import LoopTile, vector_source

CLANG_RENDERER: Any = getattr(cstyle, "ClangJITRenderer", cstyle.ClangRenderer)  # older trees compile with the former
_PROBE = """
#if defined(__AVX512F__)
const char unit[] = "unit 16 32 ";
#elif defined(__AVX__)
const char unit[] = "unit 8 16 ";
#elif defined(__aarch64__)
const char unit[] = "unit 4 32 ";
#else
const char unit[] = "unit 4 16 ";
#endif
"""


@functools.cache
def vector_unit(renderer: Renderer) -> VectorUnit:
    """Asks the compiler, which alone knows what the target's architecture, `native` included, stands for."""
    lanes, registers = renderer.compiler.compile_cached(_PROBE).partition(b"unit ")[2].split()[:2]
    return VectorUnit(int(lanes), int(registers))


class _TiledRenderer(CLANG_RENDERER):  # type: ignore[misc]
    supports_float4 = False  # keeps the lowered program scalar

    def __init__(self, target: Target, tiles: Mapping[int, LoopTile]) -> None:
        super().__init__(target)
        self._tiles = tiles

    def render(self, uops: list[UOp]) -> str:
        return vector_source(uops, self._tiles, self)


def lower_tiled(kernel: Scheduler, tiling: Tiling) -> UOp:
    """May raise NotVectorisable."""
    loops = kernel.rngs
    # tinygrad nests loops in the order of their numbers.
    first = max(loop.arg[0] for loop in loops) + 1
    numbers = {axis: first + depth for depth, axis in enumerate(tiling.order)}
    renumbered = {loop: loop.replace(arg=(numbers[axis], loop.arg[-1])) for axis, loop in enumerate(loops)}
    tiles = {
        number: LoopTile(tiling.tiles[axis], tiling.lanes if axis == tiling.vector else 1)
        for axis, number in numbers.items()
    }
    tree = Scheduler(graph_rewrite(kernel.ast.substitute(renumbered), short_exp2), kernel.ren).get_optimized_ast()
    program: UOp = codegen.do_to_program(tree, _TiledRenderer(kernel.ren.target, tiles))
    return program
