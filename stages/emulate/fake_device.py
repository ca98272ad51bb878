"""What every fake device does: it takes the real one's name, batches as that would, and guesses work groups."""

import contextlib
import math
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tinygrad.device
from tinygrad.device import Compiled, Device
from tinygrad.engine import jit, realize
from tinygrad.uop import Ops
from tinygrad.uop.ops import PatternMatcher, UOp, UPat

from modelkiln_runtime.errors import first_line
from stages.accelerate.patches import Patch
from stages.protocol.describe import EmulatorFailed

_TIME_GROUPS = Patch("tinygrad.engine.realize:optimize_local_size", "tinygrad.codegen.opt.search:optimize_local_size")
_MAKE_ELF = Patch("tinygrad.device:TinyELF.from_program", "tinygrad.uop.ops:UOp.to_elf")
_GROUP_LIMITS = (16, 128, 64)  # along each axis
ADRENO_THREADS = 128  # an Adreno launches a group of this size however many registers the kernel uses


class FakeDevice(Compiled):
    # This is the largest group that is sure to launch under NOLOCALS. Except for an Adreno, tinygrad declares such a
    # kernel with a bound of one thread.
    safe_threads = 1


def can_batch() -> bool:
    """Whether a pickle holds batches as mere lists of calls, as it does from late April 2026 to tinygrad 0.14."""
    return hasattr(getattr(jit, "GraphRunner", None), "supports_uop") and hasattr(realize, "get_runtime")


def batch_runner(with_copies: bool = False) -> type:
    """Makes a graph class. It decides which calls are batched, so it must accept none that the real one refuses."""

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
    """tinygrad times the sizes of work groups on the GPU. Without a GPU, this takes a size that is sure to launch."""
    if not _TIME_GROUPS.exists():  # it went with NOLOCALS, after tinygrad 0.14
        return
    if hasattr(realize, "pm_optimize_local_size"):
        kernel_call = UPat(Ops.CALL, src=(UPat(Ops.PROGRAM, name="prg"),), name="call", allow_any_len=True)
        realize.pm_optimize_local_size = PatternMatcher([(kernel_call, _guess_local_size)])
    else:  # until April 2026, when only an Adreno can be faked
        _TIME_GROUPS.set(lambda program, items, *_: _safe_group(items, ADRENO_THREADS))


def _attach_programs() -> None:
    """Since August 2026 a device is given only a kernel's binary and signature. A fake one needs the whole program."""
    if not _MAKE_ELF.exists():
        return
    make_elf = _MAKE_ELF.current

    def with_program(program: UOp) -> Any:
        elf = make_elf(program)
        vars(elf)["program"] = program
        return elf

    _MAKE_ELF.set(with_program)


def _launch_kernels_directly(*devices: str) -> None:
    """After 0.14, tinygrad turns the calls of each device in HCQ_DEVS into packets, which only the hardware can run."""
    queued = frozenset(vars(tinygrad.device).get("HCQ_DEVS", ()))
    if queued:
        for name, module in list(sys.modules.items()):  # each module that imported the set has a name for it
            if name.startswith("tinygrad.") and vars(module).get("HCQ_DEVS") == queued:
                vars(module)["HCQ_DEVS"] = queued - set(devices)


@contextlib.contextmanager
def blaming_the_emulator() -> Iterator[None]:
    """A build takes any unforeseen exception for tinygrad's, and would look for a node of the model to blame."""
    try:
        yield
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise EmulatorFailed(
            f"the emulator cannot run a kernel of this tinygrad ({type(error).__name__}: {first_line(error)}): "
            "build on the device, without `cross`"
        ) from error


def install(kinds: Mapping[str, type[FakeDevice]]) -> None:
    """`kinds` has a fake class for each real device's name. Call this once, before any of those devices opens."""
    # Each device gets a class of its own, because tinygrad batches together only the devices of one class.
    classes = {name: type(f"{name}Device", (kind,), {}) for name, kind in kinds.items()}
    if real_class := getattr(Device, "get_class", None):
        vars(Device)["get_class"] = lambda name: classes.get(name.partition(":")[0]) or real_class(name)
    else:  # until July 2026
        for name, kind in classes.items():
            module = types.ModuleType(f"tinygrad.runtime.ops_{name.lower()}")
            setattr(module, kind.__name__, kind)
            sys.modules[module.__name__] = module
    _attach_programs()
    if not can_batch():
        _launch_kernels_directly(*kinds)
    _guess_work_groups()
