"""One row of the matrix. Each check judges by what the real commands leave behind."""

import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.format.tinygrad_tree import Tree
from modelkiln_runtime.run import host
from pipeline.matrix.processes import ModuleFailed, Run, run_module
from pipeline.plan.paths import Paths
from pipeline.registry.load import NAME
from pipeline.ssh.connection import VARIABLE as SSH_VARIABLE
from pipeline.target.target import Target
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.launch import PASSED_THROUGH
from stages.protocol.synthetic import FAMILIES

REQUIRED = ("release", "runtime")  # the other checks only save time or space
CHECKS = (*REQUIRED, "relinking", "kernel cache", "repeatable")


# This stands in for ssh. It runs the command, which is its last argument, on this machine.
_PIPE = shlex.join(["sh", "-c", 'for last; do :; done; exec sh -c "$last"', "ssh"])
# Each model is named after its container, and has a family and a seed. The last two need only new weights.
_SOURCES = {"plain": ("split", 0), "iq": ("stateful", 0), "arena": ("split", 1), "oob": ("stateful", 1)}
_MODELS = {
    name: {
        "onnx": f"../{name}",
        "model_size": "64x32",
        "container": name,
        "fused": name == "iq",
        "exports": {"starpilot": {"container": name}},
    }
    for name in _SOURCES
}
_FIRST = ("plain", "iq")
_RELINKED = ("arena:vision", "arena:policy", "arena:export_starpilot", "oob:supercombo", "oob:export_starpilot")


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float


@dataclass
class MatrixRow:
    tinygrad: str
    problems: dict[str, str | None] = field(default_factory=dict)  # a check that could not run is left out
    stock: Cost | None = None  # the cost of compiling a full-size vision model
    new_weights: Cost | None = None

    @property
    def works(self) -> bool:
        return not any(self.problems.get(check) for check in (*REQUIRED, "speed"))


class Trial:
    def __init__(self, target: Target, folder: Path) -> None:
        """`target` is a built-in one with a `tinygrad`, and `folder` is empty."""
        assert target.tinygrad
        self._target, self._folder, self._tinygrad = target, folder, target.tinygrad
        self._paths = Paths(folder / "first", target.name)

    def row(self, speed: bool) -> MatrixRow:
        row = MatrixRow(str(self._tinygrad))
        row.problems["release"] = _problem_of(self._release)
        if row.works:
            checks = (self._runtime, self._relinking, self._kernel_cache, self._repeatable)
            row.problems |= dict(zip(CHECKS[1:], map(_problem_of, checks), strict=True))
        if row.works and speed:
            row.problems["speed"] = _problem_of(lambda: self._speed(row))
        return row

    def _release(self) -> None:
        sources = (word for name, source in _SOURCES.items() for word in (name, *source))
        run_module(["stages.tools.matrix.models", *sources], self._folder, os.environ)
        self._build("first", _MODELS, "cache", *(f"release:{name}" for name in _FIRST))
        self._build("first", _MODELS, "cache")

    def _runtime(self) -> None:
        pairs: list[object] = []
        for name, (family, _) in _SOURCES.items():
            pairs += [self._paths.release(name), self._folder / name / f"{next(iter(FAMILIES[family]))}.onnx"]
        self._as_a_user("stages.tools.matrix.drive", *pairs)
        self._as_a_user("modelkiln_runtime", "verify", Path(self._paths.release("plain")).parent)

    def _require(self, capability: Capability) -> None:
        for name in _MODELS:
            with Release(self._paths.release(name)) as release:
                if capability not in (release.manifest.capabilities or ()):
                    probed = self._paths.build(name).record("probe", "capabilities", Capabilities).read()
                    raise KilnError(probed.disabled.get(capability, f"a compile of the model {name} had to do without"))

    def _kernel_cache(self) -> None:
        self._require(Capability.KERNEL_CACHE)

    def _relinking(self) -> None:
        self._require(Capability.RELINKING)
        for unit in _RELINKED:
            if "relinked" not in Path(self._paths.log(f"compile:{unit}")).read_text(errors="replace"):
                raise KilnError(f"compile:{unit} was compiled again, though only its weights were new")

    def _repeatable(self) -> None:
        """Units that were relinked are compiled again, with empty caches and in another folder of the device."""
        files = {unit: self._paths.build("arena").artifact(unit).path for unit in ("vision", "export_starpilot")}
        relinked = {unit: file.read_bytes() for unit, file in files.items()}
        self._build("first", _MODELS, "empty-cache", "-a", "--single", *(f"compile:arena:{unit}" for unit in files))
        for unit, file in files.items():
            if file.read_bytes() != relinked[unit]:
                raise KilnError(f"compile:arena:{unit} gave other bytes the second time")

    def _speed(self, row: MatrixRow) -> None:
        """The timed build starts from a plain file in a new project, with the template of another in the cache."""
        seeds = {"old": 0, "new": 1}
        models = {name: {"onnx": {"synthetic": "split", "size": "full", "seed": seed}} for name, seed in seeds.items()}
        self._build("full", models, "cache", "compile:old:vision", "fetch:new", local=True)
        made = Paths(self._folder / "full", self._target.name).build("new")
        files = {component: f"{made.onnx(component).path}/model.onnx" for component in ("vision", "policy")}
        ours = self._build("timed", {"new": {"onnx": files}}, "cache", "-n", "1", "compile:new:vision", local=True)
        stock = self._as_a_user("stages.tools.matrix.stock", files["vision"], self._folder / "stock.pkl")
        row.stock, row.new_weights = Cost(stock.seconds, stock.cpu_seconds), Cost(ours.seconds, ours.cpu_seconds)

    def _build(self, project: str, models: dict[str, Any], cache: str, *tasks: str, local: bool = False) -> Run:
        """Unless it is `local`, the build goes through the SSH agent, so that it meets all that a device's does."""
        name, folder = self._target.name, self._folder / project
        ssh = {"host": "this-machine", "python": sys.executable, "folder": str(self._folder / f"device-{cache}")}
        targets = {name: {"tinygrad": str(self._tinygrad), **({} if local else {"ssh": ssh})}}
        registry = {"version": 1, "target": name, "targets": targets, "cameras": ["64x48"], "models": models}
        folder.mkdir(exist_ok=True)
        (folder / NAME).write_text(yaml.safe_dump(registry, sort_keys=False), encoding="utf-8")
        env = {**os.environ, "MODELKILN_CACHE": str(self._folder / cache), SSH_VARIABLE: _PIPE}
        return run_module(["pipeline", *tasks], folder, env)

    def _as_a_user(self, module: str, *arguments: object) -> Run:
        """Runs a module with the target's own settings, and none of those that a build adds."""
        env = {name: os.environ[name] for name in PASSED_THROUGH if name in os.environ}
        env |= Tree(self._tinygrad / "tinygrad").settings(self._target.env)
        env |= {"CACHEDB": str(self._folder / f"{module}.db"), "CC": host.write_clang_shim(self._folder)}
        env |= {"PARALLEL": "0", "OPENBLAS_NUM_THREADS": "1"}  # the time of tinygrad's own workers could not be counted
        return run_module([module, *arguments], self._folder, env, self._tinygrad)


def _problem_of(check: Callable[[], None]) -> str | None:
    try:
        check()
    except ModuleFailed as error:
        named = re.search(r"^(?:error: |(?=\S+:\S+ failed: ))(.*(?:\n  (?!log: ).*)*)", error.output, re.MULTILINE)
        return " ".join((named[1] if named else error.output.strip().rpartition("\n")[2] or "it crashed").split())
    except KilnError as error:
        return str(error)
    return None
