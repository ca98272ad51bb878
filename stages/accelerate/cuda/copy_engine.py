"""Hopper's copy engine, which moves a *box* of a matrix into shared memory while the threads do other work.

It reads the matrix's shape and address from a *map*, which a program usually passes with each launch. tinygrad passes
only pointers. So our maps are constants in the kernel, and have two more axes, which step through all of memory.
A box must begin inside its matrix: with such a map, one that lies wholly outside is an illegal access.
"""

import ctypes

from stages.accelerate.cuda.views import View, merged

_ORIGIN = 256  # the address at which every map starts, since the driver refuses zero
_FLOAT16, _SHUFFLED_LINES, _FETCH_256_BYTES = 6, 3, 3  # the driver's numbers for these settings

INSTRUCTIONS = rf"""
auto fetch_map = [](const void* map) {{ asm volatile("prefetch.tensormap [%0];" :: "l"(map)); }};
// An arrival counts the bytes of some boxes as they land. Each time that all are there, a new round begins.
auto open_arrival = [](unsigned long long* arrival) {{
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(shared_address(arrival)) : "memory");
}};
auto expect_bytes = [](unsigned long long* arrival, unsigned bytes) {{
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :: "r"(shared_address(arrival)), "r"(bytes) : "memory");
}};
auto await_arrival = [](unsigned long long* arrival, unsigned round) {{
  for (unsigned is_there = 0; !is_there;)
    asm volatile("{{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }}"
                 : "=r"(is_there) : "r"(shared_address(arrival)), "r"(round % 2) : "memory");
}};
// Rows past the matrix's last arrive as zeros.
auto start_box = [](void* to, const void* map, const void* matrix, int term, int row, unsigned long long* arrival) {{
  const unsigned long long at = (unsigned long long)matrix - {_ORIGIN};
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {{%2, %3, %4, %5}}], [%6];"
               :: "r"(shared_address(to)), "l"(map), "r"(term), "r"(row), "r"((unsigned)at / 16),
                  "r"((unsigned)(at >> 32)), "r"(shared_address(arrival)) : "memory");
}};
"""


def suits(matrix: View, batch_axes: int) -> bool:
    """Whether its rows are evenly spaced, and fill whole boxes."""
    rows = merged(matrix.axes[batch_axes:-1])
    return matrix.type == "half" and matrix.shape[-1] % 64 == 0 and len(rows) == 1 and rows[0][1] > 0


def map_of(name: str, matrix: View, batch_axes: int, box_rows: int) -> str:
    """Declares the map for boxes of 64 terms, whose lines land as `shuffled` says."""
    ((rows, stride),) = merged(matrix.axes[batch_axes:-1])
    words = encoded([matrix.shape[-1], rows, 1 << 28, 1 << 25], [2 * stride, 16, 1 << 32], [64, box_rows, 1, 1])
    constant = f"static __constant__ __align__(128) unsigned {name}[] = {{{', '.join(map(hex, words))}}};"
    return f"{constant}\nif (threadIdx.x == 0) fetch_map({name});"


def encoded(sizes: list[int], strides: list[int], box: list[int]) -> list[int]:
    """Only the driver knows a map's format. The strides are in bytes, and the first axis has none."""
    room, long, short = (ctypes.c_uint32 * 48)(), ctypes.c_uint64 * 4, ctypes.c_uint32 * 4
    aligned = (ctypes.c_uint32 * 32).from_buffer(room, -ctypes.addressof(room) % 64)
    shape = ctypes.c_void_p(_ORIGIN), long(*sizes), long(*strides), short(*box), short(1, 1, 1, 1)
    encode = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
    if error := encode(aligned, _FLOAT16, len(sizes), *shape, 0, _SHUFFLED_LINES, _FETCH_256_BYTES, 0):
        raise RuntimeError(f"NVIDIA's driver refused a map for the copy engine, with error {error}")
    return list(aligned)
