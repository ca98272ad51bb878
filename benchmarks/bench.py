"""What a benchmark is handed: folders, the real command, the target's environment, and a way to print figures."""

import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from modelkiln_runtime.run import host
from pipeline.matrix.processes import Run, run_module
from pipeline.plan.paths import Paths
from pipeline.registry.load import NAME, load
from pipeline.state import receipts
from pipeline.target import environment
from pipeline.target.target import Target

Entry = dict[str, Any]  # of a model or a target, in a registry


class NothingToMeasure(Exception):
    """Says what a benchmark lacks here."""


def failures(paths: Paths, model: str) -> dict[str, str]:
    """Why each of the model's steps failed, by its receipt's name."""
    found = {path.stem: receipts.read(str(path)) for path in paths.receipts() if path.parent.name == model}
    return {name: receipt.failure for name, receipt in found.items() if receipt and receipt.failure}


@dataclass(frozen=True)
class Bench:
    folder: Path  # empty at first, and removed afterwards
    lasting: Path  # stays between runs, for what takes very long and is not itself measured
    target: str  # a built-in one
    minutes: float  # for each search by our tuner
    beam: bool  # whether to compare with tinygrad's own search
    quick: bool  # small models and few repeats: shows that a benchmark works, and measures nothing
    seeds: int | None = None  # how many a sweep takes, in place of its usual number
    only: Sequence[str] = ()

    def wants(self, label: str) -> bool:
        """Whether `--only` leaves this case in."""
        return not self.only or any(words in label for words in self.only)

    def project(self, name: str, **registry: Any) -> Path:
        """A folder with a models.yaml of these keys."""
        (folder := self.folder / name).mkdir(exist_ok=True)
        (folder / NAME).write_text(yaml.safe_dump({"version": 1, "target": self.target, **registry}), encoding="utf-8")
        return folder

    def kiln(self, project: Path, *arguments: object, cache: str = "cache") -> Run:
        """Runs modelkiln. A `cache` of a new name is empty, but a quick run takes the user's own in its place."""
        own = {} if self.quick and cache != "cache" else {"MODELKILN_CACHE": str(self.folder / cache)}
        return run_module(["pipeline", *arguments], project, {**os.environ, **own})

    def python(self, module: str, *arguments: object, tinygrad: Path | None = None, **settings: str) -> str:
        """What `timed_python` printed."""
        return self.timed_python(module, *arguments, tinygrad=tinygrad, **settings).output

    def timed_python(self, module: str, *arguments: object, tinygrad: Path | None = None, **settings: str) -> Run:
        """Runs a module with the environment and compiler that the target's stages get."""
        target = Target.of(load(self.project(f"environment {threading.get_ident()}")), self.target)
        env = dict(environment.launch(target, own_python=True).env) | {"CACHEDB": str(self.folder / "tinygrad.db")}
        if target.device == "CPU":
            env["CC"] = host.write_clang_shim(self.folder)
        else:
            del env["PARALLEL"]
        return run_module([module, *arguments], self.folder, env | settings, tinygrad)

    def data(self, name: str, variable: str = "MODELKILN_TEST_DATA") -> Path:
        """One of other people's files, which the project does not hold."""
        path = Path(os.environ.get(variable, ""), name).absolute()
        if not path.is_file():
            raise NothingToMeasure(f"set {variable} to a folder that holds {name}")
        return path

    def say(self, text: str) -> None:
        """Progress, apart from the figures."""
        print(f"  ({text})", file=sys.stderr, flush=True)

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Prints Markdown, ready for docs/benchmarks.md."""
        for row in (headings, ["---"] * len(headings), *rows):
            print(f"| {' | '.join(map(str, row))} |", flush=True)
