"""A kernel's possible options on its device, and how they are spelt in the tuning file."""

import re
from collections.abc import Iterator

from tinygrad import helpers
from tinygrad.codegen.opt import Opt, OptOps
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer

from modelkiln_runtime.format.devices import facts_of
from stages.accelerate.kernels.cpu.cpu_lowering import vector_unit
from stages.accelerate.kernels.cpu.cpu_tiling import Tiling, ranked_tilings
from stages.accelerate.kernels.cuda.gpu_options import gpu_options
from stages.accelerate.kernels.cuda.warp_products import Product, WarpTiling, has_tensor_cores, tilings
from stages.accelerate.kernels.loop_nest import read_nest

Options = Tiling | WarpTiling | tuple[Opt, ...] | None  # None leaves the choice to tinygrad

_TINYGRAD, _NO_OPTIONS = "tinygrad", "none"
_TILING = re.compile(r"order=([\d,]+) tiles=([\d,]+) vector=(\d+)x(\d+)")
_WARP_TILING = re.compile(r"tile=(\d+)x(\d+) warps=(\d+)")


def is_tiled(renderer: Renderer) -> bool:
    return type(renderer) is ClangRenderer


def _is_for_adreno() -> bool:
    return bool(helpers.IMAGE or getattr(helpers, "NOLOCALS", 0))  # NOLOCALS is gone after tinygrad 0.14


def candidates(kernel: Scheduler) -> Iterator[Options]:
    """Yields the default, and then what the tuner should try, the most promising first. There may be repeats."""
    nest, renderer = read_nest(kernel), kernel.ren
    if nest and nest.sizes and is_tiled(renderer):
        yield from ranked_tilings(nest, vector_unit(renderer))
    elif nest and nest.sizes and renderer.has_local and not _is_for_adreno():
        if has_tensor_cores(renderer) and (product := Product.of(kernel.ast)):
            yield from tilings(product)
        options = gpu_options(kernel, nest)
        first = next(options, None)
        yield from (first, None) if facts_of(renderer.target.device).optimized else (None, first)
        yield from options
    yield None


def _numbers(values: int | tuple[int, ...] | None) -> str:
    return ",".join(map(str, values)) if isinstance(values, tuple) else str(values)


def to_text(options: Options) -> str:
    if options is None:
        return _TINYGRAD
    if isinstance(options, Tiling):
        order, tiles = _numbers(options.order), _numbers(options.tiles)
        return f"order={order} tiles={tiles} vector={options.vector}x{options.lanes}"
    if isinstance(options, WarpTiling):
        return f"tile={options.rows}x{options.columns} warps={options.splits}"
    return " ".join(f"{option.op.name}:{option.axis}:{_numbers(option.arg)}" for option in options) or _NO_OPTIONS


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def from_text(text: str) -> Options:
    """Raises ValueError for text that spells no options."""
    if text in (_TINYGRAD, _NO_OPTIONS):
        return None if text == _TINYGRAD else ()
    if match := _TILING.fullmatch(text):
        return Tiling(_integers(match[1]), _integers(match[2]), int(match[3]), int(match[4]))
    if match := _WARP_TILING.fullmatch(text):
        return WarpTiling(*map(int, match.groups()))
    options = []
    for word in text.split():
        if (
            not (match := re.fullmatch(r"([A-Z]+):(\d+):([1-9]\d*|-?\d+,\d+,\d+)", word))
            or match[1] not in OptOps.__members__
        ):
            raise ValueError(f"{word!r} is not an option")
        amounts = _integers(match[3])
        options.append(Opt(OptOps[match[1]], int(match[2]), amounts if len(amounts) > 1 else amounts[0]))
    return tuple(options)
