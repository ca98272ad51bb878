"""A kernel's possible options on its device, and how they are spelt in the tuning file."""

import re
from collections.abc import Iterator

from tinygrad.codegen.opt import Opt
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.renderer import Renderer

from stages.accelerate.kernels.cpu.cpu_lowering import CLANG_RENDERER, vector_unit
from stages.accelerate.kernels.cpu.cpu_tiling import Tiling, ranked_tilings
from stages.accelerate.kernels.loop_nest import read_nest
from stages.accelerate.option_text import integers, numbers, options_from_text, options_to_text

Options = Tiling | tuple[Opt, ...] | None  # None leaves the choice to tinygrad

_TINYGRAD = "tinygrad"
_TILING = re.compile(r"order=([\d,]+) tiles=([\d,]+) vector=(\d+)x(\d+)")


def is_tiled(renderer: Renderer) -> bool:
    return type(renderer) is CLANG_RENDERER


def candidates(kernel: Scheduler) -> Iterator[Options]:
    """Yields the default, and then what the tuner should try, the most promising first. There may be repeats."""
    nest, renderer = read_nest(kernel), kernel.ren
    if nest and nest.sizes and is_tiled(renderer):
        yield from ranked_tilings(nest, vector_unit(renderer))
    yield None


def to_text(options: Options) -> str:
    if options is None:
        return _TINYGRAD
    if isinstance(options, Tiling):
        order, tiles = numbers(options.order), numbers(options.tiles)
        return f"order={order} tiles={tiles} vector={options.vector}x{options.lanes}"
    return options_to_text(options)


def from_text(text: str) -> Options:
    """Raises ValueError for text that spells no options."""
    if text == _TINYGRAD:
        return None
    if match := _TILING.fullmatch(text):
        return Tiling(integers(match[1]), integers(match[2]), int(match[3]), int(match[4]))
    return options_from_text(text)
