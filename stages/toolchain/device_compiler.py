"""The name and version of the compiler that tinygrad uses for an open device."""

import ctypes
import os
import platform
import subprocess

from tinygrad import Device

from modelkiln_runtime.files import file_sha256
from modelkiln_runtime.format.devices import ADRENO

# By a word in the name of tinygrad's class, the library of a compiler that does not tell its version.
_LIBRARIES = {ADRENO: "libllvm-qcom", "HIP": "libamd_comgr", "IR3": "libtinymesa", "LLVM": "libLLVM"}


def describe(device: str) -> str:
    opened = Device[device]
    name = "OpenCL" if device == "CL" else type(opened.compiler).__name__
    if name == "NVCCCompiler":
        return f"{name} {subprocess.check_output(['nvcc', '--version'], text=True).strip().splitlines()[-1]}"
    if device == "CUDA" and name != "PTXCompiler":
        return f"{name} {nvrtc_version()}"
    if "LLVM" in name and (version := llvm_version()):
        return f"{name} {'.'.join(map(str, version))}"
    if library := next(filter(None, (loaded_library(file) for word, file in _LIBRARIES.items() if word in name)), None):
        return f"{name} {os.path.basename(library)} {file_sha256(library)[:12]}"
    # The other compilers come with the driver or the system.
    return f"{name} {getattr(opened, 'driver_version', None) or platform.release()}"


def nvrtc_version() -> str:
    """Raises AttributeError where the library is missing."""
    from tinygrad.runtime.autogen import nvrtc  # it looks for the library as it is imported

    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(major, minor)
    return f"{major.value}.{minor.value}"


def llvm_version() -> tuple[int, ...]:
    """Empty where the library is missing, or older than 16, which is the first to tell."""
    from tinygrad.runtime.autogen import llvm  # it looks for the library as it is imported

    library = ctypes.CDLL(path) if not hasattr(llvm, "dll") and (path := loaded_library("libLLVM")) else llvm.dll
    if not (get_version := getattr(library, "LLVMGetVersion", None)):
        return ()
    parts = [ctypes.c_uint() for _ in range(3)]
    get_version(*map(ctypes.byref, parts))
    return tuple(part.value for part in parts)


def loaded_compilers() -> list[str]:
    return list(filter(None, map(loaded_library, (*_LIBRARIES.values(), "libnvrtc"))))


def loaded_library(name: str) -> str | None:
    """The file of a library that this process has loaded. Only Linux tells."""
    if not os.path.exists("/proc/self/maps"):
        return None
    with open("/proc/self/maps", "rb") as maps:
        paths = [os.fsdecode(line.split(maxsplit=5)[-1].rstrip()) for line in maps]
    return next((path for path in paths if os.path.basename(path).startswith(name)), None)
