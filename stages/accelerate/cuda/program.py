"""Hands a kernel to tinygrad as a finished program, so that an artifact needs nothing of ours to load or run."""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tinygrad import Context, Tensor, dtypes, helpers
from tinygrad.renderer import Estimates
from tinygrad.uop.ops import KernelInfo, Ops, UOp

from stages.accelerate.cuda.kernel import Kernel
from stages.accelerate.cuda.nvrtc import compiled
from stages.protocol.machine import cores


def as_one_graph() -> AbstractContextManager[object]:
    """A target's own setting stands. Until April 2026 batches are made as a JIT loads, and this changes nothing."""
    is_free = hasattr(helpers, "JIT_BATCH_SIZE") and "JIT_BATCH_SIZE" not in os.environ
    return Context(JIT_BATCH_SIZE=0) if is_free else nullcontext()


def _results(kernel: Kernel, device: str) -> Tensor:
    return Tensor.empty(kernel.size, dtype=getattr(dtypes, kernel.type), device=device)


@contextmanager
def compiling_ahead(device: str) -> Iterator[Callable[[Kernel], Tensor]]:
    """Yields a stand-in for `launched` that only has the kernel compiled, on another core."""
    with ThreadPoolExecutor(cores()) as pool:
        submit = functools.cache(pool.submit)

        def begin(kernel: Kernel) -> Tensor:
            submit(compiled, kernel.source, kernel.gpu.arch)
            return _results(kernel, device)

        yield begin


def launched(kernel: Kernel, device: str) -> Tensor:
    """The kernel's results, as a flat tensor."""
    results = _results(kernel, device)
    inputs = [view.buffer for view in kernel.inputs]
    moved = sum(int(each.nbytes()) for each in (results, *inputs))
    info = KernelInfo(name=kernel.name, estimates=Estimates(kernel.operations, moved, moved))
    sizes = {"gidx0": kernel.grid[0], "gidx1": kernel.grid[1], "lidx0": kernel.threads}
    source = kernel.source
    program = functools.partial(_program, info, sizes, source, compiled(source, kernel.gpu.arch), device)
    return results.custom_kernel(*inputs, fxn=program)[0]


def _program(info: KernelInfo, sizes: dict[str, int], source: str, binary: bytes, device: str, *buffers: UOp) -> UOp:
    """tinygrad reads the launch sizes, and which buffers are loaded and stored, from nodes that nothing ever runs."""
    written, *read = parameters = [buffer.base for buffer in buffers]
    first: Any = UOp.special(1, "gidx2")
    accesses = [written.index(first).store(each.index(first).load()) for each in read]
    sink = UOp.sink(*parameters, *accesses, *(UOp.special(size, name) for name, size in sizes.items()), arg=info)
    where = [UOp(Ops["DEVICE"], arg=device)] if hasattr(Ops, "DEVICE") else []  # older trees name it here
    code = UOp(Ops.LINEAR, src=tuple(sink.toposort())), UOp(Ops.SOURCE, arg=source), UOp(Ops.BINARY, arg=binary)
    return UOp(Ops.PROGRAM, src=(sink, *where, *code))
