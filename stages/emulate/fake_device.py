"""What every fake device does: it takes the real one's name, batches as that would, and guesses work groups."""

import math
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from tinygrad.device import Compiled, Device
from tinygrad.engine import jit, realize
from tinygrad.uop import Ops
from tinygrad.uop.ops import PatternMatcher, UOp, UPat

from stages.accelerate.patches import Patch

_TIME_GROUPS = Patch("tinygrad.engine.realize:optimize_local_size", "tinygrad.codegen.opt.search:optimize_local_size")
_GROUP_LIMITS = (16, 128, 64)  # along each axis
ADRENO_THREADS = 128  # which it takes whatever their registers


class FakeDevice(Compiled):
    # The largest group that is sure to launch under NOLOCALS. Except for an Adreno, tinygrad declares such a kernel
    # with a bound of one thread.
    safe_threads = 1


def can_batch() -> bool:
    """Whether a pickle holds batches as mere lists of calls, as it does from late April 2026 to tinygrad 0.14."""
    return hasattr(getattr(jit, "GraphRunner", None), "supports_uop") and hasattr(realize, "get_runtime")


def batches(with_copies: bool = False) -> type:
    """A graph class. It decides which calls a pickle batches, so it must accept none that the real one refuses."""

    def run(graph: Any, input_uops: tuple[UOp, ...], var_vals: dict[str, int], wait: bool = False) -> None:
        realize.run_linear(graph.linear, var_vals, input_uops, update_stats=False, jit=True)

    return type("InOrder", (jit.MultiGraphRunner if with_copies else jit.GraphRunner,), {"__call__": run})


def _safe_group(items: Sequence[int], threads: int) -> list[int]:
    sizes: list[int] = []
    for count, most in zip(items, _GROUP_LIMITS, strict=True):
        room = min(most, threads // math.prod(sizes))
        sizes.append(max(size for size in range(1, room + 1) if count % size == 0))
    return sizes


def _guess_local_size(call: UOp, prg: UOp) -> UOp | None:
    if prg.arg.local_size is None and isinstance(device := Device[str(prg.device)], FakeDevice):
        realize.local_size_cache.setdefault(prg.key, tuple(_safe_group(prg.arg.global_size, device.safe_threads)))
    return realize.optimize_local_size(call, prg)


def _guess_work_groups() -> None:
    """tinygrad times their sizes on the GPU. Without one, take a size that is sure to launch."""
    if not _TIME_GROUPS.exists():  # it went with NOLOCALS, after tinygrad 0.14
        return
    if hasattr(realize, "pm_optimize_local_size"):
        kernel_call = UPat(Ops.CALL, src=(UPat(Ops.PROGRAM, name="prg"),), name="call", allow_any_len=True)
        realize.pm_optimize_local_size = PatternMatcher([(kernel_call, _guess_local_size)])
    else:  # until April 2026, when only an Adreno can be faked
        _TIME_GROUPS.set(lambda program, items, *_: _safe_group(items, ADRENO_THREADS))


def _hand_over_programs() -> None:
    """Since August 2026, a device is given only a kernel's binary and its signature."""
    if to_elf := getattr(UOp, "to_elf", None):

        def with_program(program: UOp) -> Any:
            elf = to_elf(program)
            vars(elf)["program"] = program
            return elf

        UOp.to_elf = with_program  # type: ignore[method-assign, assignment]


def install(kinds: Mapping[str, type[FakeDevice]]) -> None:
    """By the name of the device that each stands in for. Call it once, before any of them opens."""
    # One class each, because tinygrad batches together only the devices of one class.
    classes = {name: type(f"{name}Device", (kind,), {}) for name, kind in kinds.items()}
    if real_class := getattr(Device, "get_class", None):
        vars(Device)["get_class"] = lambda name: classes.get(name.partition(":")[0]) or real_class(name)
    else:  # until July 2026
        for name, kind in classes.items():
            module = types.ModuleType(f"tinygrad.runtime.ops_{name.lower()}")
            setattr(module, kind.__name__, kind)
            sys.modules[module.__name__] = module
    _hand_over_programs()
    _guess_work_groups()
