"""Finds the compiler of a device that is not here, and says what the device will need in order to load its output."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256
from modelkiln_runtime.format.devices import asks_for_mesa
from modelkiln_runtime.format.toolchain import NO_COMPILER
from modelkiln_runtime.run import host
from stages.emulate import qualcomm
from stages.protocol.extras import install_hint
from stages.toolchain.device_compiler import llvm_version, nvrtc_version

_OLDEST_LLVM = 19  # older versions do not know gfx1200


@dataclass(frozen=True)
class CrossCompiler:
    name: str
    needs: str  # what the device must have; with NO_COMPILER, what the builder lacks for a release


def _missing(what: str, extra: str) -> KilnError:
    return KilnError(f"{what} is not installed: {install_hint(extra)}")


def _clang() -> CrossCompiler:
    host.find_clang()
    return CrossCompiler("", "clang")


def _nvrtc() -> CrossCompiler:
    package = importlib.util.find_spec("nvidia")
    for folder in map(Path, package.submodule_search_locations or () if package else ()):
        library, headers = folder / "cuda_nvrtc/lib/libnvrtc.so.12", folder / "cuda_runtime"
        if library.exists() and headers.exists():
            os.environ.update(NVRTC_PATH=str(library), CUDA_PATH=str(headers))
    importlib.import_module("tinygrad.runtime.autogen.nvrtc")  # it loads the library
    if not (version := nvrtc_version()):
        raise _missing("NVRTC", "cuda")
    return CrossCompiler(f"NVRTC {version}", f"an NVIDIA driver for CUDA {version} or newer")


def _adreno() -> CrossCompiler:
    if asks_for_mesa(os.environ):
        return _mesa()
    try:
        library = qualcomm.library()
    except qualcomm.CompilerUnavailable as why:
        return CrossCompiler(NO_COMPILER, f"Qualcomm's compiler, but {why}")
    return CrossCompiler(
        f"Qualcomm's {library.name} {file_sha256(library)[:12]}", "what tinygrad itself needs for DEV=QCOM"
    )


def _mesa() -> CrossCompiler:
    try:
        version = importlib.metadata.version("tinymesa")
    except importlib.metadata.PackageNotFoundError:
        missing = _missing("Mesa's compiler for the Adreno", "qcom")
        raise KilnError(f"{missing}, or put QCOM:CL in the target's DEV, which validates without it") from None
    return CrossCompiler(f"tinymesa {version}", f"tinymesa {version}, and QCOM:IR3 in DEV")


def _llvm() -> CrossCompiler:
    importlib.import_module("tinygrad.runtime.autogen.llvm")  # it loads the library
    if (version := llvm_version()) < (_OLDEST_LLVM,):
        raise KilnError(f"libLLVM {_OLDEST_LLVM} or newer is not installed: run `apt install libllvm{_OLDEST_LLVM}`")
    return CrossCompiler(f"LLVM {'.'.join(map(str, version))}", "libLLVM and AMD's firmware")


_FINDERS: dict[str, Callable[[], CrossCompiler]] = {"CPU": _clang, "CUDA": _nvrtc, "QCOM": _adreno, "AMD": _llvm}


def find(device: str) -> CrossCompiler:
    """It may set where tinygrad looks for a library, so call it before the device opens."""
    return _FINDERS[device]()
