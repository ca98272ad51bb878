"""Matrix products and convolutions of any size, on the tensor cores.

Each result is the sum over a row of `left` times a row of `right`, which is a column of the result. A convolution's
rows are its windows, read in place. Both operands stream through shared memory, in *chunks* of 16 bytes that are
copied several steps ahead, by the threads or by Hopper's copy engine. A *panel* has 8 chunks of each of a tile's
rows and columns.
"""

import math

from stages.accelerate.cuda import copy_engine, hardware, tiles
from stages.accelerate.cuda.kernel import Kernel, widest
from stages.accelerate.cuda.tiles import Problem
from stages.accelerate.cuda.views import SIZES, View, coordinates, place
from stages.accelerate.cuda.window import Window

CHUNK = 16  # bytes
MOST_BATCHES = 65535  # the limit of a grid's second axis


def write(kernel: Kernel, left: View, right: View, batch_axes: int, window: Window) -> None:
    """Both views begin with the axes of the batch, and end with the terms, in aligned chunks.

    Between those, `left` has the rows' axes and then an image's sides, and `right` has the columns and then the
    window's sides. A convolution's batch is its groups, whose results lie side by side in each pixel.
    """
    batches, columns, terms = math.prod(left.shape[:batch_axes]), right.shape[batch_axes], left.shape[-1]
    rows, size, taps = kernel.size // (batches * columns), SIZES[left.type], math.prod(window.sizes)
    tap_chunks = math.ceil(terms * size / CHUNK)
    is_plain = not window.sizes and all(copy_engine.suits(each, batch_axes) for each in (left, right))
    problem = Problem(batches, rows, columns, taps * tap_chunks, left.type == "half", is_plain)
    tiling = tiles.best(problem, kernel.gpu)
    width = widest(columns, most=tiling.rows * tiling.columns // (tiling.threads * tiling.peers))
    blocks = tiling.blocks(problem) // batches
    kernel.begin("product", (batches, rows, columns, taps * terms), (blocks, batches), tiling.threads, width)
    kernel.operations = 2 * kernel.size * taps * terms
    if tiling.peers > 1:
        kernel.qualifiers = "__cluster_dims__(PEERS, 1, 1)"

    tap = coordinates("chunk / TAP_CHUNKS", window.sizes)
    pixel, is_inside = window.place("row", tap, left.axes[batch_axes:-1])
    weight = f"row * {right.strides[batch_axes]} + {place('chunk / TAP_CHUNKS', right.axes[batch_axes + 1 : -1])}"
    for name, view, offset in (("LEFT", left, pixel), ("RIGHT", right, weight)):
        start = f"({kernel.pointer(view)} + ({place('blockIdx.y', view.axes[:batch_axes])}))"
        kernel.define(**{name: start, f"{name}_OFFSET": f"({offset})"})
    row_stride, batch_stride = (batches * columns, columns) if window.sizes else (columns, rows * columns)
    kernel.define(ROWS=rows, COLUMNS=columns, ROW_STRIDE=row_stride, BATCH_STRIDE=batch_stride, TYPE=left.type)
    kernel.define(CHUNKS=problem.chunks, TAP_CHUNKS=tap_chunks, TAP_BYTES=terms * size, IS_INSIDE=f"({is_inside})")
    kernel.define(TILE_ROWS=tiling.rows, TILE_COLUMNS=tiling.columns, SLICES=tiling.slices, PEERS=tiling.peers)
    kernel.define(ROW_WARPS=tiling.row_warps, COLUMN_WARPS=tiling.column_warps, SHARED=tiling.shared_bytes)
    kernel.define(STEPS=tiling.steps(problem), STAGES=tiling.stages, AHEAD=tiling.ahead(problem))
    if tiling.by_warpgroups:
        kernel.define(MULTIPLY_AS_GROUP=hardware.warpgroup_product("sums[0]", tiling.rows))
        kernel.write(hardware.WARPGROUPS)
    if tiling.by_engine:
        kernel.write(copy_engine.INSTRUCTIONS, copy_engine.map_of("left_map", left, batch_axes, tiling.rows))
        kernel.write(copy_engine.map_of("right_map", right, batch_axes, tiling.columns))
    multiply = _AS_WARPGROUPS if tiling.by_warpgroups else _HALVES if problem.is_half else _FLOATS
    copying = _ENGINE_COPIES if tiling.by_engine else _THREADS_COPY
    kernel.write(_BEGINNING, multiply, copying, _LOOP, _ENDING)


_BEGINNING = r"""
constexpr int TEAM = THREADS / SLICES, PANEL = (TILE_COLUMNS + TILE_ROWS) * 128, ROW_TILES = CEILING(ROWS, TILE_ROWS);
constexpr int DOWN = TILE_COLUMNS / COLUMN_WARPS / 16, ACROSS = TILE_ROWS / ROW_WARPS / 8;  // instructions of a warp
__shared__ __align__(1024) char shared[SHARED];
const unsigned lane = threadIdx.x % 32, member = threadIdx.x % TEAM, slice = threadIdx.x / TEAM;
const unsigned peer = blockIdx.x % PEERS, tile = blockIdx.x / PEERS;
const unsigned first_row = tile % ROW_TILES * TILE_ROWS, first_column = tile / ROW_TILES * TILE_COLUMNS;
const unsigned warp_column = member / 32 % COLUMN_WARPS * DOWN * 16, warp_row = member / 32 / COLUMN_WARPS * ACROSS * 8;

// A panel has a line of 128 bytes for each column, and then for each row.
auto panel_of = [&](unsigned step) { return shared + (step % STAGES * SLICES + slice) * PANEL; };
float sums[DOWN][ACROSS][4] = {};
"""

_HALVES = r"""
auto multiply = [&](const char* panel) { EACH(side, 2) {
  unsigned columns[DOWN][2][4], rows[4];
  EACH(i, DOWN) EACH(k, 2)
    load_matrices(columns[i][k], panel + shuffled(warp_column + i * 16 + lane % 16, side * 4 + k * 2 + lane / 16));
  EACH(j, ACROSS) {
    load_matrices(rows, panel + shuffled(TILE_COLUMNS + warp_row + j * 8 + lane % 8, side * 4 + lane / 8));
    EACH(k, 2) EACH(i, DOWN) multiply_halves(sums[i][j], columns[i][k], rows[2 * k], rows[2 * k + 1]);
  }
}};
"""

# A float32 is the sum of two numbers that the tensor cores take exactly, or nearly, so three products give its
# precision. The cores round their sums towards zero, so they only ever add up a few terms.
_FLOATS = r"""
auto load_split = [](unsigned (&high)[4], unsigned (&low)[4], const char* from) {
  load_matrices(low, from);
  EACH(n, 4) {
    high[n] = (low[n] + 0x1000) & 0xffffe000;
    low[n] = __float_as_uint(__uint_as_float(low[n]) - __uint_as_float(high[n]));
  }
};
auto multiply = [&](const char* panel) { EACH(side, 2) {
  unsigned columns[DOWN][2][4], columns_low[DOWN][2][4], rows[4], rows_low[4];
  EACH(i, DOWN) EACH(k, 2) load_split(
    columns[i][k], columns_low[i][k], panel + shuffled(warp_column + i * 16 + lane % 16, side * 4 + k * 2 + lane / 16));
  EACH(j, ACROSS) {
    load_split(rows, rows_low, panel + shuffled(TILE_COLUMNS + warp_row + j * 8 + lane % 8, side * 4 + lane / 8));
    EACH(i, DOWN) {
      float part[4] = {};
      EACH(k, 2) multiply_tf32(part, columns_low[i][k], rows[2 * k], rows[2 * k + 1]);
      EACH(k, 2) multiply_tf32(part, columns[i][k], rows_low[2 * k], rows_low[2 * k + 1]);
      EACH(k, 2) multiply_tf32(part, columns[i][k], rows[2 * k], rows[2 * k + 1]);
      EACH(n, 4) sums[i][j][n] += part[n];
    }
  }
}};
"""

_AS_WARPGROUPS = r"""
auto multiply = [&](const char* panel) {
  BEGIN_PRODUCTS;
  EACH(k, 4) {
    const auto a = described(panel + warp_column / 64 * 64 * 128) + 2 * k;
    const auto b = described(panel + TILE_COLUMNS * 128) + 2 * k;
    MULTIPLY_AS_GROUP;
  }
  END_PRODUCTS;
};
"""

# Each way to copy defines `take_step`, which has a step's panel multiplied once it is there, and starts a later copy.
_THREADS_COPY = r"""
auto copy_step = [&](unsigned step) {
  const unsigned chunk = ((peer * STEPS + step) * SLICES + slice) * 8 + member % 8, byte = chunk % TAP_CHUNKS * 16;
  const bool is_term = CHUNKS == PEERS * STEPS * SLICES * 8 || chunk < CHUNKS;
  const int bytes = TAP_BYTES % 16 && byte + 16 > TAP_BYTES ? TAP_BYTES % 16 : 16;
  auto copy = [&](unsigned line, const TYPE* start, unsigned offset, bool is_wanted) {
    const TYPE* from = start + (is_wanted ? offset + byte / (unsigned)sizeof(TYPE) : 0);
    start_copy(panel_of(step) + shuffled(line, member % 8), from, is_wanted ? bytes : 0);
  };
  EACH(turn, CEILING(TILE_COLUMNS * 8, TEAM)) {
    const unsigned line = turn * (TEAM / 8) + member / 8, row = first_column + line;
    if (line < TILE_COLUMNS) copy(line, RIGHT, RIGHT_OFFSET, is_term && (COLUMNS % TILE_COLUMNS == 0 || row < COLUMNS));
  }
  EACH(turn, CEILING(TILE_ROWS * 8, TEAM)) {
    const unsigned line = turn * (TEAM / 8) + member / 8, row = first_row + line;
    const bool is_row = ROWS % TILE_ROWS == 0 || row < ROWS;
    if (line < TILE_ROWS) copy(TILE_COLUMNS + line, LEFT, LEFT_OFFSET, is_term && is_row && IS_INSIDE);
  }
};
EACH(step, AHEAD) { copy_step(step); end_copy_group(); }
auto take_step = [&](unsigned step) {
  await_copy_groups<AHEAD - 1>();
#ifdef MULTIPLY_AS_GROUP
  SHOW_COPIES_TO_GROUPS;
  __syncthreads();
  multiply(panel_of(step));
  if (step + AHEAD < STEPS) copy_step(step + AHEAD);
  AWAIT_PRODUCTS(1);
#else
  if (TEAM == 32) __syncwarp(); else __syncthreads();
  if (step + AHEAD < STEPS) copy_step(step + AHEAD);
  multiply(panel_of(step));
#endif
  end_copy_group();
};
"""

_ENGINE_COPIES = r"""
auto arrival_of = [&](unsigned step) { return (unsigned long long*)(shared + SHARED) - 1 - step % STAGES; };
auto copy_step = [&](unsigned step) {
  expect_bytes(arrival_of(step), SLICES * PANEL);
  EACH(each, SLICES) {
    const int term = ((peer * STEPS + step) * SLICES + each) * 64;
    char* panel = panel_of(step) + each * PANEL;
    start_box(panel, right_map, RIGHT, term, first_column, arrival_of(step));
    start_box(panel + TILE_COLUMNS * 128, left_map, LEFT, term, first_row, arrival_of(step));
  }
};
if (threadIdx.x == 0) {
  EACH(step, STAGES) open_arrival(arrival_of(step));
  SHOW_COPIES_TO_GROUPS;
  EACH(step, STAGES) copy_step(step);
}
__syncthreads();
auto take_step = [&](unsigned step) {
  await_arrival(arrival_of(step), step / STAGES);
  multiply(panel_of(step));
  AWAIT_PRODUCTS(1);
  if (step == 0 || step - 1 + STAGES >= STEPS) return;
  __syncthreads();  // every warpgroup is done with the step before, so its stage is free
  if (threadIdx.x == 0) copy_step(step - 1 + STAGES);
};
"""

_LOOP = r"""
// In the end the peers share out the tile's results, WIDTH at a time. A thread with few loads their operands now.
constexpr int PIECES = TILE_ROWS * TILE_COLUMNS / WIDTH, TURNS = CEILING(PIECES, THREADS * PEERS);
constexpr int BURST = TURNS < 4 ? TURNS : 4;
Operands_finish operands[BURST];
auto locate = [&](unsigned turn, unsigned& row, unsigned& column, unsigned& index) {
  const unsigned piece = (turn * PEERS + peer) * THREADS + threadIdx.x;
  row = piece / (TILE_COLUMNS / WIDTH), column = piece % (TILE_COLUMNS / WIDTH) * WIDTH;
  index = blockIdx.y * BATCH_STRIDE + (first_row + row) * ROW_STRIDE + first_column + column;
  return piece < PIECES && first_row + row < ROWS && first_column + column < COLUMNS;
};
auto fetch_burst = [&](unsigned first) {
  unsigned row, column, index;
  EACH(turn, BURST) operands[turn] = fetch_finish(locate(first + turn, row, column, index) ? index : 0);
};
if (TURNS <= 2) fetch_burst(0);
_Pragma("unroll 1") for (unsigned step = 0; step < STEPS; step++) take_step(step);
if (TURNS > 2) fetch_burst(0);
#ifdef MULTIPLY_AS_GROUP
AWAIT_PRODUCTS(0);
SETTLE(sums[0], ACROSS);
#endif
"""

_ENDING = r"""
constexpr int PITCH = TILE_COLUMNS + 4, PART = WIDTH < 4 ? WIDTH : 4;
float* parts = (float*)shared;  // each slice's sums, by row and column
__syncthreads();
EACH(i, DOWN) EACH(j, ACROSS) EACH(n, 4) {
  const unsigned row = warp_row + j * 8 + lane % 4 * 2 + n % 2, column = warp_column + i * 16 + lane / 4 + n / 2 * 8;
  parts[(slice * TILE_ROWS + row) * PITCH + column] = sums[i][j][n];
}
#if PEERS > 1
#define MEET_PEERS asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory")
MEET_PEERS;
auto parts_of = [&](unsigned other) {
  const float* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(parts), "r"(other));
  return theirs;
};
#else
__syncthreads();
auto parts_of = [&](unsigned) { return parts; };
#endif
_Pragma("unroll 1") for (unsigned first = 0; first < TURNS; first += BURST) {
  Operands_finish present[BURST];
  EACH(turn, BURST) present[turn] = operands[turn];
  if (first + BURST < TURNS) fetch_burst(first + BURST);
  EACH(turn, BURST) {
    unsigned row, column, index;
    if (!locate(first + turn, row, column, index)) continue;
    float x[WIDTH] = {};
    EACH(other, PEERS) EACH(each, SLICES) EACH(part, WIDTH / PART) {
      const auto loaded = load<PART>(parts_of(other) + (each * TILE_ROWS + row) * PITCH + column + part * PART);
      EACH(j, PART) x[part * PART + j] += loaded.at[j];
    }
    store(index, x, present[turn]);
  }
}
#if PEERS > 1
MEET_PEERS;  // a block's shared memory is gone once it ends
#endif
"""
