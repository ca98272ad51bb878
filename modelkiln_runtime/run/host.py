"""This machine's processor, and the C compiler that tinygrad's CPU device needs even to start."""

import glob
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from ..errors import KilnError

_INSTRUCTION_SETS = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "gfni", "movbe", "asimd", "sve", "fphp", "i8mm")


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "aarch64": "arm64"}.get(name, name)


def _cpuinfo(*keys: str) -> str:
    if os.path.exists("/proc/cpuinfo"):
        with open("/proc/cpuinfo", encoding="utf-8") as lines:
            for line in lines:
                key, _, value = line.partition(":")
                if key.strip() in keys:
                    return value.strip()
    return ""


def cpu_name() -> str:
    return _cpuinfo("model name") or machine()


def cpu_features() -> tuple[str, ...]:
    """The instruction sets that a compiler may use here; empty where the system does not tell."""
    return tuple(sorted(flag for flag in _cpuinfo("flags", "Features").split() if flag.startswith(_INSTRUCTION_SETS)))


def find_clang() -> list[str]:
    """The command that runs clang: ziglang's, or else one on the PATH. `CC` is often gcc, so it is not asked."""
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        return [str(Path(package.origin).with_name("zig")), "clang"]
    numbered = [path for folder in os.get_exec_path() for path in glob.glob(f"{glob.escape(folder)}/clang-[1-9][0-9]")]
    if clang := shutil.which("clang") or max(numbered, key=os.path.basename, default=None):
        return [clang]
    raise KilnError("tinygrad's CPU device needs clang, and none was found: run `pip install ziglang`")


def clang_version() -> str:
    import importlib.metadata  # slow to import, and loading a release does without it

    clang = find_clang()
    if importlib.util.find_spec("ziglang"):
        return f"ziglang {importlib.metadata.version('ziglang')}"
    return first_line_of([*clang, "--version"])


def first_line_of(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.partition("\n")[0]
    except OSError as error:
        raise KilnError(f"cannot run {command[0]} ({error.strerror}): install it") from None


def write_clang_shim(folder: Path, *flags: str) -> str:
    """tinygrad takes one executable as `CC`, and ziglang's clang is a subcommand."""
    shim = folder / "clang"
    shim.write_text(f'#!/bin/sh\nexec {shlex.join(find_clang())} "$@" {shlex.join(flags)}\n', encoding="utf-8")
    shim.chmod(0o700)
    return str(shim)
