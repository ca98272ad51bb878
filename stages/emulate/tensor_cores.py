"""Tensor cores on the host: the 32 threads of a warp each hold a piece of three matrices, and multiply them together.

The layouts are the vendors', not tinygrad's, so a kernel that deals its pieces out wrongly goes wrong here too.
"""

from dataclasses import dataclass

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from stages.emulate.scalars import unsupported

WARP = 32


@dataclass(frozen=True)
class FragmentLayout:
    """Each field is C for the place, in one matrix of D = A @ B + C, of the element `e` that thread `lane` holds."""

    a: str
    b: str
    c: str


_NVIDIA_C = "[lane / 4 + e / 2 * 8][lane % 4 * 2 + e % 2]"
_NVIDIA_HALF = FragmentLayout(
    a="[lane / 4 + e / 2 % 2 * 8][lane % 4 * 2 + e % 2 + e / 4 * 8]",
    b="[lane % 4 * 2 + e % 2 + e / 2 * 8][lane / 4]",
    c=_NVIDIA_C,
)
_NVIDIA_FLOAT = FragmentLayout(
    a="[lane / 4 + e % 2 * 8][lane % 4 + e / 2 * 4]", b="[lane % 4 + e * 4][lane / 4]", c=_NVIDIA_C
)
_RDNA4 = FragmentLayout(
    a="[lane % 16][lane / 16 * 4 + e % 4 + e / 4 * 8]",
    b="[lane / 16 * 4 + e % 4 + e / 4 * 8][lane % 16]",
    c="[lane / 16 * 8 + e][lane % 16]",
)
# The key is the device, the dtype of A, and how many of A's elements a thread holds.
_LAYOUTS = {
    ("CUDA", dtypes.half, 8): _NVIDIA_HALF,
    ("CUDA", dtypes.half, 4): _NVIDIA_HALF,
    ("CUDA", dtypes.float, 4): _NVIDIA_FLOAT,
    ("AMD", dtypes.half, 8): _RDNA4,
}


def multiply(wmma: UOp, operands: list[str], result: str, threads: int) -> str:
    """Writes C for one instruction in each warp of a group. The operands and the result are subscripted by `thread`."""
    (columns, rows, depth), dtype, device = wmma.arg[:3]
    counts = [source.max_numel() for source in wmma.src]
    layout = _LAYOUTS.get((device, dtype, counts[0]))
    if layout is None or threads % WARP:
        raise unsupported(f"this architecture's tensor cores on {dtype} (TC=0 in the target's env avoids them)")

    def each(count: int, statement: str) -> str:
        lanes = f"for (int lane = 0, thread = first; lane < {WARP}; lane++, thread++)"
        return f'{lanes} _Pragma("unroll") for (int e = 0; e < {count}; e++) {statement};'

    return f"""for (int first = 0; first < {threads}; first += {WARP}) {{
  float a[{rows}][{depth}];
  VECTOR(float, {columns}) b[{depth}], c[{rows}];
  {each(counts[0], f"a{layout.a} = {operands[0]}[e]")}
  {each(counts[1], f"((float (*)[{columns}])b){layout.b} = {operands[1]}[e]")}
  {each(counts[2], f"((float (*)[{columns}])c){layout.c} = {operands[2]}[e]")}
  for (int row = 0; row < {rows}; row++) for (int k = 0; k < {depth}; k++) c[row] += a[row][k] * b[k];
  {each(counts[2], f"{result}[e] = ((float (*)[{columns}])c){layout.c}")}
}}"""
