"""A fake device that compiles as the real one does, and runs host emulators. It needs tinygrad 0.14's internals."""

import ctypes
import functools
import platform
from typing import Any

from tinygrad.device import Compiled, Program, TinyELF
from tinygrad.helpers import Target, fromimport
from tinygrad.runtime.ops_cpu import CPUProgram
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.uop.ops import UOp

from stages.emulate.emulator import emulator_source
from stages.emulate.fake_device import ADRENO_THREADS, FakeDevice, batch_runner, blaming_the_emulator
from stages.emulate.host_memory import HostBuffer, HostBufferAllocator

# Emulators compute part of what is stored (kernels that read only weights), so every host must compute the same.
_HOST_ARCH = ["x86_64", "x86-64-v3"] if platform.machine() == "x86_64" else ["arm64", "generic"]
_RENDERERS = {
    "CPU": ("cstyle", "ClangRenderer"),
    "CUDA": ("cstyle", "CUDARenderer"),
    "QCOM": ("nir", "IR3Renderer"),
    "AMD": ("llvmir", "AMDLLVMRenderer"),
}


@functools.cache
def _load(source: str) -> CPUProgram:
    code = ClangCompiler(_HOST_ARCH).compile_cached(source)
    return CPUProgram(None, TinyELF(code, "emulator", Target(), ()))  # type: ignore[arg-type]


class _EmulatedProgram(Program[Any]):
    def __init__(self, dev: Compiled, obj: Any) -> None:
        self.program: UOp = obj.program
        self.is_gpu = dev.renderer.has_local

    @functools.cached_property
    def emulator(self) -> CPUProgram:
        return _load(emulator_source(self.program) if self.is_gpu else self.program.src[2].arg)

    @blaming_the_emulator()
    def __call__(self, *bufs: HostBuffer, **launch: Any) -> None:
        groups = launch["global_size"]
        # A CPU kernel is called once for each core, whose number is the variable that has no value.
        for core in range(1 if self.is_gpu else groups[0]):
            values = [core if value is None else value for value in launch["vals"]]
            arguments = [*(groups if self.is_gpu else ()), *(memory.address for memory in bufs), *values]
            self.emulator.fxn(*map(ctypes.c_uint64, arguments))


class EmulatedDevice(FakeDevice):
    def __init__(self, device: str) -> None:
        module, renderer = _RENDERERS[name := device.partition(":")[0]]
        renderers = [fromimport(f"tinygrad.renderer.{module}", renderer)]
        graph = None if name == "CPU" else batch_runner(with_copies=name == "CUDA")
        super().__init__(device, HostBufferAllocator(self), renderers, _EmulatedProgram, graph)
        if name == "QCOM":
            self.safe_threads = ADRENO_THREADS
