"""Recognises the calls on a tape that one of our kernels computes."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stages.accelerate.cuda import product, rows, window
from stages.accelerate.cuda.kernel import Kernel
from stages.accelerate.cuda.memory import Memory
from stages.accelerate.cuda.tape import Call, Value
from stages.accelerate.cuda.views import SIZES, View
from stages.accelerate.cuda.window import Window

_LARGEST = 1 << 29  # elements; kernels count in 32 bits, and a padded copy can have 8 times as many
_MOST_TAPS = 1024  # of a window that is unrolled


@dataclass(frozen=True)
class Layer:
    call: Call  # its first result is the layer's
    order: Sequence[int]  # of that result's axes in memory
    write: Callable[[Kernel, Memory], None]
    # The call's own last steps, such as adding its bias. Each is a formula, its operand {1}, and a shape to give that.
    steps: Sequence[tuple[str, Value, Sequence[int]]] = ()


def suits_our_kernels(call: Call) -> bool:
    """Whether it has one result that is used, and all of its tensors have one of our types and a size that suits."""
    result, *others = call.outputs
    fits = all(each.type == result.type and 0 < math.prod(each.shape) < _LARGEST for each in (result, *call.values))
    return fits and result.type in ("half", "float") and not any(other.is_used for other in others)


def layer_of(call: Call) -> Layer | None:
    recognise = _LAYERS.get(call.operator)
    return recognise(call) if recognise and suits_our_kernels(call) else None


def in_chunks(memory: Memory, value: Value, shape: Sequence[int], order: Sequence[int]) -> View:
    """Lays out a value as the tensor cores read it, in aligned chunks along the last axis of `order`."""
    return memory.laid_out(value, shape, order, product.CHUNK // SIZES[value.type])


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _per_side(setting: Any, count: int) -> list[int]:
    return [setting] * count if isinstance(setting, int) else list(setting)


def _window(call: Call, sizes: Sequence[int], more_pads: Sequence[int] | None = None) -> Window:
    sides, given = len(sizes), call.attributes.get
    pads = _per_side(given("pads", 0), 2 * sides)[:sides]
    pads = [own + more for own, more in zip(pads, more_pads or [0] * sides, strict=True)]
    strides, dilations = _per_side(given("strides", 1), sides), _per_side(given("dilations", 1), sides)
    return Window(sizes, call.outputs[0].shape[2:], strides, dilations, pads)


def _has_explicit_pads(call: Call) -> bool:
    return (
        call.attributes.get("auto_pad", "NOTSET") == "NOTSET" and min(_per_side(call.attributes.get("pads", 0), 1)) >= 0
    )


def _unpadded(image: Value) -> tuple[Value, Sequence[int] | None]:
    """A convolution pads with zeros at no cost, so it reads through such a Pad. Also gives the leading pads."""
    if (call := image.call) and call.operator == "Pad" and call.attributes.get("mode", "constant") == "constant":
        pads, rank = call.argument(1, "pads"), len(image.shape)
        is_zero = call.argument(2, "value", 0) in (0, [0])
        if is_zero and not call.argument(3, "axes") and min(pads) >= 0 and not any((*pads[:2], *pads[rank : rank + 2])):
            return call.inputs[0], pads[2:rank]
    return image, None


def _convolution(call: Call) -> Layer | None:
    (image, pads), weights, bias = _unpadded(call.inputs[0]), call.inputs[1], call.argument(2, "")
    groups, (outputs, inputs, *sizes), rank = call.attributes.get("group", 1), weights.shape, len(weights.shape)
    if not _has_explicit_pads(call) or groups > product.MOST_BATCHES:
        return None
    sliding, sides = _window(call, sizes, pads), range(3, rank + 1)

    def write(kernel: Kernel, memory: Memory) -> None:
        if inputs == 1 < groups and math.prod(sizes) <= _MOST_TAPS:
            taps = memory.laid_out(weights, (outputs, *sizes), [*range(1, rank - 1), 0])
            window.write(kernel, "depthwise", memory.stored(image, last).permuted(last), sliding, taps)
            return
        if groups == 1:
            left, right = (in_chunks(memory, each, each.shape, last) for each in (image, weights))
        else:
            left = in_chunks(memory, image, (image.shape[0], groups, inputs, *image.shape[2:]), [1, 0, *sides, 2])
            right = in_chunks(memory, weights, (groups, outputs // groups, inputs, *sizes), [0, 1, *sides, 2])
        product.write(kernel, left, right, int(groups > 1), sliding)

    last = _channels_last(rank)
    return Layer(call, last, write, [("{0} + {1}", bias, (outputs, *[1] * len(sizes)))] if bias else [])


def _matrix_product(call: Call) -> Layer | None:
    (left, right), shape, given = call.inputs[:2], call.outputs[0].shape, call.attributes.get
    batch = shape[:-2] if len(right.shape) > 2 else ()
    if min(len(left.shape), len(right.shape)) < 2 or math.prod(batch) > product.MOST_BATCHES:
        return None
    if given("alpha", 1) != 1 or given("beta", 1) != 1 or given("broadcast"):
        return None

    def operand(memory: Memory, value: Value, is_turned: bool) -> View:
        *outer, first, second = range(len(value.shape))
        view = in_chunks(memory, value, value.shape, [*outer, *((second, first) if is_turned else (first, second))])
        return view.broadcast((*batch, *view.shape[-2:])) if batch else view

    def write(kernel: Kernel, memory: Memory) -> None:
        operands = operand(memory, left, bool(given("transA"))), operand(memory, right, not given("transB"))
        product.write(kernel, *operands, len(batch), Window())

    bias = call.argument(2, "")
    return Layer(call, range(len(shape)), write, [("{0} + {1}", bias, bias.shape)] if bias else [])


def _pool(call: Call) -> Layer | None:
    image, sizes = call.inputs[0], call.attributes["kernel_shape"]
    kind = (
        "max" if call.operator == "MaxPool" else "padded_mean" if call.attributes.get("count_include_pad") else "mean"
    )
    if not _has_explicit_pads(call) or math.prod(sizes) > _MOST_TAPS:
        return None
    if kind == "padded_mean" and call.attributes.get("ceil_mode"):  # what lies past the padding does not count
        return None
    last = _channels_last(len(image.shape))

    def write(kernel: Kernel, memory: Memory) -> None:
        window.write(kernel, kind, memory.stored(image, last).permuted(last), _window(call, sizes))

    return Layer(call, last, write)


def _mean(call: Call) -> Layer | None:
    """Takes a mean over an image's pixels or over tokens, where the channels stay."""
    source, shape = call.inputs[0], call.inputs[0].shape
    rank = len(shape)
    given = range(2, rank) if call.operator == "GlobalAveragePool" else call.argument(1, "axes") or ()
    reduced = sorted(axis % rank for axis in given)
    if rank < 3 or reduced not in (list(range(2, rank)), list(range(1, rank - 1))):
        return None
    if call.operator == "ReduceMean" and reduced == [rank - 1]:  # it is along each token, as in a written-out norm
        return None
    count = math.prod(shape[axis] for axis in reduced)
    flat, order = ((*shape[:2], count), [0, 2, 1]) if rank - 1 in reduced else ((shape[0], count, shape[-1]), [0, 1, 2])

    def write(kernel: Kernel, memory: Memory) -> None:
        memory.stored(source, _channels_last(rank) if rank - 1 in reduced else None)
        window.write(kernel, "padded_mean", memory.laid_out(source, flat, order), Window([count], [1], [1], [1], [0]))

    return Layer(call, range(len(call.outputs[0].shape)), write)


def is_along_rows(call: Call) -> bool:
    """An operator's default axis depends on its operator set."""
    axis = call.attributes.get("axis", inspect.signature(call.function).parameters["axis"].default)
    return bool(call.inputs[0].shape) and axis in (-1, len(call.inputs[0].shape) - 1)


def _rows(call: Call) -> Layer | None:
    source, *vectors = call.values
    if not is_along_rows(call) or source.shape[-1] > rows.LONGEST:
        return None

    def write(kernel: Kernel, memory: Memory) -> None:
        kind = "softmax" if call.operator == "Softmax" else "layer_norm"
        rows.write(kernel, kind, memory.stored(source), call.attributes.get("epsilon", 1e-5))

    steps = [(text, each, each.shape) for text, each in zip(("{0} * {1}", "{0} + {1}"), vectors, strict=False)]
    return Layer(call, range(len(source.shape)), write, steps)


_LAYERS: dict[str, Callable[[Call], Layer | None]] = {
    "AveragePool": _pool,
    "Conv": _convolution,
    "Gemm": _matrix_product,
    "GlobalAveragePool": _mean,
    "LayerNormalization": _rows,
    "MatMul": _matrix_product,
    "MaxPool": _pool,
    "ReduceMean": _mean,
    "Softmax": _rows,
}
