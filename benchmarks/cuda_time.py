"""How long a network's call takes on CUDA: beside PyTorch, and beside the stock recipe under each tinygrad."""

import importlib.util
import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.bench import Bench, NothingToMeasure, failures
from benchmarks.timm_networks import NETWORKS, UNSEEN
from pipeline.matrix.processes import ModuleFailed
from pipeline.plan.paths import Paths

_ROUNDS = 100
_TREES = "MODELKILN_TEST_TINYGRADS"


def timm(bench: Bench) -> None:
    if bench.target != "cuda" or not importlib.util.find_spec("timm"):
        raise NothingToMeasure("it needs target=cuda, and `pip install timm`")
    files = {name: bench.folder / f"{name}.onnx" for name in NETWORKS if bench.wants(name)}
    bench.say("exporting and releasing")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: bench.python("benchmarks.timm_peer", "export", name, files[name]), files))
    models = {name: {"onnx": {"network": str(file)}} for name, file in files.items()}
    paths = Paths(project := bench.project("project", models=models, cameras=[]), bench.target)
    with suppress(ModuleFailed):
        bench.kiln(project, "--continue")
    for name in [name for name in files if not Path(paths.release(name)).exists()]:
        print(f"{name} was refused: {' '.join(failures(paths, name).values())}")  # random weights may overflow
        del files[name]
    bench.say("timing, after cuDNN has tried its algorithms")
    peers = json.loads(bench.python("benchmarks.timm_peer", "time", _ROUNDS, *files))
    releases = map(paths.release, files)
    ours = dict(zip(files, json.loads(bench.python("benchmarks.cuda_steps", _ROUNDS, *releases)), strict=True))
    rows = [
        (name, f"{peer * 1e3:.3f}", *(f"{each * 1e3:.3f} ({peer / each:.2f})" for each in ours[name].values()))
        for name, peer in peers.items()
    ]
    if unseen := [name for name in files if name in UNSEEN]:
        means = (statistics.geometric_mean(peers[each] / ours[each][way] for each in unseen) for way in ours[unseen[0]])
        rows.append((f"Geometric mean of the last {len(unseen)}", "", *(f"({mean:.2f})" for mean in means)))
    bench.table(["Network", "PyTorch as a CUDA graph, ms", "The pickle", "The runtime"], rows)


def pins(bench: Bench) -> None:
    trees = {path.parent.name: path.parent.absolute() for path in Path(os.environ.get(_TREES, "")).glob("*/tinygrad")}
    if bench.target != "cuda" or not trees:
        raise NothingToMeasure(f"it needs target=cuda, and {_TREES} to name a folder with NAME/tinygrad for each tree")
    source = bench.project("source", cameras=[], models={"model": {"onnx": {"synthetic": "split", "size": "full"}}})
    bench.kiln(source, "fetch:model:vision")
    onnx = f"{Paths(source, bench.target).build('model').onnx('vision').location}/model.onnx"

    def built(name: str, tree: Path | None) -> list[object]:
        targets = {"pinned": {"extends": "cuda", **({"tinygrad": str(tree)} if tree else {})}}
        project = bench.project(name, cameras=[], targets=targets, models={"model": {"onnx": {"network": onnx}}})
        bench.kiln(project, "target=pinned", "validate:model:network")
        bench.python("stages.tools.matrix.stock", onnx, stock := project / "stock.pkl", tinygrad=tree)
        return ["stock", stock, "ours", Paths(project, "pinned").build("model").artifact("network").path]

    chosen = {"installed": None, **{name: trees[name] for name in sorted(trees) if bench.wants(name)}}
    with ThreadPoolExecutor() as pool:
        builds = list(pool.map(built, chosen, chosen.values()))
    rows = []
    for (name, tree), pickles in zip(chosen.items(), builds, strict=True):
        figures = json.loads(bench.python("benchmarks.stepping", onnx, _ROUNDS, *pickles, tinygrad=tree))
        (stock, _), (ours, _) = figures["stock"], figures["ours"]
        rows.append((name, f"{stock * 1e3:.3f}", f"{ours * 1e3:.3f} ({stock / ours:.2f})"))
    bench.table(["tinygrad", "Stock recipe, ms", "modelkiln"], rows)
