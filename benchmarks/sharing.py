"""What a cluster adds to each step, and from measured step times, what a catalog would cost on one."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from benchmarks.bench import Bench, NothingToMeasure
from modelkiln_runtime.errors import KilnError
from pipeline.digests import files_in
from pipeline.matrix.processes import isolated
from pipeline.project import Project
from pipeline.registry.load import load
from pipeline.state import receipts
from pipeline.variables import Variables
from stages.protocol.extras import install_hint
from stages.protocol.params import Uses

_MODELS, _WORKERS = 100, (1, 8, 32)
_ARCHITECTURES = (1, 50, 100)
_COORDINATOR_CORES, _LINK_BYTES_PER_S = 8, 125e6


def cluster(bench: Bench) -> None:
    if not find_spec("distributed"):
        raise NothingToMeasure(install_hint("cluster"))
    shared = {"cache": {"remote": str(bench.folder / "remote")}}
    with _one_worker(bench, bench.project("worker", **shared)) as address:
        bench.say("the overhead of a step")
        here, there = _overheads(bench, shared, f"cluster={address}")
        bench.table(["Beside the stage's own time", "A step"], [["Here", _ms(here)], ["On a worker", _ms(there)]])
        bench.say("two models of one architecture")
        source = {"synthetic": "split", "size": "small" if bench.quick else "full"}
        models = {f"m{seed}": {"onnx": {**source, "seed": seed}} for seed in (0, 1)}
        folder = bench.project("catalog", models=models, **shared, **({"cameras": []} if bench.quick else {}))
        for name in models:
            bench.kiln(folder, "-n", 1, f"cluster={address}", f"release:{name}")
    with Project(load(folder), Variables()) as project:
        cold, relinked = (_cost(project, name, there) for name in models)
    rows = [
        [name, f"{cost.worker_s:.1f} s", f"{cost.coordinator_s:.1f} s", f"{cost.moved_bytes / 1e6:.0f} MB"]
        for name, cost in (("First of its architecture", cold), ("Relinked", relinked))
    ]
    print()
    bench.table(["A split model", "On workers", "On the coordinator", "To and from it"], rows)
    print()
    bench.table(
        [f"Estimate for {_MODELS} models", *(f"{count} worker{'s' * (count > 1)}" for count in _WORKERS)],
        [
            [f"{kinds} architecture{'s' * (kinds > 1)}"]
            + [f"{_estimate(cold, relinked, kinds, count) / 60:.1f} min" for count in _WORKERS]
            for kinds in _ARCHITECTURES
        ],
    )


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.0f} ms"


def _overheads(bench: Bench, shared: dict[str, dict[str, str]], on_cluster: str) -> tuple[float, float]:
    """Runs one small step many times. A run of a single step is taken off, and with it the program's start."""
    count, repeats = (3, 1) if bench.quick else (11, 3)
    models = {f"m{index}": {"onnx": {"synthetic": "network"}} for index in range(count)}
    folder = bench.project("steps", models=models, cameras=[], **shared)
    bench.kiln(folder, on_cluster, "selftest")

    def outside_stages(names: Sequence[str], *where: str) -> float:
        tasks = [f"selftest:{name}:network" for name in names]
        run = bench.kiln(folder, "-n", 1, "-a", "--single", *where, *tasks)
        with Project(load(folder), Variables()) as project:
            return run.seconds - sum(_receipt(project, task).seconds for task in tasks)

    def overhead(*where: str) -> float:
        return (outside_stages(list(models), *where) - outside_stages(["m0"], *where)) / (count - 1)

    here, there = zip(*((overhead(), overhead(on_cluster)) for _ in range(repeats)), strict=True)
    return statistics.median(here), statistics.median(there)


@dataclass(frozen=True)
class _Cost:
    worker_s: float
    coordinator_s: float
    moved_bytes: int


def _receipt(project: Project, task: str) -> receipts.Receipt:
    if (receipt := receipts.read(project.paths.receipt(task))) is None:
        raise KilnError(f"{task} left no receipt")
    return receipt


def _cost(project: Project, model: str, overhead_s: float) -> _Cost:
    """Without downloads, and without warps, which all models share."""
    worker_s = coordinator_s = 0.0
    sizes: dict[str, int] = {}
    for step in project.plan.with_needs(project.plan.select([f"release:{model}"]).steps):
        if step.kind == "fetch" or ":warp_" in step.name:
            continue
        seconds = _receipt(project, step.name).seconds
        if step.params.uses is not Uses.DEVICE:
            coordinator_s += seconds
            continue
        worker_s += seconds + overhead_s
        for paths in (step.inputs, step.outputs):
            digests = project.digests.of(paths)
            sizes |= {digests[name]: os.path.getsize(path) for name, path in files_in(paths, digests)}
    return _Cost(worker_s, coordinator_s, sum(sizes.values()))


def _estimate(cold: _Cost, relinked: _Cost, architectures: int, workers: int) -> float:
    """The busiest of the workers, the coordinator and its link, and one cold model during which the others idle."""
    work_s = architectures * cold.worker_s + (_MODELS - architectures) * relinked.worker_s
    coordinator_s = _MODELS * relinked.coordinator_s / _COORDINATOR_CORES
    link_s = _MODELS * relinked.moved_bytes / _LINK_BYTES_PER_S
    return max(work_s / workers, coordinator_s, link_s) + cold.worker_s * (workers > 1)


@contextlib.contextmanager
def _one_worker(bench: Bench, folder: Path) -> Iterator[str]:
    scheduler = ["distributed.cli.dask_scheduler", "--host", "127.0.0.1", "--port", "0"]
    scheduler += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with _running(scheduler, folder, r"Scheduler at: +(\S+)\n") as address:
        worker = ["pipeline", "worker", address, f"target={bench.target}", "-n", "1"]
        with _running(worker, folder, r"(joined)"):
            yield address


@contextlib.contextmanager
def _running(command: list[str], folder: Path, ready: str) -> Iterator[str]:
    """Gives the group of `ready`, once the program has printed it."""
    env = isolated(os.environ) | {"MODELKILN_CACHE": str(folder / "cache")}
    with (log := folder / f"{command[0]}.log").open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *command], cwd=folder, env=env, stdout=file, stderr=file
        )
    try:
        while not (match := re.search(ready, log.read_text())):
            if process.poll() is not None:
                raise KilnError(f"`{' '.join(command)}` failed:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield match[1]
    finally:
        process.terminate()
        process.wait()
