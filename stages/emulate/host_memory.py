"""A fake device's memory."""

import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
from tinygrad.device import Allocator
from tinygrad.helpers import mv_address, to_mv

from stages.emulate.opencl import Texture


def texture_of(dtype: Any, shape: Any = None) -> Texture | None:
    """Until July 2026 a texture has a dtype of its own, with the shape. Until April its rows may be padded."""
    if not (shape := shape or getattr(dtype, "shape", None)) or len(shape) != 3:
        return None
    return Texture(shape[0], shape[1], getattr(dtype, "pitch", shape[1] * 4 * dtype.itemsize), dtype.itemsize)


@dataclass(frozen=True)
class HostBuffer:
    view: memoryview
    texture: Texture | None = None  # until March 2026, tinygrad allocates a texture as a special kind of buffer

    @property
    def address(self) -> int:
        return int(mv_address(self.view))

    @property
    def content(self) -> Any:
        """Views the bytes as an array, without the padding of a texture's rows."""
        flat = np.frombuffer(self.view, np.uint8)
        if not (image := self.texture):
            return flat
        return flat.reshape(image.height, image.pitch)[:, : image.width * 4 * image.itemsize]


class HostBufferAllocator(Allocator):  # type: ignore[type-arg]
    def _alloc(self, size: int, options: Any) -> HostBuffer:
        if texture := texture_of(getattr(options, "image", None)):
            size = texture.height * texture.pitch
        view = to_mv(options.external_ptr, size) if options.external_ptr else memoryview(mmap.mmap(-1, size))
        return HostBuffer(view, texture)

    def _as_buffer(self, memory: HostBuffer) -> memoryview:
        return memory.view

    def _copyin(self, dest: HostBuffer, src: memoryview) -> None:
        content = dest.content
        content[:] = np.frombuffer(src, np.uint8).reshape(content.shape)

    def _copyout(self, dest: memoryview, src: HostBuffer) -> None:
        content = src.content
        np.frombuffer(dest, np.uint8).reshape(content.shape)[:] = content

    def _offset(self, buf: HostBuffer, size: int, offset: int) -> HostBuffer:
        return HostBuffer(buf.view[offset : offset + size])
