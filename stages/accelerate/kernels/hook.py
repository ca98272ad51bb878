"""Gives each kernel its options just before tinygrad lowers it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tinygrad import codegen
from tinygrad.codegen.opt import KernelOptError
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from stages.accelerate import generations, patches
from stages.accelerate.kernels.choices import Options, candidates, from_text, is_tiled
from stages.accelerate.kernels.cpu.cpu_lowering import lower_tiled
from stages.accelerate.kernels.cpu.cpu_tiling import Tiling
from stages.accelerate.kernels.cpu.vector_values import NotVectorisable
from stages.accelerate.kernels.loop_nest import read_nest, simplify
from stages.accelerate.option_text import kernel_key
from stages.process.channel import channel


def with_options(tree: UOp, options: Options) -> UOp:
    """The tree's key covers the options, so whatever caches lowered programs can go by it."""
    return tree.replace(arg=replace(tree.arg, opts_to_apply=(options,) if isinstance(options, Tiling) else options))


def _tiling(tree: UOp) -> Tiling | None:
    return next((option for option in tree.arg.opts_to_apply or () if isinstance(option, Tiling)), None)


def lower(tree: UOp, renderer: Renderer) -> UOp:
    """Compiles a tree that has its options. tinygrad alone cannot lower one that has a Tiling."""
    if tiling := _tiling(tree):
        tree = with_options(tree, None)
        try:
            return lower_tiled(simplify(tree, renderer), tiling)
        except NotVectorisable:
            pass
    program: UOp = codegen.do_to_program(tree, renderer)
    return program


def _tuned(kernel: Scheduler, text: str) -> Options:
    options = from_text(text)
    if isinstance(options, Tiling):
        if not is_tiled(kernel.ren) or not (nest := read_nest(kernel)) or not options.fits(nest):
            raise ValueError("its tiles do not fit the kernel")
    elif options:
        trial = kernel.copy()
        for option in options:
            trial.apply_opt(option)
    return options


@dataclass
class Chooser:
    """`tuning` has the text of some kernels' options, by kernel key."""

    tuning: Mapping[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # the key of each kernel that was met
    chosen: dict[UOp, UOp] = field(default_factory=dict)  # each kernel that was met, and the same with its options

    def choose(self, tree: UOp, renderer: Renderer) -> UOp:
        if tree not in self.chosen:
            self.chosen[tree] = with_options(tree, self._options(tree, renderer))
        return self.chosen[tree]

    def entry_of(self, tree: UOp, renderer: Renderer) -> str:
        """Gives the kernel's tuning entry, and notes its name, since a kernel from the cache never reaches `choose`."""
        self.names.add(key := kernel_key(tree))
        if entry := self.tuning.get(key, ""):
            self.choose(tree, renderer)  # this warns if the entry no longer applies
        return entry

    def _options(self, tree: UOp, renderer: Renderer) -> Options:
        kernel, key = simplify(tree, renderer), kernel_key(tree)
        self.names.add(key)
        if key in self.tuning:
            try:
                return _tuned(kernel, self.tuning[key])
            except (ValueError, KernelOptError) as error:
                channel.note(f"skipped the tuning entry of kernel {key}, which no longer applies: {error}")
        return next(candidates(kernel))


def _takes_our_options(tree: UOp) -> bool:
    """False for a kernel that has options already, or whose options the target asks tinygrad to search for."""
    return tree.op is Ops.SINK and tree.tag is None and tree.arg.opts_to_apply is None and not tree.arg.beam


@contextmanager
def choosing(choose: Callable[[UOp, Renderer], UOp], lower: Callable[[UOp, Renderer], UOp] = lower) -> Iterator[None]:
    """Meanwhile, `choose` gives kernels their options. `lower` compiles tiled ones, and tinygrad the rest."""

    def lower_and_compile(original: Callable[..., UOp], linear: UOp, *more: Any, **options: Any) -> UOp:
        calls = {}
        for call, renderer in generations.kernels_to_lower(linear).items():
            tree = choose(call.src[0], renderer) if _takes_our_options(call.src[0]) else call.src[0]
            key = codegen.to_program_key(tree, renderer)
            if _tiling(tree) and key not in codegen.to_program_cache:
                codegen.to_program_cache[key] = lower(tree, renderer)
            calls[call] = call.replace(src=(tree, *call.src[1:]))
        return original(linear.replace(src=tuple(calls.get(call, call) for call in linear.src)), *more, **options)

    def lower_one(original: Callable[..., UOp], tree: UOp, renderer: Renderer) -> UOp:
        """Until late August 2026, tinygrad lowers one kernel at a time."""
        with patches.LOWER_ONE.replaced(original):  # `lower` calls it in turn
            is_ours = is_tiled(renderer) and _takes_our_options(tree)
            return lower(choose(tree, renderer), renderer) if is_ours else original(tree, renderer)

    is_batched = patches.LOWER_ALL.exists()
    with patches.LOWER_ALL.wrapped(lower_and_compile) if is_batched else patches.LOWER_ONE.wrapped(lower_one):
        yield


def look() -> None:
    if not hasattr(codegen, "do_to_program"):  # our CPU kernels need only that function
        patches.LOWER_ALL.current  # noqa: B018


@contextmanager
def giving_options(tuning: Mapping[str, str], names: set[str]) -> Iterator[Callable[[UOp, Renderer], str]]:
    chooser = Chooser(tuning, names)
    with choosing(chooser.choose):
        yield chooser.entry_of
