"""Times a kernel's candidate options on the CPU, with the buffers of a real step."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinygrad import codegen
from tinygrad.device import Device
from tinygrad.engine import realize
from tinygrad.engine.jit import TinyJit, _prepare_jit_inputs
from tinygrad.helpers import Context
from tinygrad.renderer import Renderer
from tinygrad.tensor import Tensor
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from stages.accelerate.kernels.choices import Options, candidates, to_text
from stages.accelerate.kernels.hook import Chooser, choosing, with_options
from stages.accelerate.kernels.loop_nest import read_nest, simplify
from stages.accelerate.option_text import kernel_key
from stages.process.channel import channel

_ROUNDS = 15
_CANDIDATES_AT_ONCE = 4
_LEAST_GAIN = 1.03
# Inputs are perturbed by this share. It is several times the error from another order of summing.
_PERTURBATIONS = {"float16": 2.0**-7, "float32": 2.0**-14}
_PERTURBED_PAIRS = 8
_EVICTION_BYTES = 2 << 20


@dataclass(frozen=True)
class Kernel:
    key: str
    name: str
    tree: UOp
    call: UOp
    inputs: tuple[UOp, ...]
    seconds: float  # the total of its launches in one run of the model

    @property
    def renderer(self) -> Renderer:
        return Device[str(self.call.device)].renderer


@dataclass(frozen=True)
class Winner:
    options: str | None  # None when nothing beat the default
    default_seconds: float
    seconds: float


def _timer(call: UOp, inputs: tuple[UOp, ...]) -> Callable[[], float]:
    context = realize.ExecContext(input_uops=inputs, update_stats=False, wait=True)
    filler = np.zeros(_EVICTION_BYTES, np.uint8)

    def seconds() -> float:
        filler[::64] += 1  # in a step, the kernels before this one have pushed its weights out of the nearest caches
        return float(realize.pm_exec.rewrite(call, context)[0])

    return seconds


def time_in_turn(calls: list[UOp], inputs: tuple[UOp, ...], rounds: int = _ROUNDS) -> list[float]:
    """Taking turns lets a busy spell hit every call alike. Noise only ever adds, hence the low percentile."""
    timers = [_timer(call, inputs) for call in calls]
    for timer in timers:
        timer()  # loads the program
    with channel.alone():
        times = [[timer() for timer in timers] for _ in range(rounds)]
    return [float(best) for best in np.percentile(times, 20, axis=0)]


def kernels_of(function: Callable[..., Any], arguments: Mapping[str, Tensor]) -> list[Kernel]:
    """Runs the function, and gives its distinct kernels with their default options and the buffers that they used."""
    jit, chooser = TinyJit(function, prune=True), Chooser()
    # With no buffer reused and no launches batched, every kernel can be run again alone.
    with choosing(chooser.choose), Context(NO_MEMORY_PLANNER=1, JIT=2):
        while jit.captured is None:
            jit(**arguments)
    inputs = tuple(_prepare_jit_inputs((), arguments)[0])
    calls = [call for call in jit.captured.linear.src if call.src[0].op is Ops.PROGRAM]
    renderers = {Device[str(call.device)].renderer for call in calls}
    trees = {
        codegen.to_program_cache.get(codegen.to_program_key(chosen, renderer)): tree
        for (tree, chosen), renderer in itertools.product(chooser.chosen.items(), renderers)
    }
    kernels: dict[UOp, Kernel] = {}
    for call, seconds in zip(calls, time_in_turn(calls, inputs, rounds=3), strict=True):
        if (tree := trees.get(call.src[0])) is not None:
            seconds += kernels[tree].seconds if tree in kernels else 0
            kernels[tree] = Kernel(kernel_key(tree), call.src[0].arg.function_name, tree, call, inputs, seconds)
    return [kernel for kernel in kernels.values() if read_nest(simplify(kernel.tree, kernel.renderer))]


def alternatives(kernel: Kernel) -> Iterator[Options]:
    found = candidates(simplify(kernel.tree, kernel.renderer))
    seen = {next(found)}
    for options in found:
        if options not in seen:
            seen.add(options)
            yield options


def compile_calls(kernel: Kernel, batch: list[Options]) -> dict[Options, UOp]:
    """Leaves out options that tinygrad or the compiler refuses."""
    calls = [kernel.call.replace(src=(with_options(kernel.tree, options), *kernel.call.src[1:])) for options in batch]
    try:
        with choosing(lambda tree, renderer: tree), Context(PARALLEL=0):
            return dict(zip(batch, realize.compile_linear(UOp(Ops.LINEAR, src=tuple(calls))).src, strict=True))
    except Exception:  # they refuse with errors of every kind
        halves = (batch[: len(batch) // 2], batch[len(batch) // 2 :]) if len(batch) > 1 else ()
        return {options: call for half in halves for options, call in compile_calls(kernel, half).items()}


def _result(kernel: Kernel, call: UOp) -> NDArray[np.float64]:
    output = realize.resolve_params(call, kernel.inputs)[call.src[0].arg.outs[0]].buffer
    # Otherwise a kernel that skips some elements would pass with what the last one left there.
    output.allocator._copyin(output._buf, memoryview(bytearray(b"\xff") * output.nbytes))
    realize.pm_exec.rewrite(call, realize.ExecContext(input_uops=kernel.inputs, update_stats=False, wait=True))
    return np.array(output.numpy(), np.float64)


def _tolerance(kernel: Kernel, expected: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each value may be off by as much as it moves when the inputs are perturbed, or by two roundings."""
    buffers: list[Any] = [each.buffer for each in realize.resolve_params(kernel.call, kernel.inputs)]
    output, random = buffers[kernel.call.src[0].arg.outs[0]], np.random.default_rng(0)
    if (kind := output.numpy().dtype).kind != "f":
        return np.zeros_like(expected)
    read = {buffer: buffer.numpy().copy() for buffer in buffers if buffer is not output}
    read = {buffer: values for buffer, values in read.items() if values.dtype.name in _PERTURBATIONS}
    tolerance = np.maximum(2 * np.finfo(kind).eps * np.abs(expected), np.finfo(kind).smallest_subnormal)

    def fill(buffer: Any, values: NDArray[Any]) -> None:
        buffer.allocator._copyin(buffer._buf, memoryview(bytearray(values.astype(read[buffer].dtype).tobytes())))

    for _ in range(_PERTURBED_PAIRS if read else 0):
        moves = {
            buffer: _PERTURBATIONS[values.dtype.name] * random.uniform(-1, 1, values.shape)
            for buffer, values in read.items()
        }
        for sign in (1, -1):  # both signs, so that a value that a Relu only just clips to 0 moves too
            with np.errstate(all="ignore"):
                for buffer, values in read.items():
                    fill(buffer, values * (1 + sign * moves[buffer]))
                tolerance = np.fmax(tolerance, np.nan_to_num(np.abs(_result(kernel, kernel.call) - expected), posinf=0))
    for buffer, values in read.items():
        fill(buffer, values)
    return np.asarray(np.nan_to_num(tolerance, posinf=0))


def _agrees(kernel: Kernel, call: UOp, expected: NDArray[np.float64], tolerance: NDArray[np.float64]) -> bool:
    try:
        return bool(np.allclose(_result(kernel, call), expected, rtol=0, atol=tolerance, equal_nan=True))
    except RuntimeError:  # the device would not launch it
        return False


def search(kernel: Kernel, seconds: float) -> Winner:
    """Tries batches of candidates until the time is up, and always at least one."""
    deadline, expected = time.monotonic() + seconds, _result(kernel, kernel.call)
    tolerance, remaining, best = _tolerance(kernel, expected), alternatives(kernel), dict[Options, UOp]()
    while batch := list(itertools.islice(remaining, _CANDIDATES_AT_ONCE)):
        best |= {
            options: call
            for options, call in compile_calls(kernel, batch).items()
            if _agrees(kernel, call, expected, tolerance)
        }
        times = dict(zip(best, time_in_turn(list(best.values()), kernel.inputs), strict=True))
        best = {options: best[options] for options in sorted(best, key=times.__getitem__)[:1]}
        if time.monotonic() > deadline:
            break
    # The winner is timed again, because the best of many timings is partly luck.
    default, *others = time_in_turn([kernel.call, *best.values()], kernel.inputs, rounds=3 * _ROUNDS)
    _result(kernel, kernel.call)  # later kernels read this output
    if others and others[0] * _LEAST_GAIN < default:
        return Winner(to_text(next(iter(best))), default, others[0])
    return Winner(None, default, default)
