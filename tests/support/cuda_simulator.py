"""Runs the source of our CUDA kernels on the processor, with a coroutine for each thread of a block.

Only hardware.INSTRUCTIONS is replaced. A copy lands when it is awaited and no sooner, shared memory and the results
start as NaN, and a misaligned access aborts. Hopper's own instructions are not simulated.
"""

import ctypes
import functools
import re
import subprocess
import tempfile

from tinygrad.engine import realize

from stages.accelerate.cuda import hardware, program

_INSTRUCTIONS = r"""
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#define DEVICE inline
#define __global__
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared_memory")))
__shared__ __attribute__((used)) char so_that_the_section_exists;
extern char __start_shared_memory[], __stop_shared_memory[];
struct { unsigned x, y; } threadIdx, blockIdx;
struct Copy { void* to; const void* from; int bytes, group; };
struct Thread { ucontext_t context; char stack[1 << 16]; Copy copies[999]; int started, landed, groups; bool ended; };
static Thread all[1024];
static ucontext_t scheduler;
static unsigned thread_count, arrived[33], rounds[33];
#define ME all[threadIdx.x]
static void meet(int barrier, unsigned count) {
  const unsigned round = rounds[barrier];
  if (++arrived[barrier] == count) arrived[barrier] = 0, rounds[barrier]++;
  while (rounds[barrier] == round) swapcontext(&ME.context, &scheduler);
}
static void __syncthreads() { meet(32, thread_count); }
static void __syncwarp() { meet(threadIdx.x / 32, 32); }
template <class T> const T* exchanged(T mine) {
  static T posted[1024];
  __syncwarp(), posted[threadIdx.x] = mine, __syncwarp();
  return posted + threadIdx.x / 32 * 32;
}
#define LANE (threadIdx.x % 32)
static float __shfl_xor_sync(unsigned, float x, int distance) { return exchanged(x)[LANE ^ distance]; }
template <class To, class From> To bits(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
#define __uint_as_float bits<float, unsigned>
#define __float_as_uint bits<unsigned, float>
#define rsqrtf(x) (1 / sqrtf(x))
static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
struct half { _Float16 value; };
static float widened(half x) { return x.value; }
static void narrow(half& y, float x) { y.value = x; }
struct Pair { _Float16 at[2]; };
static unsigned two_halves(float low, float high) { return bits<unsigned>(Pair{{(_Float16)low, (_Float16)high}}); }
static float power_of_2(float x) { return exp2f(x); }
static float reciprocal(float x) { return 1 / x; }
static void start_copy(void* to, const void* from, int bytes) {
  if ((size_t)to % 16 || (size_t)from % 16) abort();
  memset(to, 255, 16), ME.copies[ME.started++ % 999] = {to, from, bytes, ME.groups};
}
static void end_copy_group() { ME.groups++; }
template <int PENDING> void await_copy_groups() {
  for (; ME.landed < ME.started; ME.landed++) {
    const Copy& each = ME.copies[ME.landed % 999];
    if (each.group >= ME.groups - PENDING) break;
    memset(each.to, 0, 16), memcpy(each.to, each.from, each.bytes);
  }
}
static void load_matrices(unsigned (&m)[4], const void* row) {
  auto rows = exchanged((const unsigned*)row);
  for (int n = 0; n < 4; n++) m[n] = rows[n * 8 + LANE / 4][LANE % 4];
}
static void load_transposed(unsigned (&m)[4], const void* row) {
  auto rows = exchanged((const unsigned short*)row) + LANE % 4 * 2;
  for (int n = 0; n < 4; n++) m[n] = rows[n * 8][LANE / 4] | rows[n * 8 + 1][LANE / 4] << 16;
}
struct Factors { unsigned a[4], b[2]; };
template <class Dot> void on_cores(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, Dot dot) {
  auto of = exchanged(Factors{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  for (int n = 0; n < 4; n++) for (int t = 0; t < 4; t++) for (int k = 0; k < 2; k++)
    sums[n] += dot(of[LANE / 4 * 4 + t].a[2 * k + n / 2], of[(LANE % 4 * 2 + n % 2) * 4 + t].b[k]);
}
#define multiply_halves(...) on_cores(__VA_ARGS__, [](unsigned a, unsigned b) { \
  Pair x = bits<Pair>(a), y = bits<Pair>(b); return (float)x.at[0] * y.at[0] + (float)x.at[1] * y.at[1]; })
#define multiply_tf32(...) on_cores(__VA_ARGS__, [](unsigned a, unsigned b) { \
  return bits<float>(a & 0xffffe000) * bits<float>(b & 0xffffe000); })
"""

_LAUNCH = r"""
static void** arguments;
static void run_thread() { CALL; ME.ended = true; }
extern "C" void launch(void** buffers, unsigned across, unsigned down, unsigned threads) {
  if (threads != THREADS) abort();
  arguments = buffers, thread_count = THREADS;
  for (blockIdx.y = 0; blockIdx.y < down; blockIdx.y++) for (blockIdx.x = 0; blockIdx.x < across; blockIdx.x++) {
    memset(__start_shared_memory, 255, __stop_shared_memory - __start_shared_memory);
    for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
      getcontext(&ME.context), ME.started = ME.landed = ME.groups = ME.ended = 0;
      ME.context.uc_stack = {ME.stack, 0, sizeof ME.stack}, ME.context.uc_link = &scheduler;
      makecontext(&ME.context, run_thread, 0);
    }
    for (bool is_busy = true; is_busy;)
      for (is_busy = false, threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++)
        if (!ME.ended) is_busy = true, swapcontext(&scheduler, &ME.context);
  }
}
"""


@functools.cache
def _library(source):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        flags = "-std=c++17 -shared -fPIC -w -fsanitize=alignment -fsanitize-undefined-trap-on-error -x c++ -"
        subprocess.run(["g++", *flags.split(), "-o", file.name], input=source, text=True, check=True)
        return ctypes.CDLL(file.name)


def _launch(source, results, *inputs, global_size, local_size, **_):
    name, parameters = re.search(r"^(\w+)\((RESULT.*)\) \{$", source, re.MULTILINE).groups()
    arguments = (f"({each}*)arguments[{number}]" for number, each in enumerate(re.findall(r"(\w+)\*", parameters)))
    source = source.replace(hardware.INSTRUCTIONS, _INSTRUCTIONS)
    library = _library(source + _LAUNCH.replace("CALL", f"{name}({', '.join(arguments)})"))
    ctypes.memset(results.va_addr, 255, results.size)
    addresses = [each.va_addr for each in (results, *inputs)]
    library.launch((ctypes.c_void_p * len(addresses))(*addresses), *global_size[:2], local_size[0])


def install():
    """From now on, tinygrad schedules our kernels as on a GPU, and its CPU device has the simulator run them."""
    own_runtime = realize.get_runtime

    def runtime(device, node, **settings):
        source = node.src[2].arg
        is_ours = hardware.INSTRUCTIONS in source
        return functools.partial(_launch, source) if is_ours else own_runtime(device, node, **settings)

    program.compiled, realize.get_runtime = lambda *_: b"", runtime
