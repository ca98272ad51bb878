"""The memory layout of a camera frame, and the sizes that models see it in."""

from dataclasses import dataclass

from ..errors import InputError

MAX_SIDE = 8192
MODEL_SIZES = {"road": (512, 256), "wide": (512, 256), "driver": (1440, 960)}  # the usual ones, by view


@dataclass(frozen=True)
class Nv12Layout:
    """A flat uint8 buffer: luma from 0, then interleaved U and V from `uv_offset`, both with `stride` bytes a row."""

    width: int
    height: int
    stride: int
    luma_rows: int
    chroma_rows: int
    size: int

    @property
    def uv_offset(self) -> int:
        return self.stride * self.luma_rows


def _up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def nv12_layout(width: int, height: int) -> Nv12Layout:
    """The layout in which openpilot's camera server delivers frames of this size."""
    if any(side % 2 or not 2 <= side <= MAX_SIDE for side in (width, height)):
        raise InputError(f"{width}x{height} is not an NV12 size: both sides must be even, from 2 to {MAX_SIDE}")
    stride, luma_rows, chroma_rows = _up(width, 128), _up(height, 32), _up(height // 2, 16)
    planes = _up(stride * (luma_rows + chroma_rows) + 4096 + max(16384, 8 * stride), 4096)
    return Nv12Layout(width, height, stride, luma_rows, chroma_rows, _up(planes + 512 * _up(width, 512), 4096))
