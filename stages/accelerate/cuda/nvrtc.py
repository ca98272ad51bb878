"""Compiles our kernels with the NVRTC that tinygrad has loaded, whose interface changes less than tinygrad's."""

import ctypes
import functools

from modelkiln_runtime.errors import KilnError
from stages.accelerate.cuda.kernel import Gpu
from stages.toolchain.device_compiler import nvrtc_library, nvrtc_version

_OLDEST_ARCH = 80  # Ampere


def _version() -> tuple[int, ...]:
    if not (version := nvrtc_version()):
        raise KilnError("they need NVRTC, and this target has another compiler")
    return tuple(map(int, version.split(".")))


def gpu_of(arch: str) -> Gpu:
    """tinygrad launches kernels with static shared memory only. More than 48 KiB of that takes Hopper and NVRTC 13."""
    if int(arch.removeprefix("sm_")) < _OLDEST_ARCH:
        raise KilnError(f"they need sm_{_OLDEST_ARCH} or later, and this GPU is {arch}")
    is_hopper = arch == "sm_90"
    return Gpu("sm_90a" if is_hopper else arch, is_hopper, 1024 * (227 if is_hopper and _version() >= (13,) else 48))


@functools.cache
def compiled(source: str, arch: str) -> bytes:
    """Gives machine code. The driver would translate PTX on one core, in the build and again on the device."""
    version, options = _version(), [f"--gpu-architecture={arch}".encode(), b"--std=c++17"]
    options += [b"--minimal"] * (version >= (12, 4))
    options += [b"--no-cache"] * (version >= (12, 9))  # its cache calls the driver, which a child process must not
    library, program, size = nvrtc_library(), ctypes.c_void_p(), ctypes.c_size_t()
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    has_failed = library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    get = f"nvrtcGet{'ProgramLog' if has_failed else 'CUBIN'}"
    library[f"{get}Size"](program, ctypes.byref(size))
    library[get](program, result := ctypes.create_string_buffer(size.value))
    library.nvrtcDestroyProgram(ctypes.byref(program))
    if has_failed:
        raise RuntimeError(f"NVRTC refused a kernel: {result.value.decode()}")
    return result.raw
