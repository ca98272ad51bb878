"""The CUDA source that every kernel begins with. It includes no header, so NVRTC compiles a kernel in far less time."""

# One function for each instruction that C++ lacks. Every GPU since Ampere has these, a Jetson Orin's too.
INSTRUCTIONS = r"""
#define DEVICE __device__ __forceinline__
struct half { unsigned short bits; };
DEVICE unsigned shared_address(const void* at) { return (unsigned)__cvta_generic_to_shared(at); }
DEVICE float widened(half x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
DEVICE void narrow(half& y, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
DEVICE unsigned two_halves(float low, float high) {
  unsigned y; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y;
}
DEVICE float power_of_2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEVICE float reciprocal(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

// Starts to fill 16 bytes of shared memory: with `bytes` from global memory, and then with zeros.
DEVICE void start_copy(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}
DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// A warp loads four matrices of 8 rows and 16 bytes, in the tensor cores' layout. Each thread names one row.
DEVICE void load_matrices(unsigned (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}
DEVICE void load_transposed(unsigned (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

// A warp adds a product to a tile of 16 by 8 sums. A thread has rows lane / 4 and 8 more, and two columns of each.
#define MULTIPLY(NAME, FORM) DEVICE void NAME(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
  asm("mma.sync.aligned." FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)); }
MULTIPLY(multiply_halves, "m16n8k16.row.col.f32.f16.f16.f32")
MULTIPLY(multiply_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
"""

HELPERS = r"""
#define UNROLLED _Pragma("unroll")
#define EACH(name, count) UNROLLED for (int name = 0; name < (count); name++)
#define CEILING(a, b) (((a) + (b) - 1) / (b))
#define INFINITE __uint_as_float(0x7f800000)
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector { T at[N]; };
template <int N, class T> DEVICE Vector<T, N> load(const T* from) { return *(const Vector<T, N>*)from; }
DEVICE float widened(float x) { return x; }
DEVICE void narrow(float& y, float x) { y = x; }
DEVICE float as_half(float x) { half y; narrow(y, x); return widened(y); }
DEVICE float exponential(float x) { return power_of_2(x * 1.44269504f); }
DEVICE float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }
DEVICE float clamped(float x, float low, float high) { x = x < low ? low : x; return x > high ? high : x; }
DEVICE float error_function(float x) {  // Abramowitz and Stegun, 7.1.26, whose error is below 1.5e-7
  float t = reciprocal(1 + 0.3275911f * fabsf(x));
  float series = ((((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
  return copysignf(1 - series * exponential(-x * x), x);
}
// The place of a chunk among lines of 8. Shuffled chunks of neighbouring lines lie in different banks.
DEVICE unsigned shuffled(unsigned line, unsigned chunk) { return line * 128 + (chunk ^ line % 8) * 16; }
struct Add { DEVICE float operator()(float a, float b) const { return a + b; } };
struct Max { DEVICE float operator()(float a, float b) const { return fmaxf(a, b); } };

// Of THREADS neighbouring threads, those that are a multiple of APART from each other combine their values.
// The first gets the result, and all do if APART is 1. More than a warp must be the whole block, and needs `shared`.
template <int THREADS, int APART, int N, class Combine>
DEVICE void combine_threads(float (&x)[N], float* shared, Combine combine) {
  UNROLLED for (int distance = APART; distance < THREADS && distance < 32; distance *= 2)
    EACH(j, N) x[j] = combine(x[j], __shfl_xor_sync(~0u, x[j], distance));
  if (THREADS > 32 && THREADS > APART) {
    constexpr int STEP = APART > 32 ? APART : 32;
    EACH(j, N) shared[j * THREADS + threadIdx.x] = x[j];
    __syncthreads();
    if (APART > 1 && threadIdx.x >= APART) return;
    const float* first = shared + threadIdx.x % APART;
    EACH(j, N) x[j] = first[j * THREADS];
    EACH(part, THREADS / STEP - 1) EACH(j, N) x[j] = combine(x[j], first[j * THREADS + (part + 1) * STEP]);
  }
}
"""

# On Hopper a warpgroup, of four warps, multiplies 64 rows in the background, and reads shared memory by itself. That
# must hold lines of 128 bytes, in which each chunk of 16 has changed places as `shuffled` says.
WARPGROUPS = r"""
#define SHOW_COPIES_TO_GROUPS asm volatile("fence.proxy.async.shared::cta;" ::: "memory")
#define BEGIN_PRODUCTS asm volatile("wgmma.fence.sync.aligned;" ::: "memory")
#define END_PRODUCTS asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory")
#define AWAIT_PRODUCTS(PENDING) asm volatile("wgmma.wait_group.sync.aligned " #PENDING ";" ::: "memory")
#define SETTLE(sums, TILES) EACH(j, TILES) EACH(n, 4) asm volatile("" : "+f"(sums[j][n]) :: "memory")
auto described = [](const char* lines) {
  return (shared_address(lines) & 0x3ffff) >> 4 | 64ull << 16 | 64ull << 32 | 1ull << 62;
};
"""


def warpgroup_product(
    sums: str, width: int, from_registers: bool = False, is_transposed: bool = False, adds: str = "1"
) -> str:
    """A statement that adds `a` times `b` to 64 by `width` sums. Both are `described`, unless `a` is in registers.

    Where the C expression `adds` is false, it overwrites the sums, which then need no zeros first.
    """
    count = width // 2
    targets = ", ".join(f'"+f"({sums}[{number // 4}][{number % 4}])' for number in range(count))
    sources = [
        f'"r"(int({adds}))',
        '"l"(b)',
        *((f'"r"(a[{number}])' for number in range(4)) if from_registers else ['"l"(a)']),
    ]
    keeps, b, *a = (f"%{count + number}" for number in range(len(sources)))
    results = ", ".join(f"%{number}" for number in range(count))
    first, flags = (f"{{{', '.join(a)}}}", "") if from_registers else (a[0], "0, ")
    name = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.f16.f16"
    product = f"{name} {{{results}}}, {first}, {b}, p, 1, 1, {flags}{int(is_transposed)};"
    text = f"{{ .reg .pred p; setp.ne.b32 p, {keeps}, 0; {product} }}"
    return f'asm volatile("{text}" : {targets} : {", ".join(sources)})'
