"""NVIDIA's driver, reached through the internals of tinygrad 0.13 and 0.14. Under another, anything here may raise.

All work goes into the stream that tinygrad uses, and so stays in order with tinygrad's own.
"""

import ctypes
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from tinygrad import Device

from ..format import memory
from ..run.samples import Array


class Stream:
    """Its methods only queue their work."""

    def __init__(self, device: str) -> None:
        opened: Any = Device[device]
        self.device, self._context = device, opened.context
        runtime = importlib.import_module("tinygrad.runtime.ops_cuda")
        self._driver, self._check = runtime.cuda, runtime.check

    def enter(self) -> None:
        """Another thread, or another library, has another context."""
        self._check(self._driver.cuCtxSetCurrent(self._context))

    def upload(self, target: int, source: int, size: int) -> None:
        self._check(self._driver.cuMemcpyHtoDAsync_v2(target, source, size, None))

    def upload_rows(self, target: Any, offset: int, stride: int, rows: Array) -> None:
        """Copies rows of bytes to a buffer in which they start `stride` apart."""
        driver, (height, width) = self._driver, rows.shape
        copy = driver.CUDA_MEMCPY2D_v2(WidthInBytes=width, Height=height)
        copy.srcMemoryType, copy.srcHost, copy.srcPitch = driver.CU_MEMORYTYPE_HOST, rows.ctypes.data, rows.strides[0]
        copy.dstMemoryType, copy.dstDevice, copy.dstPitch = (
            driver.CU_MEMORYTYPE_DEVICE,
            _address(target) + offset,
            stride,
        )
        self._check(driver.cuMemcpy2DAsync_v2(ctypes.byref(copy), None))

    def download(self, target: int, source: int, size: int) -> None:
        self._check(self._driver.cuMemcpyDtoHAsync_v2(target, source, size, None))

    def copy(self, target: Any, source: Any) -> None:
        """Copies one of the device's buffers to another."""
        if (source.device, source.nbytes) != (self.device, target.nbytes):
            raise ValueError(f"{source} cannot be copied to {target}")
        self._check(self._driver.cuMemcpyDtoDAsync_v2(_address(target), _address(source), target.nbytes, None))

    def launch(self, graph: Any) -> None:
        self._check(self._driver.cuGraphLaunch(graph.instance, None))


def _address(buffer: Any) -> int:
    return int(buffer._buf.value)


class Mirror:
    """Page-locked memory of a device buffer's size. `bytes` may be touched only while no copy is under way."""

    def __init__(self, stream: Stream, buffer: Any) -> None:
        options = importlib.import_module("tinygrad.device").BufferSpec(host=True)
        self._stream, self._buffer = stream, buffer
        locked = memory.allocate(stream.device, buffer.nbytes, options=options)
        self._here, self._there = _address(locked), _address(buffer)
        window = (ctypes.c_ubyte * buffer.nbytes).from_address(self._here)
        vars(window)["owner"] = locked
        self.bytes = np.frombuffer(window, np.uint8)

    def upload(self) -> None:
        self._stream.upload(self._there, self._here, self.bytes.size)

    def download(self) -> None:
        self._stream.download(self._here, self._there, self.bytes.size)


def graph_of(jit: Any, arguments: tuple[Any, ...], device: str) -> Any:
    """tinygrad's own kind of graph, but of all the JIT's calls, and bound for good to arguments on the device."""
    batch = importlib.import_module("tinygrad.engine.jit").create_graph_call(list(_calls(jit.captured.linear)))
    opened: Any = Device[device]
    graph = opened.graph(batch.src[0], arguments)
    if graph.vars or any(buffer.device != device for _, _, used, _ in graph.calls for buffer in used):
        raise ValueError("a call needs the host")
    return graph


def _calls(linear: Any) -> Iterator[Any]:
    for call in linear.src:
        if (function := call.src[0]).op.name in ("PROGRAM", "COPY"):
            yield call
        elif function.arg == "graph":
            yield from _calls(function.src[0])
        else:
            raise ValueError("a call is neither a kernel nor a copy")
