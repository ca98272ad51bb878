"""Runs an OpenCL kernel on the host: clang compiles its very source, after a prelude with what a driver would supply.

The code needs no linker and no library. A group's threads run one after another. Where the kernel has barriers,
each has a stack of its own and hands over at every one.
"""

import ctypes
import functools
import itertools
import math
import mmap
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from tinygrad.device import Compiler
from tinygrad.runtime.support.elf import jit_loader

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import host

# Part of what is stored is computed here (by kernels that read only weights), so no host's own features are used.
_TARGETS = {"x86_64": "--target=x86_64-none-elf -march=x86-64-v3", "arm64": "--target=aarch64-none-elf -ffixed-x18"}
_FLAGS = (
    "-c -x cl -cl-std=CL1.2 -cl-no-stdinc -Xclang -cl-ext=+all -O2 -w -fPIC -ffreestanding -fno-builtin -fwrapv "
    "-fno-math-errno -fno-strict-aliasing -fmax-type-align=2 -fno-stack-protector -fno-asynchronous-unwind-tables "
    "-Wno-int-conversion"  # the newest trees mix variables among the buffers, so those are passed as addresses too
)
_PAGE = 1 << 16  # for a thread's stack, or for an array that a group shares; an Adreno has half of that for all of them
_MATHS = ("exp2f", "log2f", "sinf")
_SCALARS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "half", "float", "double")
_SHARED_ARRAY = re.compile(r"__local ([\w ]+) (\w+)\[\d+\];")
_NAME = re.compile(r"__kernel void (\w+)\(")

_TYPES = "".join(
    [
        *(f"typedef unsigned {name} u{name};\n" for name in ("char", "short", "int", "long")),
        *(f"#define as_{name}(x) __builtin_astype(x, {name})\n" for name in _SCALARS),
        *(
            f"typedef {name} {name}{lanes} __attribute__((ext_vector_type({lanes})));\n"
            for name, lanes in itertools.product(_SCALARS, (2, 3, 4, 8, 16))
        ),
    ]
)
_PRELUDE = f"""
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL EXTENSION __cl_clang_function_pointers : enable
{_TYPES}
#define PAGE {_PAGE}ul
#define INLINE static inline __attribute__((always_inline))
#define __kernel INLINE
#define __global
#define __local
#define read_only
#define write_only
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

typedef float (*Function)(float);
typedef struct {{ Function {", ".join(_MATHS)}; char *pages; long groups[3], size[3], arguments[]; }} Launch;
typedef struct {{ const Launch *launch; long group[3], own[3]; ulong stack, caller; int done; }} Thread;
#define get_group_id(axis) ((ulong)self->group[axis])
#define get_local_id(axis) ((ulong)self->own[axis])
#define get_global_id(axis) (get_group_id(axis) * self->launch->size[axis] + get_local_id(axis))
#define barrier(fence) switch_stack(self, &self->stack, self->caller)

#define IN_FLOAT(function, x) ((__typeof__(x))function((float)(x)))
#define exp2(x) IN_FLOAT(self->launch->exp2f, x)
#define log2(x) IN_FLOAT(self->launch->log2f, x)
#define sin(x) IN_FLOAT(self->launch->sinf, x)
#define sqrt(x) IN_FLOAT(__builtin_sqrtf, x)
#define trunc(x) IN_FLOAT(__builtin_truncf, x)

// The one sampler that tinygrad uses. It reads zero beyond the edges, which kernels take for padding.
enum {{ CLK_NORMALIZED_COORDS_FALSE, CLK_ADDRESS_CLAMP, CLK_FILTER_NEAREST }};
#define sampler_t int
typedef struct {{ char *texels; uint height, width, pitch, itemsize; }} Texture;
#define image2d_t Texture
#define INSIDE ((uint)at.x < image.width && (uint)at.y < image.height)
#define TEXEL(type) ((type *)(image.texels + (long)at.y * image.pitch))[at.x]
INLINE float4 read_imagef(Texture image, int sampler, int2 at) {{
  if (!INSIDE) return 0;
  return image.itemsize == 2 ? __builtin_convertvector(TEXEL(half4), float4) : TEXEL(float4);
}}
INLINE void write_imagef(Texture image, int2 at, float4 value) {{
  if (INSIDE && image.itemsize == 2) TEXEL(half4) = __builtin_convertvector(value, half4);
  else if (INSIDE) TEXEL(float4) = value;
}}

// Saves the registers that a call must keep, and goes on from the stack `resume`. A new stack has FRAME words, of which
// the word START says where to begin.
static __attribute__((naked, noinline)) void switch_stack(Thread *self, ulong *save, ulong resume) {{
#ifdef __x86_64__
#define FRAME 8
#define START 6
  __asm__(".irp r,rbx,rbp,r12,r13,r14,r15\\n push %\\\\r\\n .endr\\n mov %rsp, (%rsi)\\n mov %rdx, %rsp\\n"
          ".irp r,r15,r14,r13,r12,rbp,rbx\\n pop %\\\\r\\n .endr\\n ret");
#else
#define FRAME 40
#define START 0
  __asm__(".irp r,d8,d9,d10,d11,d12,d13,d14,d15,x19,x20,x21,x22,x23,x24,x25,x26,x27,x28,x29,x30\\n"
          "str \\\\r, [sp, -16]!\\n .endr\\n mov x9, sp\\n str x9, [x1]\\n mov sp, x2\\n"
          ".irp r,x30,x29,x28,x27,x26,x25,x24,x23,x22,x21,x20,x19,d15,d14,d13,d12,d11,d10,d9,d8\\n"
          "ldr \\\\r, [sp], 16\\n .endr\\n ret");
#endif
}}
#define UP_TO(id, count) for (long id = 0; id < count; id++)
#define EACH(id, count) UP_TO(id##2, count[2]) UP_TO(id##1, count[1]) UP_TO(id##0, count[0])
#define THREAD (Thread){{launch, {{g0, g1, g2}}, {{t0, t1, t2}}, 0, 0, 0}}
"""
_ONE_BY_ONE = """
void entry(const Launch *restrict launch) {
  EACH(g, launch->groups) EACH(t, launch->size) { Thread thread = THREAD, *self = &thread; KERNEL; }
}"""
_IN_TURNS = """
static void begin(Thread *self) { KERNEL; self->done = 1; barrier(0); }
#define OF_THREAD(index) ((Thread *)(launch->pages + (ARRAYS + index + 1) * PAGE - 128))
void entry(const Launch *launch) {
  EACH(g, launch->groups) {
    long threads = 0;
    EACH(t, launch->size) {
      Thread *self = OF_THREAD(threads++);
      *self = THREAD;
      self->stack = (ulong)((ulong *)self - FRAME);
      ((ulong *)self->stack)[START] = (ulong)begin;
    }
    for (long left = threads; left;) UP_TO(index, threads) {
      Thread *self = OF_THREAD(index);
      if (!self->done) { switch_stack(self, &self->caller, self->stack); left -= self->done; }
    }
  }
}"""


@dataclass(frozen=True)
class Texture:
    height: int
    width: int
    pitch: int  # in bytes, from one row to the next
    itemsize: int


def host_source(source: str, buffers: Sequence[Texture | None], variables: int) -> str:
    """All that changes in the kernel is that its shared arrays become pointers, since code has no writable memory."""
    (name,), arrays = _NAME.findall(source), itertools.count()
    source = _SHARED_ARRAY.sub(
        lambda found: f"{found[1]} *{found[2]} = (void *)(self->launch->pages + {next(arrays)} * PAGE);", source
    )
    arguments = [f"self->launch->arguments[{index}]" for index in range(len(buffers) + variables)]
    for index, image in enumerate(buffers):
        arguments[index] = f"(void *){arguments[index]}"
        if image:
            fields = arguments[index], image.height, image.width, image.pitch, image.itemsize
            arguments[index] = f"((Texture){{{', '.join(map(str, fields))}}})"
    return "\n".join(
        [
            _PRELUDE,
            f"#define {name}(...) {name}(Thread *self, __VA_ARGS__)",
            source,
            f"#define KERNEL ({name})(self, {', '.join(arguments)})",
            f"#define ARRAYS {next(arrays)}",
            _IN_TURNS if "barrier(" in source else _ONE_BY_ONE,
        ]
    )


def machine_code(source: str, machine: str) -> bytes:
    """The code begins with `entry`, the one function that is not static."""
    command = [*host.find_clang(), *_TARGETS[machine].split(), *_FLAGS.split(), "-", "-o", "-"]
    done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if done.returncode:
        print(source, errors := done.stderr.decode(errors="replace"), sep="\n")
        cause = next((line.partition("error: ")[2] for line in errors.splitlines() if "error: " in line), "it crashed")
        raise KilnError(f"clang cannot compile one of this model's OpenCL kernels ({cause}): build it on the device")
    return bytes(jit_loader(done.stdout))


class _Clang(Compiler):
    def compile(self, src: str) -> bytes:
        return machine_code(src, host.machine())


def _address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@functools.cache
def _maths_addresses() -> list[int]:
    """Gives the addresses of the C library's maths functions, which Python has already loaded."""
    return [ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0 for name in _MATHS]


@functools.cache
def _pages(count: int) -> mmap.mmap:
    return mmap.mmap(-1, count * _PAGE, mmap.MAP_PRIVATE)


class HostKernel:
    """An OpenCL kernel, compiled for this machine. `buffers` says which buffers are textures; variables come last."""

    def __init__(self, source: str, buffers: Sequence[Texture | None], variables: int) -> None:
        code = self._compile(host_source(source, buffers, variables))
        self._arrays = len(_SHARED_ARRAY.findall(source))
        self._code = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
        self._code.write(code)
        where, libc = ctypes.c_void_p(_address(self._code)), ctypes.CDLL(None, use_errno=True)
        if libc.mprotect(where, ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "this system does not let a kernel run from memory")
        self._entry = ctypes.cast(where, ctypes.CFUNCTYPE(None, ctypes.c_void_p))

    def _compile(self, source: str) -> bytes:
        return _Clang(f"opencl_on_{host.machine()}").compile_cached(source)

    def __call__(self, groups: Sequence[int], size: Sequence[int], arguments: Sequence[int]) -> None:
        """A buffer is given as its address."""
        words = [*_maths_addresses(), _address(_pages(self._arrays + math.prod(size))), *groups, *size, *arguments]
        self._entry((ctypes.c_int64 * len(words))(*words))
