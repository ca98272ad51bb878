"""How long one step takes: the stock recipe's, tinygrad's own search's, ours by default and tuned, and a peer's."""

import importlib.util
import json
import shutil
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from modelkiln_runtime.format.manifest import unit_file
from pipeline.plan.paths import Paths

_NATIVE, _PLAIN = "native", "plain"


def _project(bench: Bench, onnx: dict[str, Any], cameras: list[str]) -> Path:
    targets = {_NATIVE: {"extends": "cpu", "arch": "native"}, _PLAIN: {"extends": bench.target, "optimize": False}}
    return bench.project("project", cameras=cameras, targets=targets, models={"model": {"onnx": onnx}})


def _built(bench: Bench, project: Path, unit: str, target: str) -> Path:
    """A validated artifact, copied out of the way of the next build."""
    bench.say(f"building for {target}")
    bench.kiln(project, f"target={target}", f"validate:model:{unit}")
    copy = bench.folder / f"{len(list(bench.folder.glob('*.pkl')))}_{unit_file(unit)}"
    return shutil.copyfile(Paths(project, target).build("model").artifact(unit).path, copy)


def _ours(bench: Bench, project: Path, unit: str) -> dict[str, Path]:
    pickles = {"modelkiln": _built(bench, project, unit, bench.target)}
    if bench.target == "cpu" and not bench.quick:
        pickles["modelkiln, arch: native"] = _built(bench, project, unit, _NATIVE)
    return pickles


def _rounds(bench: Bench) -> int:
    return 1 if bench.quick else 15 if bench.target == "cpu" else 200


def _figures(bench: Bench, subject: object, pickles: dict[str, Path]) -> dict[str, list[float]]:
    named = (word for pair in pickles.items() for word in pair)
    return dict(json.loads(bench.python("benchmarks.stepping", subject, _rounds(bench), *named)))


def _show(bench: Bench, figures: dict[str, list[float]]) -> None:
    baseline = next(iter(figures.values()))[0]
    rows = [
        (name, f"{time * 1e3:.3g}", f"{baseline / time:.2f}", f"{error:.1g}") for name, (time, error) in figures.items()
    ]
    bench.table(["Build", "Median ms", "Speed-up", "Largest error"], rows)


def _network(bench: Bench, onnx: dict[str, Any], unit: str, has_torch_peer: bool = True) -> None:
    if "synthetic" in onnx:
        # The component alone, so that the tuner spends its time on nothing else.
        size = "small" if bench.quick else "full"
        source = bench.project("source", cameras=[], models={"model": {"onnx": {**onnx, "seed": 1, "size": size}}})
        bench.kiln(source, f"fetch:model:{unit}")
        onnx = {"network": f"{Paths(source, bench.target).build('model').onnx(unit).location}/model.onnx"}
    project, path = _project(bench, onnx, []), onnx["network"]
    bench.say("running the stock recipe")
    bench.python("stages.tools.matrix.stock", path, stock := bench.folder / "stock.pkl")
    pickles = {"Stock recipe": stock}
    if bench.beam and not bench.quick:
        database = bench.lasting / f"beam-{bench.target}.db"
        bench.say(f"running it with JITBEAM=2, whose search is slow the first time and is kept in {database}")
        pickles["JITBEAM=2"] = bench.folder / "beam.pkl"
        bench.python("stages.tools.matrix.stock", path, pickles["JITBEAM=2"], JITBEAM="2", CACHEDB=str(database))
    pickles |= _ours(bench, project, "network")
    minutes = 0.001 if bench.quick else bench.minutes
    bench.say(f"tuning for up to {minutes:g} minutes")
    bench.kiln(project, "tune:model", f"minutes={minutes}")
    pickles["modelkiln, tuned"] = _built(bench, project, "network", bench.target)
    figures = _figures(bench, path, pickles)
    if bench.target == "cuda" and has_torch_peer and importlib.util.find_spec("torch"):
        figures |= json.loads(bench.python("benchmarks.torch_peer", path, _rounds(bench)))
    _show(bench, figures)


def vision(bench: Bench) -> None:
    _network(bench, {"synthetic": "split"}, "vision")


def policy(bench: Bench) -> None:
    _network(bench, {"synthetic": "split"}, "policy", has_torch_peer=False)


def dmonitoring(bench: Bench) -> None:
    _network(bench, {"network": str(bench.data("dmonitoring_0.8.9.onnx"))}, "network")


def warp(bench: Bench) -> None:
    project, unit = _project(bench, {"synthetic": "split"}, ["1928x1208"]), "warp_1928x1208"
    pickles = {"One gather per plane": _built(bench, project, unit, _PLAIN), **_ours(bench, project, unit)}
    _show(bench, _figures(bench, "warp", pickles))
