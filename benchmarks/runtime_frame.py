"""A whole frame, from camera buffers to parsed outputs: ours, the first release's, and PyTorch's."""

import importlib.util
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench, NothingToMeasure
from pipeline.matrix.processes import run_module
from pipeline.plan.paths import Paths
from stages.protocol.code import ROOT

_FIRST_RELEASE = "3ec5d47"


def first_release(bench: Bench) -> Path:
    """A checkout of that commit."""
    if folder := os.environ.get("MODELKILN_BENCH_BASELINE"):
        return Path(folder).absolute()
    archive = bench.folder / "baseline.tar"
    command = ["git", "-C", str(ROOT), "archive", "-o", str(archive), _FIRST_RELEASE]
    if not shutil.which("git") or subprocess.run(command, capture_output=True, check=False).returncode:
        raise NothingToMeasure(f"set MODELKILN_BENCH_BASELINE to a checkout of commit {_FIRST_RELEASE}")
    shutil.unpack_archive(archive, archive.with_suffix(""))
    return archive.with_suffix("")


def frame(bench: Bench) -> None:
    baseline, size = first_release(bench), "small" if bench.quick else "full"
    source = bench.project("source", cameras=[], models={"m": {"onnx": {"synthetic": "split", "size": size}}})
    bench.kiln(source, "fetch:m:vision", "fetch:m:policy")
    build = Paths(source, bench.target).build("m")
    onnx = {name: f"{build.onnx(name).location}/model.onnx" for name in ("vision", "policy")}
    models = {"fused": {"onnx": onnx, "fused": True}, "unfused": {"onnx": onnx}}
    ours, theirs = (bench.project(name, cameras=["1928x1208"], models=models) for name in ("ours", "theirs"))
    bench.say(f"building with this commit and with {_FIRST_RELEASE}")
    with ThreadPoolExecutor() as threads:
        env = {**os.environ, "MODELKILN_CACHE": str(bench.folder / "their cache")}
        built = threads.submit(run_module, ["pipeline"], theirs, env, baseline)  # it comes first on the path
        bench.kiln(ours)
        built.result()

    rounds = 1 if bench.quick else 3 if bench.target == "cpu" else 30
    releases = [
        word
        for name, runtime, project in ((_FIRST_RELEASE, baseline, theirs), ("modelkiln", ROOT, ours))
        for model in models
        for word in (f"{name}, {model}", runtime, Paths(project, bench.target).release(model))
    ]
    figures = json.loads(bench.python("benchmarks.frame_steps", rounds, *releases))
    if bench.target == "cuda" and not bench.quick and importlib.util.find_spec("torch"):
        figures |= json.loads(bench.python("benchmarks.frame_torch", rounds, releases[-1], *onnx.values()))
    first_times, first_plans = next(iter(figures.values()))
    rows = [
        (
            name,
            *(f"{time * 1e3:.3g} ({first / time:.2f})" for time, first in zip(times, first_times, strict=True)),
            f"{np.abs(np.subtract(plans, first_plans)).max():.1g}",
        )
        for name, (times, plans) in figures.items()
    ]
    headings = ["Median ms (speed-up)", "Frames on the device", "Frames on the host", "Largest difference in the plan"]
    bench.table(headings, rows)
