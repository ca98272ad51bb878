"""The camera warps as Tensor code: they sample an NV12 frame through a 3x3 matrix into a model's image input."""

from collections.abc import Callable

from tinygrad.dtype import dtypes
from tinygrad.helpers import Context
from tinygrad.tensor import Tensor

from modelkiln_runtime.camera import Nv12Layout, nv12_layout

Size = tuple[int, int]  # width, height

OUTSIDE_LUMA = 16


def _project(matrix: Tensor, size: Size, half_plane: bool = False) -> tuple[Tensor, Tensor]:
    """For each output pixel, the nearest source column and row, as floats that may be anything, NaN included."""
    width, height = size
    column = Tensor.arange(width).to(matrix.device).cast(dtypes.float32).reshape(1, width)
    row = Tensor.arange(height).to(matrix.device).cast(dtypes.float32).reshape(height, 1)
    entries = [[matrix[i, j] for j in range(3)] for i in range(3)]
    if half_plane:
        entries[0][2], entries[1][2] = entries[0][2] * 0.5, entries[1][2] * 0.5
        entries[2][0], entries[2][1] = entries[2][0] * 2.0, entries[2][1] * 2.0
    x, y, depth = (per_column * column + per_row * row + offset for per_column, per_row, offset in entries)
    return (x / depth).round(), (y / depth).round()


def _clamp(coordinate: Tensor, count: int) -> Tensor:
    """An index below `count`. NaN fails the first comparison and becomes 0; casting it would be undefined."""
    positive = (coordinate > 0).where(coordinate, 0.0)
    return (positive < count - 1).where(positive, count - 1.0).cast(dtypes.int32)


def _run_gathers(image: Tensor) -> Tensor:
    # tinygrad spells a gather as a sum over the whole frame. Split in two, that sum no longer folds into one load.
    with Context(SPLIT_REDUCEOP=0):
        return image.contiguous().realize()


def _driving_image(frame: Tensor, matrix: Tensor, layout: Nv12Layout, size: Size) -> Tensor:
    width, height = size
    x, y = _project(matrix, size)
    luma = frame[_clamp(y, layout.height) * layout.stride + _clamp(x, layout.width)]
    quarters = luma.reshape(height // 2, 2, width // 2, 2).permute(3, 1, 0, 2).reshape(4, height // 2, width // 2)
    x, y = _project(matrix, (width // 2, height // 2), half_plane=True)
    pair = layout.uv_offset + _clamp(y, layout.height // 2) * layout.stride + _clamp(x, layout.width // 2) * 2
    return quarters.cat(frame[pair].unsqueeze(0), frame[pair + 1].unsqueeze(0))


def driving_warp(camera: Size, model_size: Size, device: str) -> Callable[..., Tensor]:
    """The function from both cameras' frames and matrices to uint8 (2, 6, H/2, W/2)."""
    layout = nv12_layout(*camera)

    def warp(tfm: Tensor, big_tfm: Tensor, frame: Tensor, big_frame: Tensor) -> Tensor:
        road = _driving_image(frame, tfm.to(device), layout, model_size)
        wide = _driving_image(big_frame, big_tfm.to(device), layout, model_size)
        return _run_gathers(Tensor.stack(road, wide))

    return warp


def monitoring_warp(camera: Size, model_size: Size, device: str) -> Callable[..., Tensor]:
    """The function from the driver camera's frame and matrix to its luma, as uint8 (1, H * W)."""
    layout = nv12_layout(*camera)

    def warp(frame: Tensor, matrix: Tensor) -> Tensor:
        x, y = _project(matrix.to(device), model_size)
        inside = (x > -1) & (x < layout.width) & (y > -1) & (y < layout.height)
        luma = frame[_clamp(y, layout.height) * layout.stride + _clamp(x, layout.width)]
        return _run_gathers(inside.where(luma, OUTSIDE_LUMA).cast(dtypes.uint8).reshape(1, -1))

    return warp
