"""The core's only way into the wings, stages/accelerate and stages/emulate, which use tinygrad's private names.

Each function imports its wing as it is called, so the core works where a wing is missing or does not fit the tinygrad.
Call one only where its capability is on. stages/protocol/capabilities.py lists them, and stages/probe tries them.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO

from stages.protocol.capabilities import PROVIDERS, Capability
from stages.protocol.messages import Context

if TYPE_CHECKING:
    from modelkiln_runtime.format.interface import Interface
    from modelkiln_runtime.format.toolchain import Toolchain
    from modelkiln_runtime.run.unit import Unit
    from stages.accelerate.beam import Search
    from stages.compile.compiler import Compiler, Recipe
    from stages.protocol.tune import Tune
    from stages.protocol.validate import Launch


def look(capability: Capability) -> None:
    """Raises an exception if the wing is missing, or the tinygrad lacks a name that the capability uses."""
    importlib.import_module(PROVIDERS[capability].module).look()


@functools.cache
def preload(without: frozenset[str]) -> None:
    """A fork server imports the wings once for all its stages. The probe reports those that cannot be imported."""
    for capability, provider in PROVIDERS.items():
        with contextlib.suppress(Exception):
            if capability not in without:
                importlib.import_module(provider.module)


# Before a device opens, these change tinygrad for the rest of the process.


def repair_kernels(context: Context) -> None:
    """Mends known faults of tinygrad's textures, and makes the binaries of Mesa's compiler repeatable."""
    from stages.accelerate import repairs

    repairs.install()


def cache_binaries(context: Context) -> None:
    """Keeps what the device's compiler makes of each kernel's source, for later builds."""
    from stages.accelerate import disk_cache

    disk_cache.use_our_cache(context)


def start_quickly(context: Context, checking: bool = False) -> None:
    """Keeps what tinygrad works out anew in every process. With `checking`, what was kept is compared instead."""
    from stages.accelerate import quick_start

    quick_start.install(context, checking)


def emulator() -> ModuleType:
    """The module that opens stand-ins for devices that are not here."""
    from stages.emulate import opening

    return opening


# These take part in a compile.


def relink(compiler: "Compiler", recipe: "Recipe") -> Any:
    """Gives the recipe's JIT. Where its architecture was compiled before, only the weights are put in."""
    from stages.accelerate import relinking

    return relinking.relinked(compiler, recipe)


def choosing_kernel_options(compiler: "Compiler") -> AbstractContextManager[Callable[[Any, Any], str]]:
    """Meanwhile, kernels get our options in place of tinygrad's. It yields a lookup of a kernel's tuning entry."""
    from stages.accelerate.kernels import hook

    return hook.giving_options(compiler.tuning or {}, compiler.tally.names)


def caching_kernels(compiler: "Compiler", entry_of: Callable[[Any, Any], str] | None) -> AbstractContextManager[None]:
    """Meanwhile, compiled kernels come from the cache and go to it."""
    from stages.accelerate import kernel_cache

    return kernel_cache.keeping_kernels(compiler.context, entry_of, compiler.tally)


def replaying_search(found: Mapping[str, str]) -> AbstractContextManager[None]:
    """Meanwhile, kernels get the options that tinygrad's search found for them."""
    from stages.accelerate import beam

    return beam.replaying(found)


def keeping_calls() -> AbstractContextManager[None]:
    """Meanwhile, a JIT that is captured keeps the plain calls from which `write_sptg` describes it."""
    from stages.accelerate import sptg_writer

    return sptg_writer.keeping_calls()


def with_cuda_kernels(graph: Callable[..., Any], context: Context) -> Callable[..., Any]:
    """Gives a function like an OnnxRunner's call, whose layers are our own kernels wherever we have one."""
    from stages.accelerate.cuda import fusing, nvrtc

    return lambda inputs: fusing.fused(graph, inputs, context.tools.device, nvrtc.gpu_of(context.tools.arch))


def as_one_cuda_graph() -> AbstractContextManager[object]:
    """Meanwhile, a JIT that is captured gets all its kernels into one batch, which takes the least Python to launch."""
    from stages.accelerate.cuda import program

    return program.as_one_graph()


def check_cuda_kernels(context: Context) -> None:
    """Raises an exception unless the GPU gets a large product of ours right."""
    from stages.accelerate.cuda import fusing, nvrtc

    fusing.check(context.tools.device, nvrtc.gpu_of(context.tools.arch))


def dump_canonically(value: Any, file: BinaryIO, container: str) -> None:
    """Writes a pickle whose bytes follow from its content alone."""
    from stages.accelerate import pickling

    pickling.dump(value, file, container)


def tune(params: "Tune", context: Context) -> None:
    from stages.accelerate import tuner

    tuner.tune(params, context)


def kernel_search(context: Context) -> "Search":
    from stages.accelerate import beam

    return beam.Search(context)


# These look into a finished JIT.


def count_kernels(jit: Any) -> int:
    """The kernels that one call launches. It raises an exception where it cannot be sure."""
    from stages.accelerate import counting

    return counting.count_kernels(jit)


def count_operations() -> int:
    """tinygrad's estimate of the arithmetic in all the calls that this process has made."""
    from stages.accelerate import counting

    return counting.count_operations()


def count_held_bytes() -> int:
    """The memory that this process's buffers take on their devices."""
    from stages.accelerate import counting

    return counting.count_held_bytes()


def with_used_memory(tools: "Toolchain") -> AbstractContextManager[None]:
    """Meanwhile, new buffers are filled with NaN."""
    from stages.accelerate import used_memory

    return used_memory.with_used_memory(tools)


def list_launches(jit: Any) -> list["Launch"]:
    """Each kernel that one call launches, in order, with what can be counted of its work."""
    from stages.accelerate import counting

    return counting.launches_of(jit)


def list_buffers(jit: Any) -> list[list[Any]]:
    """For each of those launches, the buffers that it is given and that the JIT brought along filled."""
    from stages.accelerate import counting

    return counting.buffers_of(jit)


def time_kernels(unit: "Unit") -> list[float]:
    """The milliseconds of each of those launches, on the inputs that the unit has."""
    from stages.accelerate import kernel_times

    return kernel_times.kernel_times(unit)


def write_sptg(units: Mapping[Any, "Unit"], extras: Mapping[Any, Any], file: BinaryIO, is_emulated: bool) -> None:
    from stages.accelerate import sptg_writer

    sptg_writer.dump(units, extras, file, is_emulated)


def check_sptg(file: BinaryIO, jits: Mapping[Any, Any]) -> None:
    """Raises a KilnError unless sunnypilot's loader would find these JITs, and their weights, under these keys."""
    from stages.accelerate import sptg_check

    sptg_check.check(file, jits)


def load_sptg_for_emulator(file: BinaryIO, jits: list[Any]) -> Any:
    """An emulator cannot run the binaries in the file, so it takes their programs from the JITs that were written."""
    from stages.accelerate import sptg_writer

    return sptg_writer.load_for_emulator(file, jits)


def make_retargetable(jit: Any) -> None:
    """Takes the machine code out of the JIT's programs for the processor, and leaves their source."""
    from stages.accelerate import retargeting

    retargeting.strip(jit)


def retarget(jit: Any) -> None:
    """Compiles those programs again, as openpilot does when it loads such a JIT."""
    from modelkiln_runtime.fast import compiling

    compiling.retarget(jit)


def write_thneed(unit: "Unit", interface: "Interface", path: Path, binaries: bool) -> None:
    from stages.accelerate import thneed_queue

    thneed_queue.write(unit, interface, path, binaries)
