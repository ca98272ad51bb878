"""Layer normalisation and softmax as one kernel each, where tinygrad makes three. A row stays in registers."""

import math

from stages.accelerate.cuda.elementwise import literal
from stages.accelerate.cuda.kernel import Kernel, widest
from stages.accelerate.cuda.views import View, place

LONGEST = 1 << 14
_BLOCK = 128  # threads; short rows share a block


def write(kernel: Kernel, kind: str, rows: View, epsilon: float = 0) -> None:
    """`kind` is `layer_norm` or `softmax`, along the last axis."""
    length = rows.shape[-1]
    count, width = kernel.size // length, widest(length, rows)
    team = min(1 << (length // width - 1).bit_length(), 512)  # the threads that share a row
    team = 32 if team == 64 else team  # one warp needs no shared memory
    threads = _BLOCK if team <= 32 else team
    kernel.begin(kind, (count, length), (math.ceil(count * team / threads), 1), threads, width)
    kernel.operations = 8 * kernel.size
    kernel.define(ROWS=count, LENGTH=length, TEAM=team, IS_SOFTMAX=kind == "softmax", EPSILON=literal(epsilon))
    kernel.define(ROW=f"({kernel.pointer(rows)} + ({place('row', rows.axes[:-1])}))", STRIDE=rows.strides[-1])
    kernel.write(_BODY)


_BODY = r"""
constexpr int TURNS = CEILING(LENGTH, TEAM * WIDTH);
__shared__ float shared[2][TEAM];
const unsigned wanted = (blockIdx.x * THREADS + threadIdx.x) / TEAM, row = wanted < ROWS ? wanted : 0;
auto column = [&](int turn) { return (turn * TEAM + threadIdx.x % TEAM) * WIDTH; };
float x[TURNS][WIDTH], centre[1] = {IS_SOFTMAX ? -INFINITE : 0}, total[1] = {0};
Operands_finish operands[TURNS];
EACH(turn, TURNS) {
  const unsigned at = column(turn) < LENGTH ? column(turn) : 0;
  const auto loaded = load<WIDTH>(ROW + at * STRIDE);
  operands[turn] = fetch_finish(row * LENGTH + at);
  EACH(j, WIDTH) x[turn][j] = widened(loaded.at[j]);
}
#define EACH_VALUE EACH(turn, TURNS) if (column(turn) < LENGTH) EACH(j, WIDTH)
#if IS_SOFTMAX
EACH_VALUE centre[0] = fmaxf(centre[0], x[turn][j]);
combine_threads<TEAM, 1>(centre, shared[0], Max());
EACH_VALUE total[0] += x[turn][j] = exponential(x[turn][j] - centre[0]);
combine_threads<TEAM, 1>(total, shared[1], Add());
const float scale = 1 / total[0];
#else
EACH_VALUE centre[0] += x[turn][j];
combine_threads<TEAM, 1>(centre, shared[0], Add());
EACH_VALUE { x[turn][j] -= centre[0] * (1.f / LENGTH); total[0] += x[turn][j] * x[turn][j]; }
combine_threads<TEAM, 1>(total, shared[1], Add());
const float scale = rsqrtf(total[0] * (1.f / LENGTH) + EPSILON);
#endif
EACH_VALUE x[turn][j] *= scale;
EACH(turn, TURNS) if (column(turn) < LENGTH && wanted < ROWS)
  store(row * LENGTH + column(turn), x[turn], operands[turn]);
"""
