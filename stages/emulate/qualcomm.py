"""Qualcomm's compiler, where the tree can reach it without a download: on arm64, or under qemu.

This has run only with a stand-in for the compiler.
"""

import contextlib
import functools
import importlib
import io
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from tinygrad.device import Compiler

from modelkiln_runtime.errors import KilnError, first_line
from stages.accelerate.patches import Patch
from stages.emulate.fake_device import can_batch
from stages.toolchain.device_compiler import loaded_library

MODULE = "tinygrad.runtime.support.compiler_qcom"
ARCH = "a630"
_LIBRARY, _QEMU = "libllvm-qcom", "qemu-aarch64-static"
_FETCH, _DOWNLOAD = Patch(f"{MODULE}:fetch"), Patch("urllib.request:urlopen")


class CompilerUnavailable(Exception):
    """Qualcomm's compiler cannot be used here, and the message says why."""


class _Fetched(Exception):
    """Stops tinygrad once it has found its download. The argument is that folder."""


def _refuse_download(*arguments: Any, **options: Any) -> NoReturn:
    raise CompilerUnavailable(
        "tinygrad has not fetched it yet, which `DEV=NULL:QCOMCL:a630 python -c 'from tinygrad import Device; "
        "Device.default.renderer'` does"
    )


@contextlib.contextmanager
def _offline() -> Iterator[Any]:
    with _DOWNLOAD.replaced(_refuse_download):
        yield importlib.import_module(MODULE).QCOMCompiler


def _fetched_folder() -> Path:
    """Finds where tinygrad unpacked the compiler, by starting it and stopping it as soon as it has looked there."""

    def stop(fetch: Any, *arguments: Any, **options: Any) -> NoReturn:
        raise _Fetched(fetch(*arguments, **options))

    try:
        with _offline() as kind, _FETCH.wrapped(stop):
            type("Unstarted", (kind,), {"__del__": lambda self: None})(ARCH)
    except _Fetched as fetched:
        return Path(fetched.args[0])
    raise CompilerUnavailable("this tinygrad starts it in a way that modelkiln does not know")


@functools.cache
def library() -> Path:
    """Finds the file of the compiler's library."""
    if not can_batch():
        raise CompilerUnavailable("under this tinygrad, a file that loads can be made only on the device")
    if platform.machine() == "aarch64":
        importlib.import_module(MODULE)
        if found := loaded_library(_LIBRARY):
            return Path(found)
        raise CompilerUnavailable(f"{_LIBRARY}.so is not installed, and the target's LLVM_QCOM_PATH does not name it")
    if not _FETCH.exists():
        raise CompilerUnavailable("this tinygrad runs it only on arm64")
    if not shutil.which(_QEMU):  # or tinygrad would have Docker pull an image
        raise CompilerUnavailable(f"it runs under {_QEMU}, which is not installed")
    folder = _fetched_folder()
    if not (files := sorted(path for path in folder.rglob(f"{_LIBRARY}*") if path.is_file())):
        raise CompilerUnavailable(f"{folder} has no {_LIBRARY}.so")
    return files[0]


@functools.cache
def _running_compiler(process: int) -> Any:
    """Each process starts its own, since a child process cannot share its parent's pipes to the compiler."""
    with _offline() as kind:
        started = kind(ARCH)
    server = getattr(started, "compiler_process", None)
    if isinstance(server, subprocess.Popen) and isinstance(server.stdout, io.RawIOBase):
        server.stdout = io.BufferedReader(server.stdout)  # tinygrad takes one read of the pipe for the whole binary
    return started


class _OnDemandCompiler(Compiler):
    """Starts at the first kernel, since most steps compile nothing and qemu is slow to start."""

    def compile(self, src: str) -> bytes:
        try:
            return bytes(_running_compiler(os.getpid()).compile(src))
        except Exception as error:  # a compiler's process that has died can cause any exception
            print(src)
            raise KilnError(
                f"Qualcomm's compiler failed on a kernel ({first_line(error)}): the log has its source and the cause"
            ) from error


def compiler() -> Compiler:
    """Where it cannot be reached, a kernel's source takes the place of its binary."""
    try:
        library()
    except CompilerUnavailable:
        return Compiler()
    return _OnDemandCompiler("qualcomm")
