"""Replays a .thneed file through pyopencl, with no tinygrad and no pickle."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import InputError, KilnError, ReleaseError
from .format import thneed_file
from .format.thneed_file import KernelLaunch, Memory, Port
from .lock import LOCK

try:
    import pyopencl as cl
except ImportError:
    raise KilnError("Replaying a thneed file needs pyopencl. Install it with: pip install pyopencl") from None

_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefd"}


def _default_device() -> Any:
    """The one that tinygrad builds on: the first platform's first GPU, or else its first device."""
    devices = cl.get_platforms()[0].get_devices()
    return next((device for device in devices if device.type & cl.device_type.GPU), devices[0])


class Thneed:
    """Loads the file onto a pyopencl device. Call it with each input by name, and get each output by name."""

    _FILLER = b"\0"  # fills an object that the file has no contents for

    def __init__(self, path: str | os.PathLike[str], device: Any = None) -> None:
        self._path = Path(path)
        try:
            recorded = thneed_file.decode(self._path.read_bytes(), path)
        except OSError as error:
            raise ReleaseError(f"Cannot read {path}: {error.strerror}.") from None
        self.inputs, self.outputs = recorded.inputs, recorded.outputs
        for port in (*self.inputs, *self.outputs):
            if not _fits(port):
                raise thneed_file.damaged(path, f"the dtype and shape of {port.name!r} do not give its size")
        try:
            with LOCK:
                LOCK.guards_opencl = True
                self._device = device or _default_device()
                self._context = cl.Context([self._device])
                self._queue = cl.CommandQueue(self._context)
                self._objects = {object_id: self._allocate(memory) for object_id, memory in recorded.objects.items()}
                programs = {name: self._build(program) for name, program in recorded.programs.items()}
                self._launches = [(self._bind(programs[each.name], each), each) for each in recorded.launches]
        except cl.Error as error:
            raise self._refusal(error) from None

    def _refusal(self, fault: object) -> ReleaseError:
        return ReleaseError(
            f"OpenCL cannot run {self._path} here: {fault}\n"
            "A file with binaries runs only on the device and driver that built it; export sources for any other."
        )

    def _allocate(self, memory: Memory) -> Any:
        if memory.size > self._device.max_mem_alloc_size:
            raise self._refusal(f"an object of {memory.size} bytes is too large")
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        contents = memory.contents or self._FILLER * memory.size
        if not (image := memory.image):
            return cl.Buffer(self._context, flags, hostbuf=contents)
        channel = cl.channel_type.FLOAT if image.float32 else cl.channel_type.HALF_FLOAT
        layout = cl.ImageFormat(cl.channel_order.RGBA, channel)
        return cl.create_image(self._context, flags, layout, (image.width, image.height), (image.row_pitch,), contents)

    def _build(self, program: str | bytes) -> Any:
        if isinstance(program, bytes):
            return cl.Program(self._context, [self._device], [program]).build()
        return cl.Program(self._context, program).build()

    def _bind(self, program: Any, launch: KernelLaunch) -> Any:
        kernel, objects = cl.Kernel(program, launch.name), {thneed_file.NULL_ID: None} | self._objects
        for index, argument in enumerate(launch.arguments):
            kernel.set_arg(index, objects.get(argument, argument))
        return kernel

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, NDArray[Any]]:
        if set(inputs) != {port.name for port in self.inputs}:
            raise InputError(f"{self._path} takes {sorted(port.name for port in self.inputs)}, not {sorted(inputs)}.")
        arrays = [_checked(port, inputs[port.name]) for port in self.inputs]
        outputs = {port.name: np.empty(port.shape or _count(port), _dtype(port)) for port in self.outputs}
        try:
            with LOCK:
                for port, array in zip(self.inputs, arrays, strict=True):
                    cl.enqueue_copy(self._queue, self._objects[port.id], array)
                for kernel, launch in self._launches:
                    cl.enqueue_nd_range_kernel(self._queue, kernel, launch.global_size, launch.local_size)
                for port in self.outputs:
                    cl.enqueue_copy(self._queue, outputs[port.name], self._objects[port.id])
        except cl.Error as error:
            raise self._refusal(error) from None
        return outputs


def _dtype(port: Port) -> np.dtype[Any]:
    return _DTYPES[port.dtype or "float32"]


def _count(port: Port) -> int:
    return port.size // _dtype(port).itemsize


def _fits(port: Port) -> bool:
    if port.shape is None:
        return True
    return port.dtype in _DTYPES and math.prod(port.shape) * _dtype(port).itemsize == port.size


def _checked(port: Port, value: ArrayLike) -> NDArray[Any]:
    array = np.asarray(value)
    if port.dtype is None:
        if array.nbytes != port.size:
            raise InputError(f"{port.name} takes {port.size} bytes, not {array.nbytes}.")
        return np.ascontiguousarray(array)
    if array.shape != port.shape or not np.can_cast(array.dtype, port.dtype, "same_kind"):
        raise InputError(f"{port.name} takes {port.dtype} {port.shape}, not {array.dtype} {array.shape}.")
    return np.ascontiguousarray(array, port.dtype)
