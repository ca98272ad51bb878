"""The name and version of the compiler that tinygrad uses for a device other than the CPU."""

import ctypes
import platform

from tinygrad import Device


def describe(device: str) -> str:
    opened = Device[device]
    name = "OpenCL" if device == "CL" else type(opened.compiler).__name__
    if device == "CUDA" and name != "PTXCompiler":
        return f"{name} {nvrtc_version()}"
    # The other compilers come with the driver or the system.
    return f"{name} {getattr(opened, 'driver_version', None) or platform.release()}"


def nvrtc_version() -> str:
    """Raises AttributeError where the library is missing."""
    from tinygrad.runtime.autogen import nvrtc  # it looks for the library as it is imported

    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(major, minor)
    return f"{major.value}.{minor.value}"
