"""Attention as one kernel, which never stores its scores.

A warp takes 16 queries through the keys, some at a time. It keeps each query's largest score so far, and scales
its sums down whenever that grows. The softmax turns scores into *shares*, by which the values are *mixed*.
"""

import math
from dataclasses import dataclass

from stages.accelerate.cuda import copy_engine, hardware
from stages.accelerate.cuda.elementwise import Chain, literal
from stages.accelerate.cuda.kernel import PROCESSORS, Gpu, Kernel
from stages.accelerate.cuda.views import View, place

DEEPEST = 128
_MANY_TOKENS = 96  # fewer are not worth a warpgroup


@dataclass(frozen=True)
class Division:
    warps: int  # each with 16 queries of its own
    slices: int  # how many such teams of warps share the keys
    keys: int  # that a warp takes in one step
    by_warpgroups: bool = False  # whether four warps multiply together, as only Hopper's can


def _divided(heads: int, queries: int, keys: int, depths: list[int], gpu: Gpu, is_plain: bool) -> Division:
    """Aims at one block for each processor, and lets warps share the keys where there are few queries.

    `depths` are the lengths of a key and of a value, each rounded up to a multiple of 16.
    `is_plain` says whether the copy engine can read all three operands.
    """
    blocks = max(PROCESSORS // heads, 1)  # for each head
    is_roomy_hopper = gpu.is_hopper and gpu.shared >= 200 << 10
    if is_roomy_hopper and is_plain and depths == [64, 64] and min(queries, keys) >= _MANY_TOKENS:
        if (groups := min(math.ceil(queries / 64 / blocks), 3)) == 1:
            slices, steps = min(math.ceil(keys / 48), 4), math.ceil(keys / 320)
            return Division(4, slices, 16 * math.ceil(keys / (16 * slices * steps)), by_warpgroups=True)
        return Division(4 * groups, 1, 16 * math.ceil(keys / 16 / math.ceil(keys / 176)), by_warpgroups=True)
    line = 2 * sum(depths) + 16  # the bytes of one key and its value
    part = 64 * (depths[1] + 8)  # the bytes in which a warp leaves its sums
    warps = min(math.ceil(queries / 16 / blocks), 8, gpu.shared // part)
    step = min(16 * math.ceil(keys / 16), 48 if depths[1] <= 64 else 32)
    slices = min(math.ceil(keys / step), 16 // warps, gpu.shared // (2 * step * line), gpu.shared // (warps * part))
    return Division(warps, slices, step)


def write(kernel: Kernel, queries: View, keys: View, values: View, scoring: Chain) -> None:
    """The views have the axes of the batch, then tokens, then their depth, in aligned runs of 8.

    `scoring` is what happens to each score before the softmax, such as a scale or a mask.
    The results are stored with the last axis of the batch, the heads, after the queries, as the next layer reads them.
    """
    *batch, count, depth = queries.shape
    heads, length, mixed = math.prod(batch), *values.shape[-2:]
    depths = [16 * math.ceil(each / 16) for each in (depth, mixed)]
    is_plain = all(copy_engine.suits(each, len(batch)) for each in (queries, keys, values))
    division = _divided(heads, count, length, depths, kernel.gpu, is_plain)
    tile, step_keys = 16 * division.warps, division.slices * division.keys
    steps = math.ceil(length / step_keys)
    step_bytes = step_keys * 2 * (sum(depths) + (0 if division.by_warpgroups else 8))
    other_bytes = (128 * tile + 64) * division.by_warpgroups  # for the queries, and to keep track of the stages
    stages = min(steps, (kernel.gpu.shared - other_bytes) // step_bytes, 4)
    threads = 32 * division.warps * division.slices
    kernel.begin("attention", (heads, count, length, depth), (math.ceil(count / tile), heads), threads, 4)
    kernel.operations = 2 * heads * count * length * (depth + mixed)
    for name, view in (("QUERY", queries), ("KEY", keys), ("VALUE", values)):
        start = f"({kernel.pointer(view)} + ({place('blockIdx.y', view.axes[:-2])}))"
        kernel.define(**{f"FIRST_{name}": start, f"{name}_STRIDE": view.strides[-2], f"{name}_DEPTH": view.shape[-1]})
    kernel.define(QUERIES=count, KEYS=length, HEADS=math.prod(batch[-1:]), DEPTH=depths[0], MIXED=depths[1])
    kernel.define(WARPS=division.warps, SLICES=division.slices, STEP_KEYS=division.keys)
    kernel.define(STEPS=steps, STAGES=stages, AHEAD=stages if steps <= stages else stages - 1)
    kernel.define(SHARED=max(stages * step_bytes + other_bytes, 4 * division.slices * tile * (depths[1] + 8)))
    kernel.define(SCALE=literal(scoring.without_scales() * math.log2(math.e)), IS_MASKED=bool(scoring.statements))
    kernel.define(WARPGROUPS=division.by_warpgroups)
    if division.by_warpgroups:
        kernel.define(SCORE_AS_GROUP=hardware.warpgroup_product("scores", division.keys, adds="k"))
        kernel.define(MIX_AS_GROUP=hardware.warpgroup_product("sums", 64, from_registers=True, is_transposed=True))
        kernel.write(hardware.WARPGROUPS, copy_engine.INSTRUCTIONS)
        boxes = ("query_map", queries, tile), ("key_map", keys, division.keys), ("value_map", values, division.keys)
        kernel.write(*(copy_engine.map_of(name, view, len(batch), rows) for name, view, rows in boxes))
    products = _AS_WARPGROUPS if division.by_warpgroups else _AS_WARPS
    kernel.write(scoring.source("score", 1, kernel.pointer), _BEGINNING, products, _LOOP, _ENDING)


_BEGINNING = r"""
constexpr int LINES = SLICES * STEP_KEYS, TILE = WARPS * 16;
__shared__ __align__(1024) char shared[SHARED];
const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32 % WARPS, slice = threadIdx.x / 32 / WARPS;
const unsigned first_query = blockIdx.x * TILE + warp * 16;

// A thread has a part of two of its warp's queries, which are its rows.
auto query_of = [&](int row) { return min(first_query + row * 8 + lane / 4, QUERIES - 1u); };
// The largest score starts finite, so that a step whose keys are all masked gives no NaN.
#if IS_MASKED
constexpr float LOWEST = -3.402823466e38f;
#define BELOW(score, most) ((score - most) * SCALE)
#else  // one instruction does, since no score is as large as a mask's
constexpr float LOWEST = -1e20f;
#define BELOW(score, most) fmaf(score, SCALE, -most * SCALE)
#endif
float sums[MIXED / 8][4] = {}, totals[2] = {}, largest[2] = {LOWEST, LOWEST};
"""

# A line of shared memory has one key, its value, and a gap that puts neighbouring lines in different banks.
_AS_WARPS = r"""
unsigned queries[DEPTH / 16][4];
EACH(k, DEPTH / 16) EACH(n, 4) {
  const unsigned term = k * 16 + n / 2 * 8 + lane % 4 * 2;
  const half* pair = FIRST_QUERY + query_of(n % 2) * QUERY_STRIDE + term;
  queries[k][n] = term < QUERY_DEPTH ? *(const unsigned*)pair : 0;
}
auto chunk_at = [&](unsigned line, bool is_value, unsigned chunk) {
  return shared + (line * (DEPTH + MIXED + 8) + is_value * DEPTH + chunk * 8) * 2;
};
auto copy_step = [&](unsigned step) {
  constexpr int CHUNKS = (DEPTH + MIXED) / 8;
  constexpr int APART = THREADS / CHUNKS;  // a thread copies the same chunk of lines that are so far apart
  const bool is_value = threadIdx.x % CHUNKS * 8 >= DEPTH;
  const unsigned term = threadIdx.x % CHUNKS * 8 - is_value * DEPTH, stride = is_value ? VALUE_STRIDE : KEY_STRIDE;
  const bool is_term = term < (is_value ? VALUE_DEPTH : KEY_DEPTH);
  const half* first = (is_value ? FIRST_VALUE : FIRST_KEY) + is_term * term;
  if (threadIdx.x < APART * CHUNKS) EACH(turn, CEILING(LINES, APART)) {
    const unsigned line = turn * APART + threadIdx.x / CHUNKS, key = step * LINES + line;
    char* to = chunk_at(line, is_value, term / 8) + step % STAGES * (chunk_at(LINES, false, 0) - shared);
    if (LINES % APART == 0 || line < LINES) start_copy(to, first + min(key, KEYS - 1u) * stride, is_term * 16);
  }
};
EACH(step, AHEAD) { copy_step(step); end_copy_group(); }
auto begin_step = [&](unsigned step) {
  await_copy_groups<AHEAD - 1>();
  __syncthreads();
  if (step + AHEAD < STEPS) copy_step(step + AHEAD);
  end_copy_group();
};
auto end_step = [](unsigned) {};
auto compare = [&](float (&scores)[STEP_KEYS / 8][4], unsigned first) {
  unsigned keys[4];
  EACH(j, STEP_KEYS / 8) EACH(n, 4) scores[j][n] = 0;
  EACH(k, DEPTH / 16) EACH(j, STEP_KEYS / 16) {
    load_matrices(keys, chunk_at(first + j * 16 + lane / 16 * 8 + lane % 8, false, 2 * k + lane / 8 % 2));
    EACH(n, 2) multiply_halves(scores[2 * j + n], queries[k], keys[2 * n], keys[2 * n + 1]);
  }
};
auto mix = [&](const unsigned (&shares)[STEP_KEYS / 16][4], unsigned first) {
  unsigned values[4];
  EACH(k, STEP_KEYS / 16) EACH(j, MIXED / 16) {
    load_transposed(values, chunk_at(first + k * 16 + lane % 16, true, 2 * j + lane / 16));
    EACH(n, 2) multiply_halves(sums[2 * j + n], shares[k], values[2 * n], values[2 * n + 1]);
  }
};
"""

# Shared memory has the keys' lines, the values', and then the queries'. NVRTC 13.0 was seen to overwrite queries that
# stayed in registers from one step to the next.
_AS_WARPGROUPS = r"""
char *keys = shared, *values = keys + STAGES * LINES * 128, *queries = values + STAGES * LINES * 128;
auto arrivals = (unsigned long long*)(queries + TILE * 128);
auto finished = (unsigned*)(arrivals + STAGES);  // how many warps are done with each stage
auto copy_step = [&](unsigned step) {
  expect_bytes(arrivals + step % STAGES, (2 * LINES + (step == 0) * TILE) * 128);
  if (step == 0) start_box(queries, query_map, FIRST_QUERY, 0, blockIdx.x * TILE, arrivals);
  EACH(each, SLICES) {
    const unsigned line = step * LINES + each * STEP_KEYS, byte = line % (STAGES * LINES) * 128;
    const unsigned key = min(line, KEYS - 1u);  // a slice that has no keys left is masked, and may load any
    start_box(keys + byte, key_map, FIRST_KEY, 0, key, arrivals + step % STAGES);
    start_box(values + byte, value_map, FIRST_VALUE, 0, key, arrivals + step % STAGES);
  }
};
if (threadIdx.x == 0) {
  EACH(stage, STAGES) { open_arrival(arrivals + stage); finished[stage] = 0; }
  SHOW_COPIES_TO_GROUPS;
  EACH(step, STAGES) copy_step(step);
}
__syncthreads();
// No warpgroup waits for another, so one can multiply while another exponentiates. The last warp refills a stage.
auto begin_step = [&](unsigned step) { await_arrival(arrivals + step % STAGES, step / STAGES); };
auto end_step = [&](unsigned step) {
  constexpr unsigned LAST = THREADS / 32 - 1;
  if (step + STAGES < STEPS && lane == 0 && atomicInc(finished + step % STAGES, LAST) == LAST) copy_step(step + STAGES);
  __syncwarp();
};
auto compare = [&](float (&scores)[STEP_KEYS / 8][4], unsigned first) {
  BEGIN_PRODUCTS;
  EACH(k, 4) {
    const auto a = described(queries + warp / 4 * 64 * 128) + 2 * k;
    const auto b = described(keys + first * 128) + 2 * k;
    SCORE_AS_GROUP;
  }
  END_PRODUCTS;
  AWAIT_PRODUCTS(0);
  SETTLE(scores, STEP_KEYS / 8);
};
auto mix = [&](unsigned (&shares)[STEP_KEYS / 16][4], unsigned first) {
  SETTLE(sums, 8);
  EACH(k, STEP_KEYS / 16) EACH(n, 4) asm volatile("" : "+r"(shares[k][n]) :: "memory");
  BEGIN_PRODUCTS;
  EACH(k, STEP_KEYS / 16) {
    const auto& a = shares[k];
    const auto b = described(values + first * 128) + 128 * k;
    MIX_AS_GROUP;
  }
  END_PRODUCTS;
  AWAIT_PRODUCTS(0);
  SETTLE(sums, 8);
};
"""

_LOOP = r"""
#define EACH_SCORE EACH(j, STEP_KEYS / 8) EACH(n, 4)
#define KEY (first_key + j * 8 + lane % 4 * 2 + n % 2)
_Pragma("unroll 1") for (unsigned step = 0; step < STEPS; step++) {
  begin_step(step);
  const unsigned first_key = step * LINES + slice * STEP_KEYS, first_line = step % STAGES * LINES + slice * STEP_KEYS;
  if (!WARPGROUPS && (first_key >= KEYS || first_query >= QUERIES)) continue;
  float scores[STEP_KEYS / 8][4], grown[2] = {largest[0], largest[1]};
  compare(scores, first_line);
  EACH_SCORE {
    float x[1] = {scores[j][n]};
    score(x, fetch_score((blockIdx.y * QUERIES + query_of(n / 2)) * KEYS + min(KEY, KEYS - 1u)));
    scores[j][n] = x[0];
  }
  if (KEYS % LINES && first_key + STEP_KEYS > KEYS) EACH_SCORE if (KEY >= KEYS) scores[j][n] = -INFINITE;
  EACH_SCORE grown[n / 2] = fmaxf(grown[n / 2], scores[j][n]);
  combine_threads<4, 1>(grown, nullptr, Max());
  EACH(row, 2) {
    const float scale = power_of_2((largest[row] - grown[row]) * SCALE);
    largest[row] = grown[row], totals[row] *= scale;
    EACH(j, MIXED / 8) EACH(n, 2) sums[j][2 * row + n] *= scale;
  }
  EACH_SCORE totals[n / 2] += scores[j][n] = power_of_2(BELOW(scores[j][n], largest[n / 2]));
  unsigned shares[STEP_KEYS / 16][4];
  EACH(j, STEP_KEYS / 8) EACH(row, 2)
    shares[j / 2][j % 2 * 2 + row] = two_halves(scores[j][2 * row], scores[j][2 * row + 1]);
  mix(shares, first_line);
  end_step(step);
}
"""

# Each slice leaves, for each query, its sums, its largest score and its total.
_ENDING = r"""
constexpr int PITCH = MIXED + 8;
float* parts = (float*)shared;
__syncthreads();
combine_threads<4, 1>(totals, nullptr, Add());
EACH(row, 2) {
  float* part = parts + (slice * TILE + warp * 16 + row * 8 + lane / 4) * PITCH;
  EACH(j, MIXED / 8) ((Vector<float, 2>*)part)[j * 4 + lane % 4] = {sums[j][2 * row], sums[j][2 * row + 1]};
  if (lane % 4 == 0) part[MIXED] = largest[row], part[MIXED + 1] = totals[row];
}
__syncthreads();
EACH(turn, CEILING(TILE * VALUE_DEPTH / WIDTH, THREADS)) {
  const unsigned at = (turn * THREADS + threadIdx.x) * WIDTH, row = at / VALUE_DEPTH, query = blockIdx.x * TILE + row;
  if (row >= TILE || query >= QUERIES) continue;
  const unsigned token = blockIdx.y / HEADS * QUERIES + query;
  const unsigned index = (token * HEADS + blockIdx.y % HEADS) * VALUE_DEPTH + at % VALUE_DEPTH;
  float x[WIDTH] = {}, most = LOWEST, total = 0;
  EACH(each, SLICES) most = fmaxf(most, parts[(each * TILE + row) * PITCH + MIXED]);
  EACH(each, SLICES) {
    const float* part = parts + (each * TILE + row) * PITCH;
    const float scale = power_of_2((part[MIXED] - most) * SCALE);
    const auto loaded = load<WIDTH>(part + at % VALUE_DEPTH);
    total += scale * part[MIXED + 1];
    EACH(j, WIDTH) x[j] += scale * loaded.at[j];
  }
  EACH(j, WIDTH) x[j] *= reciprocal(total);
  store(index, x, fetch_finish(index));
}
"""
