"""One kernel's source as it is put together, with the buffers that it takes and how it is launched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stages.accelerate.cuda import hardware
from stages.accelerate.cuda.elementwise import Chain
from stages.accelerate.cuda.views import View, place

_WIDEST = 8  # elements that a thread stores at a time, which divides the width of every tile
PROCESSORS = 132  # the multiprocessors of an H100 or H200, the only GPUs on which sizes were timed


@dataclass(frozen=True)
class Gpu:
    arch: str  # as the compiler names it
    is_hopper: bool  # then four warps can multiply together, and blocks can form clusters
    shared: int  # the bytes of shared memory that a block may have


@dataclass
class Kernel:
    """A layer's writer fills it in. Its body ends by calling `store(index, x, fetch_finish(index))` on its results."""

    gpu: Gpu
    type: str  # of what it stores
    size: int
    finish: Chain  # what it does to each result before storing it
    name: str = ""
    grid: tuple[int, int] = (1, 1)
    threads: int = 1
    operations: int = 0
    qualifiers: str = ""
    inputs: list[View] = field(default_factory=list)  # one view of each buffer that it reads
    _macros: dict[str, Any] = field(default_factory=dict)
    _parts: list[str] = field(default_factory=list)

    def pointer(self, view: View) -> str:
        """The C expression for the address of the view's first element."""
        if not any(each.buffer is view.buffer for each in self.inputs):
            self.inputs.append(view)
        number = next(number for number, each in enumerate(self.inputs) if each.buffer is view.buffer)
        return f"(input{number} + {view.offset})"

    def define(self, **macros: Any) -> None:
        self._macros |= {name: int(value) if isinstance(value, bool) else value for name, value in macros.items()}

    def write(self, *parts: str) -> None:
        self._parts += parts

    def begin(self, kind: str, sizes: Sequence[int], grid: tuple[int, int], threads: int, width: int) -> None:
        """A thread stores `width` neighbouring results at a time."""
        self.name, self.grid, self.threads = "_".join(map(str, (kind, *sizes))), grid, threads
        self.define(THREADS=threads, WIDTH=width, RESULT=self.type)
        self.write(self.finish.source("finish", width, self.pointer), _STORE)

    def only_finish(self) -> None:
        """Makes it a kernel with no layer, whose results come from the elementwise operators alone."""
        self._for_each_result("elementwise", "0", widest(self.size, most=self.size >> 15))

    def copy(self, source: View, pitch: int) -> None:
        """Makes it a kernel that stores the view densely, but for zeros that lengthen its last axis to `pitch`."""
        (length, stride), term = source.axes[-1], f"(index + j) % {pitch}"
        element = f"{self.pointer(source)}[{place(f'index / {pitch}', source.axes[:-1])} + {term} * {stride}]"
        self._for_each_result("copy", f"{term} < {length} ? widened({element}) : 0", widest(pitch))

    def _for_each_result(self, kind: str, value: str, width: int) -> None:
        self.begin(kind, [self.size], (math.ceil(self.size / width / 128), 1), 128, width)
        self.operations = self.size * len(self.finish.statements)
        self.define(RESULTS=self.size, VALUE=f"({value})")
        self.write(_EACH_RESULT)

    @property
    def source(self) -> str:
        inputs = "".join(f", const {each.type}* __restrict__ input{number}" for number, each in enumerate(self.inputs))
        return "\n".join(
            [
                hardware.INSTRUCTIONS + hardware.HELPERS,
                *(f"#define {name} {value}" for name, value in self._macros.items()),
                f'extern "C" __global__ void __launch_bounds__(THREADS) {self.qualifiers}',
                f"{self.name}(RESULT* __restrict__ results{inputs}) {{",
                *self._parts,
                "}\n",
            ]
        )


_EACH_RESULT = """
const unsigned index = (blockIdx.x * THREADS + threadIdx.x) * WIDTH;
if (index >= RESULTS) return;
float x[WIDTH];
EACH(j, WIDTH) x[j] = VALUE;
store(index, x, fetch_finish(index));"""

_STORE = """
auto store = [&](unsigned index, float (&x)[WIDTH], const Operands_finish& operands) {
  finish(x, operands);
  Vector<RESULT, WIDTH> narrowed;
  EACH(j, WIDTH) narrow(narrowed.at[j], x[j]);
  *(Vector<RESULT, WIDTH>*)(results + index) = narrowed;
};"""


def widest(length: int, *views: View, most: int = _WIDEST) -> int:
    """The most neighbours that one instruction can take from each of the views, in runs of this length."""
    width = math.gcd(length, 1 << min(max(most, 1), _WIDEST).bit_length() - 1)
    while width > 1 and not all(view.is_aligned(width) for view in views):
        width //= 2
    return width
