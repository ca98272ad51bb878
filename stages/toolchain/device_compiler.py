"""Describes the compiler of an open device, in words that change whenever the compiler does.

The facts come from the libraries that the process has loaded, through their vendors' own interfaces. tinygrad's class
for the compiler only tells which of them matters. Where that class is unknown, all of them go into the description.
"""

import ctypes
import os
import platform
import re
import subprocess
import sys
from typing import Any

from tinygrad import Device

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256
from modelkiln_runtime.format.devices import ADRENO, Dev
from modelkiln_runtime.run import compatibility, host

_NVRTC, _LLVM = "libnvrtc.", "libLLVM"
# These compilers are known by the hash of their library. The key is a word in the name of tinygrad's class.
_HASHED = {ADRENO: "libllvm-qcom", "HIP": "libamd_comgr", "IR3": "libtinymesa", "LLVM": _LLVM}
# These come with the driver or the system, so the system's release stands for their version.
_SYSTEM_COMPILERS = re.compile(r"(Metal|PTX|NVPTX|NVRTC|NV|NAK|LVP|HIPCC|DSP|Clang|ClangJIT|X86|Python|)Compiler")
_GPU_ARCH = re.compile(r"sm_\d+|gfx[0-9a-f]+|a\d{3}|Apple\d+")
_CL_GPU, _CL_DEFAULT_DEVICE, _CL_DEVICE_NAME, _CL_DRIVER_VERSION = 4, 1, 0x102B, 0x102D


def describe(device: str) -> str:
    """Users pin these words, so they must stay as they are. They name the GPU too, where its `arch` cannot."""
    gpu = _gpu(device) if compatibility.arch_of(device) == device != "CPU" else ""
    return f"{_compiler(device)} for {gpu}" if gpu else _compiler(device)


def _compiler(device: str) -> str:
    if device == "CL":
        return f"OpenCL {_opencl_device_info(_CL_DRIVER_VERSION)}"
    name = type(getattr(Device[device], "compiler", None)).__name__
    if name == "NVCCCompiler":
        return f"{name} {_nvcc_version()}"
    if device == "CUDA" and name in ("NVRTCCompiler", "CUDACompiler") and (version := nvrtc_version()):
        return f"{name} {version}"
    if "LLVM" in name and (parts := llvm_version()):
        return f"{name} {'.'.join(map(str, parts))}"
    if library := next(filter(None, (loaded_library(file) for word, file in _HASHED.items() if word in name)), None):
        return f"{name} {_hashed(library)}"
    if _SYSTEM_COMPILERS.fullmatch(name):
        return f"{name} {platform.release()}"
    nvcc = [_nvcc_version()] if Dev.parse(os.environ["DEV"]).lists(device, "NVCC") else []
    return " ".join([device, *map(_hashed, loaded_compilers()), *nvcc, platform.release()])


def _gpu(device: str) -> str:
    """tinygrad keeps a GPU's architecture in some attribute of the device, and the vendors' spellings give it away."""
    if device == "CL":
        return _opencl_device_info(_CL_DEVICE_NAME)
    if device == "METAL":
        return host.cpu_name()  # one chip holds both
    texts = (value.partition(",")[0] for value in vars(Device[device]).values() if isinstance(value, str))
    return next(filter(_GPU_ARCH.fullmatch, texts), "")


def _hashed(library: str) -> str:
    return f"{os.path.basename(library)} {file_sha256(library)[:12]}"


def _nvcc_version() -> str:
    return subprocess.check_output(["nvcc", "--version"], text=True).strip().splitlines()[-1]


def _opencl_device_info(field: int) -> str:
    """Asks the device that tinygrad takes: the first platform's first GPU, or else its default device."""
    if library := _open_library("OpenCL" if sys.platform == "darwin" else "libOpenCL", "OPENCL_PATH"):
        first_platform, device, text = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.create_string_buffer(256)
        library.clGetPlatformIDs(1, ctypes.byref(first_platform), None)
        for kind in map(ctypes.c_uint64, (_CL_GPU, _CL_DEFAULT_DEVICE)):
            if library.clGetDeviceIDs(first_platform, kind, 1, ctypes.byref(device), None) == 0 and device:
                library.clGetDeviceInfo(device, field, ctypes.c_size_t(len(text)), text, None)
                return text.value.decode()
    raise KilnError("cannot find tinygrad's OpenCL driver: give its library as OPENCL_PATH in the target's env")


def nvrtc_library() -> Any:
    """Is None unless tinygrad has loaded it."""
    return _open_library(_NVRTC, "NVRTC_PATH")


def nvrtc_version() -> str:
    """Is empty unless tinygrad has loaded the library."""
    if not (library := nvrtc_library()):
        return ""
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def llvm_version() -> tuple[int, ...]:
    """Is empty unless tinygrad has loaded the library, and for an LLVM older than 16, which does not tell."""
    if not (get_version := getattr(_open_library(_LLVM, "LLVM_PATH"), "LLVMGetVersion", None)):
        return ()
    parts = [ctypes.c_uint() for _ in range(3)]
    get_version(*map(ctypes.byref, parts))
    return tuple(part.value for part in parts)


def _open_library(name: str, setting: str) -> ctypes.CDLL | None:
    """The setting lets a user give tinygrad a file of any name."""
    chosen = os.environ.get(setting, "")
    path = chosen if os.path.isfile(chosen) else loaded_library(name)
    try:
        return ctypes.CDLL(path) if path else None
    except OSError:
        return None


def loaded_compilers() -> list[str]:
    return list(filter(None, map(loaded_library, (*_HASHED.values(), _NVRTC))))


def loaded_library(name: str) -> str | None:
    """Finds the file of a library that this process has loaded, by how its name begins."""
    return next((path for path in _loaded_files() if os.path.basename(path).startswith(name)), None)


def _loaded_files() -> list[str]:
    if sys.platform == "darwin":  # this branch has never run
        system = ctypes.CDLL(None)
        system._dyld_get_image_name.restype = ctypes.c_char_p
        return [os.fsdecode(system._dyld_get_image_name(index)) for index in range(system._dyld_image_count())]
    with open("/proc/self/maps", "rb") as maps:
        return [os.fsdecode(line.split(maxsplit=5)[-1].rstrip()) for line in maps]
