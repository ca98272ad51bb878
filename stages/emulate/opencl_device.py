"""A fake Adreno for the kernels that a comma device builds by itself: the tree's own OpenCL for it, run on the host."""

import functools
import inspect
import sys
import types
from typing import Any

from tinygrad import helpers
from tinygrad.device import Compiler
from tinygrad.renderer import cstyle

from stages.accelerate.patches import Patch
from stages.emulate import qualcomm
from stages.emulate.fake_device import ADRENO_THREADS, FakeDevice, batch_runner, blaming_the_emulator, can_batch
from stages.emulate.host_memory import HostBuffer, HostBufferAllocator, texture_of
from stages.emulate.opencl import HostKernel, Texture

_HOST_ALLOCATOR = Patch("tinygrad.device:HostAllocator", "tinygrad.runtime.ops_python:PythonAllocator")
# Each of a kernel's arguments has a position in the call, and a shape if it is a texture.
_Arguments = list[tuple[int, Texture | None]]
_kernel = functools.cache(HostKernel)


class _Program:
    def __init__(self, source: str, arguments: _Arguments | None) -> None:
        self._source, self._arguments = source, arguments

    @blaming_the_emulator()
    def __call__(self, *given: Any, global_size: Any, local_size: Any, vals: Any = (), **_: Any) -> None:
        """The newest trees give addresses and variables as plain numbers. Older ones put the variables in `vals`."""
        arguments = self._arguments or [(place, getattr(each, "texture", None)) for place, each in enumerate(given)]
        arguments = [(place, texture) for place, texture in arguments if place < len(given)]
        kernel = _kernel(self._source, tuple(texture for _, texture in arguments), len(vals))
        kernel(global_size, local_size or (1, 1, 1), [*(_as_word(given[place]) for place, _ in arguments), *vals])


def _as_word(argument: HostBuffer | memoryview | int) -> int:
    if isinstance(argument, int):
        return argument
    return (argument if isinstance(argument, HostBuffer) else HostBuffer(argument)).address


def _source_of(program: Any) -> str:
    return str(next(part.arg for part in program.src if part.op.name == "SOURCE"))


@blaming_the_emulator()
def _program(first: Any, second: Any, dtypes: Any = None, prg: Any = None, **_: Any) -> _Program:
    """Generations of tinygrad tell a device in different ways which buffers a kernel takes as textures."""
    if not isinstance(first, str):  # since August 2026: the device, and an object with a signature
        listed = [
            # The newest trees call in the signature's own order, and have an address space in place of the position.
            (place if type(place) is int else index, texture_of(dtype, shape))
            for index, (_, place, dtype, shape) in enumerate(second.signature)
        ]
        return _Program(_source_of(second.program), listed)
    source = _source_of(prg) if prg is not None else second.decode()  # after the name comes the binary
    if dtypes is None:  # until January 2026, only the buffers know
        return _Program(source, None)
    if not isinstance(dtypes[0], list | tuple):  # until March
        return _Program(source, list(enumerate(map(texture_of, dtypes))))
    # A buffer may be several of the kernel's arguments, each given with its position.
    uses = sorted((use[0], place, texture_of(*use[1:])) for place, own in enumerate(dtypes) for use in own)
    return _Program(source, [(place, texture) for _, place, texture in uses])


@functools.cache
def _compiler() -> Compiler:
    return qualcomm.compiler() if OpenClDevice.makes_binaries else Compiler()


@functools.cache
def _renderer(compiler: Any) -> Any:
    """Makes the tree's renderer for an Adreno. Since March 2026 that starts Qualcomm's compiler, unless given ours."""
    kind: Any = getattr(cstyle, "QCOMCLRenderer", None) or vars(cstyle)["QCOMRenderer"]
    arguments: list[Any] = [0] if (parameters := inspect.signature(kind).parameters) else []  # a chip's id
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


class QCOMCLRenderer:
    """tinygrad matches this class's name with the CL in DEV. Calling it gives the fake device's renderer."""

    def __new__(cls, target: Any) -> Any:
        return _renderer(_compiler())


class OpenClDevice(FakeDevice):
    safe_threads = ADRENO_THREADS
    makes_binaries = True  # the kernels run from their source, so a trial need not start Qualcomm's slow compiler
    # Each generation of tinygrad has its own way to choose these. The newest asks the class, and not the device.
    renderers: Any = (QCOMCLRenderer,)
    renderer: Any = None
    compiler: Any = None

    def __init__(self, device: str) -> None:
        # tinygrad's own host memory follows each change to allocators, but has had views only since July 2026.
        allocator = _HOST_ALLOCATOR.current if "_offset" in vars(_HOST_ALLOCATOR.current) else HostBufferAllocator
        parameters = list(inspect.signature(FakeDevice).parameters)
        left_out: list[Any] = [None] * (parameters.index("runtime") - 2)  # the renderers and the compilers
        batching: dict[str, Any] = {"graph": batch_runner()} if can_batch() else {}
        arguments: Any = device, allocator(self), *left_out, _program
        super().__init__(*arguments, **batching)
        self.renderer = _renderer(_compiler())
        self.compiler = _compiler()
