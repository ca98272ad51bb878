"""How long builds take: ours beside the stock recipe's, a restore beside a build, and a run with nothing to do."""

import shutil
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.cost import Cost, measure, median
from pipeline import capacity
from pipeline.paths import Paths

_COMPONENTS = ("vision", "policy")
_Row = tuple[str, Cost, Cost]
Model = dict[str, dict[str, str]]


def _show(bench: Bench, baseline: str, rows: Sequence[_Row]) -> None:
    cells = [
        (work, theirs, ours, f"{theirs.seconds / ours.seconds:.3g}", f"{theirs.cpu_seconds / ours.cpu_seconds:.3g}")
        for work, theirs, ours in rows
    ]
    bench.table(["Work", baseline, "modelkiln", "Speed-up", "In CPU time"], cells)


def _stand_ins(bench: Bench, count: int) -> dict[str, Model]:
    """As plain files, so that making up their weights is not timed."""
    size = "small" if bench.quick else "full"
    models = {f"m{seed}": {"onnx": {"synthetic": "split", "seed": seed, "size": size}} for seed in range(count)}
    bench.kiln(source := bench.project("source", models=models), "fetch", cache="source-cache")
    files = Paths(source, bench.target).build
    return {name: {"onnx": {part: f"{files(name).onnx(part)}/model.onnx" for part in _COMPONENTS}} for name in models}


def _stock(bench: Bench, onnx: str) -> Cost:
    """With tinygrad's default of one lowering process for each core."""
    settings = {"CACHEDB": str(bench.folder / f"{uuid.uuid4().hex}.db"), "PARALLEL": str(capacity.cores())}
    return measure(bench.python, "benchmarks.stock", onnx, bench.folder / "stock.pkl", **settings)


def _afresh(bench: Bench, models: dict[str, Model], *tasks: str, cache: str) -> Cost:
    """In a new checkout."""
    shutil.rmtree(bench.folder / "project", ignore_errors=True)
    cameras = {"cameras": []} if bench.quick else {}
    return measure(bench.kiln, bench.project("project", models=models, **cameras), *tasks, cache=cache)


def build(bench: Bench) -> None:
    rounds, many = (1, 2) if bench.quick else (3, 10)
    models = _stand_ins(bench, many)
    names = list(models)
    costs: dict[str, list[Cost]] = {}
    for turn in range(rounds):
        bench.say(f"round {turn + 1} of {rounds}")
        first, second, cache = names[turn], names[turn + 1], f"cache-{turn}"
        found = {part: _stock(bench, models[first]["onnx"][part]) for part in _COMPONENTS}
        found["one"] = _afresh(bench, {first: models[first]}, cache=cache)
        found["restored"] = _afresh(bench, {first: models[first]}, cache=cache)
        found["relinked"] = _afresh(bench, {second: models[second]}, f"compile:{second}:vision", cache=cache)
        shutil.rmtree(bench.folder / cache)
        found["many"] = _afresh(bench, models, cache=cache)
        shutil.rmtree(bench.folder / cache)
        for name, cost in found.items():
            costs.setdefault(name, []).append(cost)
    typical = {name: median(found) for name, found in costs.items()}
    stock = typical["vision"] + typical["policy"]
    rows = [
        ("Compile vision with new weights", typical["vision"], typical["relinked"]),
        (f"Release {many} models from empty caches", stock.times(many), typical["many"]),
        ("Release one model from empty caches", stock, typical["one"]),
    ]
    _show(bench, "Stock recipe", rows)
    print(f"\nThe stock recipe made no warps and validated nothing. Its time for {many} is {many} times its median.\n")
    _show(bench, "Built", [("Restore a release into a new checkout", typical["one"], typical["restored"])])


def _plain_doit(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "doit"], cwd=folder, capture_output=True, check=True)


def idle(bench: Bench) -> None:
    """The models are equal, so that only the first has to be built. A run with nothing to do cannot tell."""
    (empty := bench.folder / "empty").mkdir()
    (empty / "dodo.py").touch()
    projects, (few, many) = {}, (1, 2) if bench.quick else (100, 1000)
    for count in (few, many):
        bench.say(f"releasing {count} small split models")
        models = {f"m{index}": {"onnx": {"synthetic": "split"}} for index in range(count)}
        projects[count] = bench.project(f"models-{count}", models=models, **({"cameras": []} if bench.quick else {}))
        bench.kiln(projects[count])
        bench.kiln(projects[count])
    rounds = [
        (measure(_plain_doit, empty), measure(bench.kiln, projects[few]), measure(bench.kiln, projects[many]))
        for _ in range(1 if bench.quick else 7)
    ]
    plain, of_few, of_many = map(median, zip(*rounds, strict=True))
    rows = [(f"{few} models", of_few, "doit on an empty dodo.py", plain), (f"{many} models", of_many, f"{few}", of_few)]
    cells = [
        (
            work,
            ours,
            f"{other}: {base}",
            f"{ours.seconds / base.seconds:.3g}",
            f"{ours.cpu_seconds / base.cpu_seconds:.3g}",
        )
        for work, ours, other, base in rows
    ]
    bench.table(["Nothing to do", "modelkiln", "Against", "Times as long", "In CPU time"], cells)


def scale(bench: Bench) -> None:
    """Each kind of step runs alone, for its own peak."""
    rows = []
    for size in ("small",) if bench.quick else ("full", "huge"):
        bench.say(f"making a {size} supercombo")
        source = bench.project(f"source-{size}", models={"m": {"onnx": {"synthetic": "supercombo", "size": size}}})
        bench.kiln(source, "fetch", cache="source-cache")
        onnx = Path(Paths(source, bench.target).build("m").onnx("supercombo"))
        mib = sum(file.stat().st_size for file in onnx.iterdir()) / 2**20
        model = {"onnx": {"supercombo": str(onnx / "model.onnx")}, "container": "oob"}
        project = bench.project(size, cameras=[], models={"m": model})
        for task in ("fetch", "compile", "validate", "split", "release"):
            cost = measure(bench.kiln, project, "-n", 1, task, cache=f"cache-{size}")
            rows.append((f"{mib:,.0f} MiB", task, cost, f"{cost.peak_mib / mib:.2f}"))
    bench.table(["Model", "Task", "Cost", "Peak over the model's size"], rows)
