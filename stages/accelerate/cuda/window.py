"""Layers that slide a window over each channel by itself: depthwise convolutions, pools and means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stages.accelerate.cuda.kernel import Kernel, widest
from stages.accelerate.cuda.views import View, coordinates, place

_BUSY_THREADS = 1 << 15  # a layer with fewer results is spread over more threads, each of which waits for fewer loads
_FEW_TAPS = 9


@dataclass(frozen=True)
class Window:
    """Each field has a number for each of an image's sides. A matrix has no sides."""

    sizes: Sequence[int] = ()
    outputs: Sequence[int] = ()
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()  # before the first pixel

    def place(self, pixel: str, tap: Sequence[str], axes: Sequence[tuple[int, int]]) -> tuple[str, str]:
        """In C, the offset that an output pixel reads at one tap of the window, and whether that is in the image.

        `axes` are the image's, without its channels: any number of outer ones, and then the sides.
        """
        outer = len(axes) - len(self.sizes)
        image, *spot = coordinates(pixel, [1, *self.outputs])
        offsets, conditions = [place(image, axes[:outer])], ["true"]
        for side, (length, stride) in enumerate(axes[outer:]):
            step, dilation, pad = self.strides[side], self.dilations[side], self.pads[side]
            position = f"({spot[side]} * {step} - {pad} + {tap[side]} * {dilation})"
            offsets.append(f"{position} * {stride}")
            if pad or (self.outputs[side] - 1) * step + (self.sizes[side] - 1) * dilation >= length:
                conditions.append(f"{position} < {length}u")  # a position before the image has wrapped around
        return " + ".join(offsets), " && ".join(conditions)


def _divided(results: int, lines: int, taps: int) -> tuple[int, int, int]:
    """How many threads share a window's lines, how many channels each takes, and how many threads a block has."""
    if lines > _FEW_TAPS:
        parts = min(1 << (lines // 4).bit_length(), 256 if results < 2048 else 64)
        return parts, max(results * parts // _BUSY_THREADS, 2), min(max(4 * parts, 128), 512)
    parts = 1 if taps <= _FEW_TAPS and results > _BUSY_THREADS else 1 << (lines - 1).bit_length()
    return parts, 8 if results * parts >= 32 * _BUSY_THREADS else 4, 256 if parts >= 8 else 128


def write(kernel: Kernel, kind: str, image: View, window: Window, weights: View | None = None) -> None:
    """`image` and `weights` have their channels last. The weights may have several for each channel of the image.

    `kind` is `depthwise`, `max`, `mean`, or `padded_mean` where the padding counts as pixels of 0.
    """
    channels, taps = (weights or image).shape[-1], math.prod(window.sizes)
    lines, copies = window.sizes[0], channels // image.shape[-1]
    parts, most, threads = _divided(kernel.size, lines, taps)
    width = widest(channels, *([weights] if weights else []), *([image] if copies == 1 else []), most=most)
    kernel.begin(kind, (*image.shape, taps), (math.ceil(kernel.size / width * parts / threads), 1), threads, width)
    kernel.operations = 2 * kernel.size * taps
    kernel.define(RESULTS=kernel.size, CHANNELS=channels, COPIES=copies, LINES=lines, LINE=taps // lines, PARTS=parts)
    kernel.define(COMBINE="Max" if kind == "max" else "Add", NEUTRAL="-INFINITE" if kind == "max" else 0)
    kernel.define(DIVISOR={"mean": "x[WIDTH]", "padded_mean": taps}.get(kind, 1), COUNTS=kind == "mean")
    tap = ["line", *coordinates("tap", window.sizes[1:])]
    offset, is_inside = window.place("pixel", tap, image.axes[:-1])
    kernel.define(IMAGE=kernel.pointer(image), OFFSET=f"({offset})", IS_INSIDE=f"({is_inside})")
    kernel.define(CHANNEL_STRIDE=image.strides[-1], TYPE=image.type)
    if weights:
        taps_offset = " + ".join(f"{at} * {stride}" for at, stride in zip(tap, weights.strides, strict=False))
        kernel.define(WEIGHTS=f"({kernel.pointer(weights)} + ({taps_offset} + channel * {weights.strides[-1]}))")
    kernel.write(_BODY)


_BODY = r"""
constexpr int SPOTS = THREADS / PARTS;
__shared__ float shared[PARTS > 1 ? THREADS * (WIDTH + COUNTS) : 1];
const unsigned wanted = (blockIdx.x * SPOTS + threadIdx.x % SPOTS) * WIDTH, part = threadIdx.x / SPOTS;
const unsigned index = wanted < RESULTS ? wanted : 0, pixel = index / CHANNELS, channel = index % CHANNELS;
const auto operands = fetch_finish(index);
float x[WIDTH + COUNTS];  // a mean counts its pixels in the last one
EACH(j, WIDTH + COUNTS) x[j] = NEUTRAL;
_Pragma("unroll 8") for (unsigned first = 0; first < LINES; first += PARTS) {
  UNROLLED for (unsigned tap = 0; tap < LINE; tap++) {
    const unsigned line = first + part < LINES ? first + part : 0;
    const bool is_inside = first + part < LINES && IS_INSIDE;
    const TYPE* from = IMAGE + (is_inside ? OFFSET : 0);  // loads without a condition are all in flight together
    Vector<TYPE, WIDTH> pixels;
    if (COPIES == 1) pixels = load<WIDTH>(from + channel * CHANNEL_STRIDE);
    else EACH(j, WIDTH) pixels.at[j] = from[(channel + j) / COPIES * CHANNEL_STRIDE];
#ifdef WEIGHTS
    const auto weights = load<WIDTH>(WEIGHTS);
    EACH(j, WIDTH) x[j] += (is_inside ? widened(pixels.at[j]) : 0) * widened(weights.at[j]);
#else
    EACH(j, WIDTH) x[j] = COMBINE()(x[j], is_inside ? widened(pixels.at[j]) : NEUTRAL);
    if (COUNTS) x[WIDTH + COUNTS - 1] += is_inside;
#endif
  }
}
combine_threads<THREADS, SPOTS>(x, shared, COMBINE());
float y[WIDTH];
EACH(j, WIDTH) y[j] = x[j] * (1.f / DIVISOR);
if (part == 0 && wanted < RESULTS) store(index, y, operands);
"""
