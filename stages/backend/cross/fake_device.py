"""Devices that compile as the real ones do, keep their memory on the host, and run each kernel's host emulator."""

import ctypes
import functools
import math
import mmap
import platform
from dataclasses import dataclass
from typing import Any

from tinygrad.device import Allocator, BufferSpec, Compiled, Device, Program, TinyELF
from tinygrad.engine import realize
from tinygrad.engine.jit import GraphRunner, MultiGraphRunner
from tinygrad.helpers import DEV, Target, fromimport, mv_address, to_mv
from tinygrad.runtime.ops_cpu import CPUProgram
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.uop import Ops
from tinygrad.uop.ops import PatternMatcher, UOp, UPat

from stages.backend.cross.emulator import twin_source

# Emulators compute part of what is stored (kernels that read only weights), so every host must compute the same.
_HOST_ARCH = ["x86_64", "x86-64-v3"] if platform.machine() == "x86_64" else ["arm64", "generic"]
_GROUP_LIMITS = (16, 128, 64)  # along each axis


class _HostMemory(Allocator[Any]):
    def _alloc(self, size: int, options: BufferSpec) -> memoryview:
        return to_mv(options.external_ptr, size) if options.external_ptr else memoryview(mmap.mmap(-1, size))

    def _as_buffer(self, memory: memoryview) -> memoryview:
        return memory

    def _copyin(self, dest: memoryview, src: memoryview) -> None:
        dest[:] = src.cast("B")

    def _copyout(self, dest: memoryview, src: memoryview) -> None:
        dest.cast("B")[:] = src

    def _offset(self, buf: memoryview, size: int, offset: int) -> memoryview:
        return buf[offset : offset + size]


@functools.cache
def _load(source: str) -> CPUProgram:
    code = ClangCompiler(_HOST_ARCH).compile_cached(source)
    return CPUProgram(None, TinyELF(code, "emulator", Target(), ()))  # type: ignore[arg-type]


class _TwinProgram(Program[Any]):
    def __init__(self, dev: Compiled, obj: Any) -> None:
        self.program: UOp = obj.program
        self.is_gpu = dev.renderer.has_local

    @functools.cached_property
    def emulator(self) -> CPUProgram:
        return _load(twin_source(self.program) if self.is_gpu else self.program.src[2].arg)

    def __call__(self, *bufs: memoryview, **launch: Any) -> None:
        groups = launch["global_size"]
        # A CPU kernel is called once for each core, whose number is the variable that has no value.
        for core in range(1 if self.is_gpu else groups[0]):
            values = [core if value is None else value for value in launch["vals"]]
            arguments = [*(groups if self.is_gpu else ()), *map(mv_address, bufs), *values]
            self.emulator.fxn(*map(ctypes.c_uint64, arguments))


class _InOrder(GraphRunner):
    def __call__(self, input_uops: tuple[UOp, ...], var_vals: dict[str, int], wait: bool = False) -> None:
        realize.run_linear(self.linear, var_vals, input_uops, update_stats=False, jit=True)


class _InOrderWithCopies(_InOrder, MultiGraphRunner):
    pass


@dataclass(frozen=True)
class _Kind:
    """The graph decides which calls the pickle batches, so it must accept none that the real device's would refuse."""

    module: str
    renderer: str
    graph: type[GraphRunner] | None
    # The largest group that is sure to launch under NOLOCALS. An Adreno takes 128 threads whatever their registers.
    # For the others, tinygrad declares such a kernel with a bound of one thread.
    safe_threads: int = 1


_KINDS = {
    "CPU": _Kind("cstyle", "ClangRenderer", None),
    "CUDA": _Kind("cstyle", "CUDARenderer", _InOrderWithCopies),
    "QCOM": _Kind("nir", "IR3Renderer", _InOrder, safe_threads=128),
    "AMD": _Kind("llvmir", "AMDLLVMRenderer", _InOrder),
}


class FakeDevice(Compiled):
    def __init__(self, device: str) -> None:
        kind = _KINDS[device.partition(":")[0]]
        renderer = fromimport(f"tinygrad.renderer.{kind.module}", kind.renderer)
        super().__init__(device, _HostMemory(self), [renderer], _TwinProgram, kind.graph)
        self.safe_threads = kind.safe_threads


def _guess_local_size(call: UOp, prg: UOp) -> UOp | None:
    """tinygrad times work-group sizes on the GPU. Without one, take a size that is sure to launch."""
    if prg.arg.local_size is None and isinstance(device := Device[str(prg.device)], FakeDevice):
        sizes: list[int] = []
        for items, most in zip(prg.arg.global_size, _GROUP_LIMITS, strict=True):
            room = min(most, device.safe_threads // math.prod(sizes))
            sizes.append(max(size for size in range(1, room + 1) if items % size == 0))
        realize.local_size_cache.setdefault(prg.key, tuple(sizes))
    return realize.optimize_local_size(call, prg)


def install() -> None:
    """Stands in for every device that DEV names. Call it once, before any of them opens."""
    # One class each, because tinygrad batches together only the devices of one class.
    classes = {target.device: type(f"{target.device}FakeDevice", (FakeDevice,), {}) for target in DEV.value}
    real_class, to_elf = Device.get_class, UOp.to_elf

    def to_elf_with_program(program: UOp) -> TinyELF:
        elf = to_elf(program)
        vars(elf)["program"] = program
        return elf

    vars(Device)["get_class"] = lambda name: classes.get(name.partition(":")[0]) or real_class(name)
    UOp.to_elf = to_elf_with_program  # type: ignore[method-assign, assignment]
    kernel_call = UPat(Ops.CALL, src=(UPat(Ops.PROGRAM, name="prg"),), name="call", allow_any_len=True)
    realize.pm_optimize_local_size = PatternMatcher([(kernel_call, _guess_local_size)])
