"""tinygrad's Buffer as plain bytes, under every tinygrad. It makes only the calls that forks' own loaders make.

Up to tinygrad 0.14 a Buffer is a number of values of a dtype. In later trees it is only a number of bytes.
"""

import ctypes
import inspect
import pickle
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.device import Buffer

from .. import optional

_AS_BYTES: tuple[Any, ...] = (dtypes.uint8,) if "dtype" in inspect.signature(Buffer).parameters else ()
PATTERN = bytes(range(255, 0, -1)) * 4  # for probes: no aligned part of it equals another


def allocate(device: str, size: int, **traits: Any) -> Buffer:
    buffer = Buffer(device, size, *_AS_BYTES, **traits)
    return buffer.ensure_allocated()


def holding(device: str, data: bytes) -> Buffer:
    write(buffer := allocate(device, len(data)), data)
    return buffer


def view(buffer: Any, size: int, offset: int) -> Buffer:
    part: Buffer = buffer.view(size, *_AS_BYTES, offset)
    return part.ensure_allocated()


def view_arguments(buffer: Any, offset: int) -> tuple[Any, ...]:
    """What `Buffer.view` takes to make a buffer like this one."""
    return (buffer.size, buffer.dtype, offset) if _AS_BYTES else (buffer.nbytes, offset)


def read(buffer: Any, **options: bool) -> memoryview:
    """A copy, unless `allow_zero_copy` is given and the host can see the buffer."""
    data: memoryview = (buffer.as_memoryview if hasattr(buffer, "as_memoryview") else buffer.as_buffer)(**options)
    return data


def write(buffer: Any, data: Any) -> None:
    """`data` is anything that holds bytes in one piece. A device may read it after this returns."""
    array = np.frombuffer(data, np.uint8)
    if array.nbytes != buffer.nbytes:
        raise ValueError(f"{array.nbytes} bytes do not fit a buffer of {buffer.nbytes}")
    if hasattr(buffer, "copyin"):  # until July 2026
        buffer.ensure_allocated().copyin(writable(array))
    else:
        buffer.ensure_allocated().copy_from(buffer_of(Tensor(np.asarray(writable(array)), device="NPY")))


def writable(array: Any) -> memoryview:
    """A writable view even of read-only memory, which is what tinygrad's allocators insist on."""
    window = (ctypes.c_ubyte * array.nbytes).from_address(array.ctypes.data)
    vars(window)["owner"] = array  # OpenCL copies later, and holds only the view until then
    return memoryview(window).cast("B")


def buffer_of(tensor: Tensor) -> Any:
    """The tensor must be all of one buffer, in any shape."""
    buffer: Any = tensor.uop.buffer
    return buffer.ensure_allocated()


def content_among(arguments: tuple[Any, ...]) -> Any:
    """Finds a buffer's bytes among the arguments with which a pickle calls `Buffer`."""
    return next((each for each in arguments if isinstance(each, bytes | bytearray | pickle.PickleBuffer)), None)


@optional.way("buffer views")
def has_views(device: str) -> bool:
    return bool(view(allocate(device, 512), 8, 256).nbytes == 8)
