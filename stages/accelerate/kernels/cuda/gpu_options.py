"""tinygrad's options for a GPU kernel of a prepared model: a default, then its neighbours for the tuner.

One frame is little work for a GPU, and a kernel mostly waits for memory. So the defaults spread the work over as many
threads as there are, and unroll reductions so that their loads are in flight together.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from tinygrad.codegen.opt import KernelOptError, Opt, OptOps
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.uop.ops import AxisType, UOp

from stages.accelerate.kernels.cuda.cuda_lowering import is_cuda
from stages.accelerate.kernels.loop_nest import LoopNest

_FEW_OUTPUTS = 8192
_MAX_WINDOW = 49
_WARP = 32
_TENSOR_CORES = Opt(OptOps.TC, 0, (-1, 2, 1))  # any shape of core; sizes may be padded to fit it

_Knobs = Sequence[Sequence[int]]  # the values of each knob, its default first


def _size(kernel: Scheduler, loop: UOp) -> int:
    """What is left of a loop after the options so far."""
    return next((int(other.vmax) + 1 for other in kernel.rngs if other.arg[0] == loop.arg[0]), 1)


def _split(kernel: Scheduler, op: OptOps, loop: UOp, most: int) -> int:
    """Applies the option with the largest amount, up to `most`, that divides the loop."""
    size = _size(kernel, loop)
    amount = max(amount for amount in range(1, max(1, min(most, size)) + 1) if size % amount == 0)
    if amount > 1:
        axis = [other.arg[0] for other in kernel.rngs].index(loop.arg[0])
        if op is OptOps.UNROLL:
            axis = kernel.unrollable_dims.index(axis)
        elif op is OptOps.GROUP:
            axis = kernel.axes_of(AxisType.REDUCE).index(axis)
        kernel.apply_opt(Opt(op, axis, amount))
    return amount


def _by_stride(kernel: Scheduler, nest: LoopNest, axes: Sequence[int]) -> list[UOp]:
    """The loops along which the loads lie closest together come first."""

    def distance(axis: int) -> tuple[int, int]:
        strides = [abs(access.strides[axis] or 1 << 30) for access in nest.main.accesses if axis in access.strides]
        return max(strides, default=1 << 30), -axis

    return [kernel.rngs[axis] for axis in sorted(axes, key=distance)]


def _near(default: int, *others: int) -> list[int]:
    return list(dict.fromkeys([default, *others]))


def _doubled(work: int, *thresholds: int) -> int:
    """1, doubled for each threshold that the work reaches. The thresholds come from timings on an H100."""
    return 1 << sum(work >= threshold for threshold in thresholds)


def _variants(base: Scheduler, knobs: _Knobs, apply: Callable[..., None]) -> Iterator[tuple[Opt, ...]]:
    def changes(values: tuple[int, ...]) -> int:
        return sum(value != choices[0] for value, choices in zip(values, knobs, strict=True))

    for values in sorted(itertools.product(*knobs), key=changes):
        kernel = base.copy()
        with suppress(KernelOptError):
            apply(kernel, *values)
            yield tuple(kernel.applied_opts)


def _on_tensor_cores(source: Scheduler, nest: LoopNest) -> Iterator[tuple[Opt, ...]]:
    base = source.copy()
    try:
        columns, rows, depth = base.apply_opt(_TENSOR_CORES)
    except KernelOptError:
        return
    warps = nest.points // 128

    def apply(kernel: Scheduler, wide: int, tall: int, unroll: int, block: int) -> None:
        _split(kernel, OptOps.UPCAST, columns, wide)
        _split(kernel, OptOps.UPCAST, rows, tall)
        _split(kernel, OptOps.UNROLL, depth, unroll)
        _split(kernel, OptOps.LOCAL, columns, block)

    knobs = [
        _near(_doubled(warps, 1 << 10, 1 << 14), 1, 2, 4),
        _near(_doubled(warps, 1 << 12, 1 << 15), 1, 2, 4),
        _near(16 if warps <= 128 else 4, 1, 4, 8, 16),
        _near(_doubled(warps, 1 << 9, 1 << 12), 1, 2, 4),
    ]
    yield from _variants(base, knobs, apply)


def _in_groups(source: Scheduler, nest: LoopNest) -> Iterator[tuple[Opt, ...]]:
    """Several threads share each reduction."""
    reduced, outputs = _by_stride(source, nest, nest.main.axes), _by_stride(source, nest, nest.outputs)

    def apply(kernel: Scheduler, group: int, unroll: int, block: int) -> None:
        _split(kernel, OptOps.UNROLL, reduced[0], min(unroll, _size(kernel, reduced[0]) // group))
        if 4 * _split(kernel, OptOps.GROUP, reduced[0], group) < group:
            raise KernelOptError("the reduction does not divide among the threads")
        for loop in outputs[:1]:
            _split(kernel, OptOps.LOCAL, loop, block)

    yield from _variants(source, [(32, 8, 16, 64, 128), (4, 1, 8), (4, 1, 16)], apply)


def _thread_per_output(source: Scheduler, nest: LoopNest) -> Iterator[tuple[Opt, ...]]:
    reduced, outputs = _by_stride(source, nest, nest.main.axes), _by_stride(source, nest, nest.outputs)
    # tinygrad takes seconds to unroll all the rows of such a window.
    is_wide_window = is_cuda(source.ren) and nest.depth(nest.main) == _MAX_WINDOW

    def apply(kernel: Scheduler, wide: int, tall: int, unroll: int, block: int) -> None:
        for loop, amount in zip(outputs, (wide, tall), strict=False):
            _split(kernel, OptOps.UPCAST, loop, amount)
        for loop in reduced[:1] if is_wide_window else reduced:
            unroll //= _split(kernel, OptOps.UNROLL, loop, min(unroll, 32))
        for loop in outputs[:3]:
            block //= _split(kernel, OptOps.LOCAL, loop, block)

    wide, tall = _doubled(nest.points, 1 << 16, 1 << 18), _doubled(nest.points, 1 << 14, 1 << 17)
    unrolls = (_MAX_WINDOW if nest.depth(nest.main) <= _MAX_WINDOW else 16, 1, 8, 32) if reduced else (1,)
    yield from _variants(source, [_near(wide, 1, 2, 4), _near(tall, 1, 2, 4), unrolls, (128, 64, 256)], apply)


def gpu_options(kernel: Scheduler, nest: LoopNest) -> Iterator[tuple[Opt, ...]]:
    """The default comes first. The schemes that suit the kernel then take turns."""
    schemes = []
    if len(nest.reductions) == 1:
        schemes.append(_on_tensor_cores(kernel, nest))
        if nest.points <= _FEW_OUTPUTS and any(nest.sizes[axis] >= _WARP for axis in nest.main.axes):
            schemes.append(_in_groups(kernel, nest))
    schemes.append(_thread_per_output(kernel, nest))
    for scheme in schemes:
        yield from itertools.islice(scheme, 12)
    for scheme in schemes:
        yield from scheme
