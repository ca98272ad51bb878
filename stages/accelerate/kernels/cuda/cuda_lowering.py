"""Lowers a kernel for CUDA, and leaves to NVRTC what it does sooner than tinygrad or the driver would."""

import functools
import re

from tinygrad import codegen
from tinygrad.helpers import Target
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import CUDARenderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from stages.accelerate import patches
from stages.toolchain.device_compiler import nvrtc_version

_INNERMOST_LOOP = re.compile(
    r"^( +)for \(int (\w+) = 0; \2 < (\d+); \2\+\+\) \{\n(?:\1 (?! *for ).*\n)*\1\}", re.MULTILINE
)
_UNROLLED_LINES = 600


def _unrolled(loop: re.Match[str]) -> str:
    times = min(int(loop[3]), _UNROLLED_LINES // loop[0].count("\n"))
    return f"#pragma unroll {times}\n{loop[0]}" if times > 1 else loop[0]


class _Renderer(CUDARenderer):
    def __init__(self, target: Target) -> None:
        from tinygrad.runtime.support.compiler_cuda import NVRTCCompiler  # it looks for the library as it is imported

        super().__init__(target)
        # It makes machine code. The driver would translate PTX on one core, in the build and again on the device.
        self.compiler = compiler = NVRTCCompiler(target.arch, ptx=False, cache_key="cubin")
        if tuple(map(int, nvrtc_version().split("."))) >= (12, 9):
            compiler.compile_options.append("--no-cache")  # its cache calls the driver, which a child must not

    def render(self, uops: list[UOp]) -> str:
        """An unrolled product has its loads in flight together. Other kernels only got slower by it."""
        source = super().render(uops)
        return _INNERMOST_LOOP.sub(_unrolled, source) if any(uop.op is Ops.WMMA for uop in uops) else source

    def render_index(self, x: UOp, buf: UOp, idx: UOp) -> str:
        """tinygrad takes a product for an address if both of its factors are padding, and so constants."""
        if buf.op is Ops.WMMA and buf.addrspace is None:
            return f"{self[buf]}.{'xyzw'[idx.src[0].val]}"
        return str(super().render_index(x, buf, idx))


_renderer = functools.cache(_Renderer)


def is_cuda(renderer: Renderer) -> bool:
    return type(renderer) is CUDARenderer


def lower_for_cuda(tree: UOp, renderer: Renderer) -> UOp:
    with patches.LOAD_SETTINGS.wrapped(lambda getenv, name, *default: name == "ALLOW_HALF8" or getenv(name, *default)):
        program: UOp = codegen.do_to_program(tree, _renderer(renderer.target))
    return program
