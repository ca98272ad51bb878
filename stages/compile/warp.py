"""compile:<model>:warp_<W>x<H>: samples an NV12 frame through a 3x3 matrix into a model's image input."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import tinygrad
from tinygrad import Tensor, dtypes

from modelkiln_runtime.format.camera import MAX_SIDE, Nv12Layout, nv12_layout
from modelkiln_runtime.format.signature import CLAMPED_WARP, COMPUTE, IMAGE_QUEUES, WARP, Signature
from stages.compile import queues
from stages.compile.compiler import Recipe
from stages.compile.convention import Function, as_called
from stages.compile.unit import compile_unit
from stages.protocol.compile import CompileWarp, WarpSpec
from stages.protocol.messages import Context

Size = tuple[int, int]  # width, height

OUTSIDE_LUMA = 16
_ROUNDER = float(2**23)  # float32 has no fraction from here on, so adding it rounds to the nearest, ties to even


def _project(matrix: Tensor, size: Size, half_plane: bool = False) -> tuple[Tensor, Tensor]:
    """Returns each output pixel's source column and row, as floats that may be out of range or NaN."""
    width, height = size
    column = Tensor.arange(width).to(matrix.device).cast(dtypes.float32).reshape(1, width)
    row = Tensor.arange(height).to(matrix.device).cast(dtypes.float32).reshape(height, 1)
    entries = [[matrix[i, j] for j in range(3)] for i in range(3)]
    if half_plane:
        entries[0][2], entries[1][2] = entries[0][2] * 0.5, entries[1][2] * 0.5
        entries[2][0], entries[2][1] = entries[2][0] * 2.0, entries[2][1] * 2.0
    x, y, depth = (per_column * column + per_row * row + offset for per_column, per_row, offset in entries)
    return x / depth, y / depth


def _nearest(coordinate: Tensor, count: int, optimize: bool) -> Tensor:
    """Rounds a coordinate to an index below `count`. NaN becomes 0 first, since casting it would be undefined."""
    positive = (coordinate > 0).where(coordinate, 0.0)
    clamped = (positive < count - 1).where(positive, count - 1.0)
    if not optimize:
        return clamped.round().cast(dtypes.int32)
    # One addition rounds, where `round` takes a dozen operations. The integer bounds then show tinygrad that the load
    # needs no check of its own.
    whole = (clamped + _ROUNDER).bitcast(dtypes.int32) & (MAX_SIDE - 1)
    return -(-whole).maximum(1 - count)


def _run_gathers(image: Tensor) -> Tensor:
    # tinygrad spells a gather as a sum over the whole frame. Split in two, that sum no longer folds into one load.
    with tinygrad.Context(SPLIT_REDUCEOP=0):
        return image.contiguous().realize()


def _luma(frame: Tensor, x: Tensor, y: Tensor, layout: Nv12Layout, optimize: bool) -> Tensor:
    return frame[_nearest(y, layout.height, optimize) * layout.stride + _nearest(x, layout.width, optimize)]


def _driving_image(frame: Tensor, matrix: Tensor, layout: Nv12Layout, size: Size, optimize: bool) -> Tensor:
    width, height = size
    luma = _luma(frame, *_project(matrix, size), layout, optimize)
    quarters = luma.reshape(height // 2, 2, width // 2, 2).permute(3, 1, 0, 2).reshape(4, height // 2, width // 2)
    x, y = _project(matrix, (width // 2, height // 2), half_plane=True)
    row, column = _nearest(y, layout.height // 2, optimize), _nearest(x, layout.width // 2, optimize)
    pair = layout.uv_offset + row * layout.stride + column * 2
    return quarters.cat(frame[pair].unsqueeze(0), frame[pair + 1].unsqueeze(0))


def driving_warp(camera: Size, model_size: Size, device: str, optimize: bool = False) -> Callable[..., Tensor]:
    """The function from both cameras' frames and matrices to uint8 (2, 6, H/2, W/2)."""
    layout = nv12_layout(*camera)

    def warp(tfm: Tensor, big_tfm: Tensor, frame: Tensor, big_frame: Tensor) -> Tensor:
        road = _driving_image(frame, tfm.to(device), layout, model_size, optimize)
        wide = _driving_image(big_frame, big_tfm.to(device), layout, model_size, optimize)
        return _run_gathers(Tensor.stack(road, wide))

    return warp


def monitoring_warp(
    camera: Size, model_size: Size, device: str, optimize: bool = False, clamped: bool = False
) -> Callable[..., Tensor]:
    """The function from the driver camera's frame and matrix to its luma, as uint8 (1, H * W)."""
    layout = nv12_layout(*camera)

    def warp(frame: Tensor, tfm: Tensor) -> Tensor:
        x, y = _project(tfm.to(device), model_size)
        # Both sides are even, so a tie rounds inwards at 0 and outwards at the far edge.
        inside = (x >= -0.5) & (x < layout.width - 0.5) & (y >= -0.5) & (y < layout.height - 0.5)
        luma = _luma(frame, x, y, layout, optimize)
        return _run_gathers((luma if clamped else inside.where(luma, OUTSIDE_LUMA)).cast(dtypes.uint8).reshape(1, -1))

    return warp


def warp_function(warp: WarpSpec, device: str, optimize: bool) -> Callable[..., Any]:
    if warp.kind == "driving_warp":
        return driving_warp(warp.camera, warp.model_size, device, optimize)
    return monitoring_warp(warp.camera, warp.model_size, device, optimize, clamped=warp.kind == CLAMPED_WARP)


def _for_a_fork(warp: Callable[..., Tensor], signature: Signature, devices: Mapping[str, str]) -> Function:
    """Adapts a warp to a fork's signature.

    If that has image queues, the warp updates them, and returns the oldest and the newest frame of each.
    """

    def function(arguments: dict[str, Tensor]) -> dict[str, Tensor]:
        warped = warp(**{name: tensor for name, tensor in arguments.items() if name not in IMAGE_QUEUES})
        if "warped" in signature.outputs:
            return {"warped": warped}
        pictures, results = warped.to(devices[COMPUTE]), {}
        for camera, (queue, image) in enumerate(IMAGE_QUEUES.items()):
            rows = queues.shifted(arguments[queue].reshape(-1, *pictures.shape[1:]), pictures[camera])
            results[queue] = rows.reshape(arguments[queue].shape)
            results[image] = rows[0].cat(rows[-1]).reshape(signature.outputs[image].shape).contiguous()
        return results

    return function


def run(params: CompileWarp, context: Context) -> None:
    signature = params.signature.read() if params.signature else params.warp.signature
    warp, devices = (
        replace(params.warp, kind=signature.kind),
        {COMPUTE: context.tools.device, WARP: context.tools.warp_device},
    )
    device = devices[signature.place]
    is_optimized = params.has_own_kernels()
    function = warp_function(warp, device, is_optimized)
    if signature.convention:
        function = as_called(signature, _for_a_fork(function, signature, devices), device)
    compile_unit(params, context, Recipe(signature, lambda _: function, relevant=(warp, is_optimized)))
