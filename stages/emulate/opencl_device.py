"""A fake Adreno for the kernels that a comma device builds by itself: the tree's own OpenCL for it, run on the host."""

import functools
import inspect
import sys
import types
from typing import Any

from tinygrad import helpers
from tinygrad.renderer import cstyle
from tinygrad.runtime.ops_python import PythonAllocator

from stages.emulate import qualcomm
from stages.emulate.fake_device import ADRENO_THREADS, FakeDevice, batches, can_batch
from stages.emulate.host_memory import HostMemory, Memory, texture_of
from stages.emulate.opencl import Kernel, Texture

_Arguments = list[tuple[int, Texture | None]]  # for each of a kernel's buffers: its place in the call, and its shape
_kernel = functools.cache(Kernel)


class _Program:
    def __init__(self, source: str, arguments: _Arguments | None) -> None:
        self._source, self._arguments = source, arguments

    def __call__(
        self, *given: Memory | memoryview, global_size: Any, local_size: Any, vals: Any = (), **_: Any
    ) -> None:
        bufs = [each if isinstance(each, Memory) else Memory(each) for each in given]
        arguments = self._arguments or [(place, memory.texture) for place, memory in enumerate(bufs)]
        arguments = [(place, texture) for place, texture in arguments if place < len(bufs)]  # the rest are variables
        kernel = _kernel(self._source, tuple(texture for _, texture in arguments), len(vals))
        kernel(global_size, local_size or (1, 1, 1), [*(bufs[place].address for place, _ in arguments), *vals])


def _source_of(program: Any) -> str:
    return str(next(part.arg for part in program.src if part.op.name == "SOURCE"))


def _program(first: Any, second: Any, dtypes: Any = None, prg: Any = None, **_: Any) -> _Program:
    """Generations of tinygrad tell a device in different ways which buffers a kernel takes as textures."""
    if not isinstance(first, str):  # since August 2026: the device, and an object with a signature
        listed = [(place, texture_of(dtype, shape)) for _, place, dtype, shape in second.signature]
        return _Program(_source_of(second.program), listed)
    source = _source_of(prg) if prg is not None else second.decode()  # after the name comes the binary
    if dtypes is None:  # until January 2026, only the buffers know
        return _Program(source, None)
    if not isinstance(dtypes[0], list | tuple):  # until March
        return _Program(source, list(enumerate(map(texture_of, dtypes))))
    # A buffer may be several of the kernel's arguments, each given with its position.
    uses = sorted((use[0], place, texture_of(*use[1:])) for place, own in enumerate(dtypes) for use in own)
    return _Program(source, [(place, texture) for _, place, texture in uses])


def _renderer(compiler: Any) -> Any:
    """Since March 2026 it starts Qualcomm's compiler as it is made."""
    kind: Any = getattr(cstyle, "QCOMCLRenderer", None) or vars(cstyle)["QCOMRenderer"]
    arguments: list[Any] = [0] if (parameters := inspect.signature(kind).parameters) else []  # the chip, for that
    if "target" in parameters:
        arguments = [helpers.DEV.target("QCOM", arch=qualcomm.ARCH)]
    modules: dict[str, Any] = sys.modules
    real = modules.get(qualcomm.MODULE)
    modules[qualcomm.MODULE] = types.SimpleNamespace(QCOMCompiler=lambda *_: compiler)
    try:
        return kind(*arguments)
    finally:
        del modules[qualcomm.MODULE]
        if real:
            modules[qualcomm.MODULE] = real


class OpenClDevice(FakeDevice):
    safe_threads = ADRENO_THREADS
    renderer: Any = None  # each generation has its own way to choose these two
    compiler: Any = None

    def __init__(self, device: str) -> None:
        # tinygrad's own host memory follows each change to allocators, but has had views only since July 2026.
        allocator: Any = PythonAllocator if "_offset" in vars(PythonAllocator) else HostMemory
        unchosen: list[Any] = [None] * (list(inspect.signature(FakeDevice).parameters).index("runtime") - 2)
        arguments: Any = device, allocator(self), *unchosen, _program, batches() if can_batch() else None
        super().__init__(*arguments)
        self.compiler = qualcomm.compiler()
        self.renderer = _renderer(self.compiler)
