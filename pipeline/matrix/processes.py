"""Runs a module in a Python of its own, and measures what that cost."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from pipeline.cache import settings as remote_settings
from stages.protocol.code import ROOT


@dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    peak_bytes: int  # the resident memory of the largest single process
    cpu_seconds: float  # the sum over all its processes


class ModuleFailed(KilnError):
    def __init__(self, command: Sequence[str], output: str) -> None:
        super().__init__(f"`{' '.join(command)}` failed:\n{output[-2000:]}")
        self.output = output


def isolated(env: Mapping[str, str], tinygrad: Path | None = None) -> dict[str, str]:
    """An environment that uses this copy of modelkiln. It omits the remote cache, which would restore the builds."""
    paths = os.pathsep.join(map(str, filter(None, [tinygrad, ROOT, os.environ.get("PYTHONPATH")])))
    unwanted = (*remote_settings.VARIABLES, "PYTHONDONTWRITEBYTECODE")  # an installed package has its bytecode
    return {name: value for name, value in env.items() if name not in unwanted} | {"PYTHONPATH": paths}


def run_module(command: Sequence[object], folder: Path, env: Mapping[str, str], tinygrad: Path | None = None) -> Run:
    words = [sys.executable, "-P", "-m", *map(str, command)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(words, cwd=folder, env=isolated(env, tinygrad), stdout=output, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise ModuleFailed(words[3:], output.read() + errors.read())
        return Run(output.read(), seconds, usage.ru_maxrss << 10, usage.ru_utime + usage.ru_stime)
