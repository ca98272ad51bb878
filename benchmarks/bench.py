"""What a benchmark is handed: folders, the real command, the target's environment, and a way to print figures."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import host
from pipeline.cache import settings as remote_settings
from pipeline.registry.load import NAME, load
from pipeline.target import environment
from pipeline.target.target import Target

ROOT = Path(__file__).parent.parent


class NothingToMeasure(Exception):
    """Says what a benchmark lacks here."""


@dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    peak_bytes: int  # the resident memory of the largest single process
    cpu_seconds: float  # of all its processes


def isolated(env: Mapping[str, str]) -> dict[str, str]:
    """For this checkout's code, and without the user's remote cache, which would restore what is to be timed."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    unwanted = (*remote_settings.VARIABLES, "PYTHONDONTWRITEBYTECODE")  # an installed package has its bytecode
    return {name: value for name, value in env.items() if name not in unwanted} | {"PYTHONPATH": paths}


def run_module(command: Sequence[object], folder: Path, env: Mapping[str, str]) -> Run:
    words = [sys.executable, "-P", "-m", *map(str, command)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(words, cwd=folder, env=isolated(env), stdout=output, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise KilnError(f"`{' '.join(words[3:])}` failed:\n{(output.read() + errors.read())[-2000:]}")
        return Run(output.read(), seconds, usage.ru_maxrss << 10, usage.ru_utime + usage.ru_stime)


@dataclass(frozen=True)
class Bench:
    folder: Path  # empty at first, and removed afterwards
    kept: Path  # stays between runs, for what takes very long and is not itself measured
    target: str  # a built-in one
    minutes: float  # for each search by our tuner
    beam: bool  # whether to compare with tinygrad's own search
    quick: bool  # small models and few repeats: shows that a benchmark works, and measures nothing

    def project(self, name: str, **registry: Any) -> Path:
        """A folder with a models.yaml of these keys."""
        (folder := self.folder / name).mkdir(exist_ok=True)
        (folder / NAME).write_text(yaml.safe_dump({"version": 1, "target": self.target, **registry}), encoding="utf-8")
        return folder

    def kiln(self, project: Path, *arguments: object, cache: str = "cache") -> Run:
        """Runs modelkiln. A `cache` of a new name is empty."""
        return run_module(
            ["pipeline", *arguments], project, {**os.environ, "MODELKILN_CACHE": str(self.folder / cache)}
        )

    def python(self, module: str, *arguments: object, **settings: str) -> str:
        """What `timed_python` printed."""
        return self.timed_python(module, *arguments, **settings).output

    def timed_python(self, module: str, *arguments: object, **settings: str) -> Run:
        """Runs a module with the environment and compiler that the target's stages get."""
        target = Target.of(load(self.project("environment")), self.target)
        env = dict(environment.launch(target, own_python=True).env) | {"CACHEDB": str(self.folder / "tinygrad.db")}
        if target.device == "CPU":
            env["CC"] = host.write_clang_shim(self.folder)
        else:
            del env["PARALLEL"]
        return run_module([module, *arguments], self.folder, env | settings)

    def data(self, name: str) -> Path:
        """One of other people's files, which the project does not hold."""
        path = Path(os.environ.get("MODELKILN_TEST_DATA", ""), name).absolute()
        if not path.is_file():
            raise NothingToMeasure(f"set MODELKILN_TEST_DATA to a folder that holds {name}")
        return path

    def say(self, text: str) -> None:
        """Progress, apart from the figures."""
        print(f"  ({text})", file=sys.stderr, flush=True)

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """As Markdown, ready for docs/benchmarks.md."""
        for row in (headings, ["---"] * len(headings), *rows):
            print(f"| {' | '.join(map(str, row))} |", flush=True)
