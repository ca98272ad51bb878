"""How long builds take: ours beside the stock recipe's, a restore beside a build, and a run with nothing to do."""

import os
import shutil
import statistics
import sys
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import Bench, NothingToMeasure
from pipeline.matrix.processes import Run, run_module
from pipeline.plan.paths import Paths
from stages.protocol.capabilities import PROVIDERS, WITHOUT
from stages.protocol.machine import cores

_COMPONENTS = ("vision", "policy")
ModelSettings = dict[str, dict[str, str]]


def median(runs: Sequence[Run]) -> Run:
    seconds, peak, cpu = zip(*((run.seconds, run.peak_bytes, run.cpu_seconds) for run in runs), strict=True)
    return Run("", statistics.median(seconds), statistics.median_low(peak), statistics.median(cpu))


def in_turn(*runs: Run) -> Run:
    seconds, cpu = sum(run.seconds for run in runs), sum(run.cpu_seconds for run in runs)
    return Run("", seconds, max(run.peak_bytes for run in runs), cpu)


def show(bench: Bench, headings: Sequence[str], rows: Sequence[tuple[str, Run, Run]]) -> None:
    """Each row ends in the first run's time over the second's."""
    cells = [
        (
            work,
            *(f"{run.seconds:.3g} s ({run.cpu_seconds:.3g} s CPU, {run.peak_bytes >> 20} MiB)" for run in (one, other)),
            f"{one.seconds / other.seconds:.3g}",
            f"{one.cpu_seconds / other.cpu_seconds:.3g}",
        )
        for work, one, other in rows
    ]
    bench.table([*headings, "In CPU time"], cells)


def _stand_ins(bench: Bench, count: int) -> dict[str, ModelSettings]:
    """Writes the models as plain files, so that making up their weights is not timed."""
    size = "small" if bench.quick else "full"
    models = {f"m{seed}": {"onnx": {"synthetic": "split", "seed": seed, "size": size}} for seed in range(count)}
    bench.kiln(source := bench.project("source", models=models), "fetch", cache="source-cache")
    files = Paths(source, bench.target).build
    return {
        name: {"onnx": {part: f"{files(name).onnx(part).location}/model.onnx" for part in _COMPONENTS}}
        for name in models
    }


def _stock(bench: Bench, onnx: str) -> Run:
    """Runs the stock recipe, with tinygrad's default of one lowering process for each core."""
    settings = {"CACHEDB": str(bench.folder / f"{uuid.uuid4().hex}.db"), "PARALLEL": str(cores())}
    settings["CUDA_CACHE_PATH"] = f"{settings['CACHEDB']}.driver"
    return bench.timed_python("stages.tools.matrix.stock", onnx, bench.folder / "stock.pkl", tinygrad=None, **settings)


def _afresh(bench: Bench, models: dict[str, ModelSettings], *tasks: str, cache: str, remote: bool = False) -> Run:
    """Builds in a new checkout. With `remote`, it also uses a remote cache in a folder, and pushes to it."""
    shutil.rmtree(bench.folder / "project", ignore_errors=True)
    settings: dict[str, object] = {"cameras": []} if bench.quick else {}
    settings |= {"cache": {"remote": str(bench.folder / "remote"), "push": True}} if remote else {}
    return bench.kiln(bench.project("project", models=models, **settings), *tasks, cache=cache)


def build(bench: Bench) -> None:
    rounds, many = (1, 2) if bench.quick else (bench.seeds or 3, 10)
    models = _stand_ins(bench, many)
    names = list(models)
    costs: dict[str, list[Run]] = {}
    for turn in range(rounds):
        bench.say(f"round {turn + 1} of {rounds}")
        first, second, cache = names[turn], names[turn + 1], f"cache-{turn}"
        found = {part: _stock(bench, models[first]["onnx"][part]) for part in _COMPONENTS}
        found["one"] = _afresh(bench, {first: models[first]}, cache=cache)
        found["restored"] = _afresh(bench, {first: models[first]}, cache=cache)
        _afresh(bench, {first: models[first]}, cache=cache, remote=True)
        found["remote"] = _afresh(bench, {first: models[first]}, cache=f"empty-{turn}", remote=True)
        found["relinked"] = _afresh(bench, {second: models[second]}, f"compile:{second}:vision", cache=cache)
        shutil.rmtree(bench.folder / cache, ignore_errors=True)
        found["many"] = _afresh(bench, models, cache=cache)
        shutil.rmtree(bench.folder / cache, ignore_errors=True)
        for name, cost in found.items():
            costs.setdefault(name, []).append(cost)
    typical = {name: median(found) for name, found in costs.items()}
    stock = in_turn(typical["vision"], typical["policy"])
    rows = [
        ("Compile vision with new weights", typical["vision"], typical["relinked"]),
        (f"Release {many} models from empty caches", in_turn(*[stock] * many), typical["many"]),
        ("Release one model from empty caches", stock, typical["one"]),
    ]
    show(bench, ["Work", "Stock recipe", "modelkiln", "Speed-up"], rows)
    print(f"\nThe stock recipe made no warps and validated nothing. Its time for {many} is {many} times its median.\n")
    sources = {"the local cache": typical["restored"], "a remote folder": typical["remote"]}
    rows = [(f"One model in a new checkout, from {name}", typical["one"], run) for name, run in sources.items()]
    show(bench, ["Release", "Built", "Restored", "Speed-up"], rows)


def warm(bench: Bench) -> None:
    """With every wing switched off, only a warm process carries one model's work over to the next."""
    counts = (2,) if bench.quick else (3, 12)
    models, rows = _stand_ins(bench, max(counts)), []
    stock = in_turn(*(_stock(bench, models["m0"]["onnx"][part]) for part in _COMPONENTS))
    targets = {bench.target: {"env": {WITHOUT: ",".join(PROVIDERS)}}}
    for count in counts:
        bench.say(f"compiling {count} models")
        project = bench.project(f"first-{count}", models=dict([*models.items()][:count]), cameras=[], targets=targets)
        prepared, compiled = (bench.kiln(project, task, cache=f"cache-{count}") for task in ("prepare", "compile"))
        stocks = in_turn(*[stock] * count)
        rows.append((f"Compile {count} prepared models", stocks, compiled))
        rows.append((f"Fetch, prepare and compile {count}", stocks, in_turn(prepared, compiled)))
    show(bench, ["From empty caches", "Stock recipe", "modelkiln", "Speed-up"], rows)
    print("\nThe stock recipe's time is a multiple of its time for one model. Memory is that of the largest process.")


def on_a_gpu(bench: Bench) -> None:
    if bench.target == "cpu" or sys.platform != "linux":
        raise NothingToMeasure("it needs Linux, and a target such as target=cuda")
    models, rows = _stand_ins(bench, 2 if bench.quick else 8), []
    first, allowed = {"m0": models["m0"]}, sorted(os.sched_getaffinity(0))
    for count in sorted({min(2, len(allowed)), len(allowed)}):  # which ends with all of them allowed again
        bench.say(f"compiling on {count} cores")
        os.sched_setaffinity(0, allowed[:count])
        stock = _stock(bench, first["m0"]["onnx"]["vision"])
        ours = _afresh(bench, first, "compile:m0:vision", cache=f"cold-{count}")
        rows.append((f"Compile vision from empty caches, on {count} cores", stock, ours))
    show(bench, ["Work", "Stock recipe", "modelkiln", "Speed-up"], rows)

    def release(target: str, *tasks: str) -> Run:
        return bench.kiln(bench.project(target, models=models), f"target={target}", *tasks, cache=f"cache-{target}")

    bench.say("releasing one model for each target, and then the others")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda target: release(target, "release:m0"), (bench.target, "cpu")))
    more = f"{len(models) - 1} more models of that architecture", release(bench.target), release("cpu")
    print()
    show(bench, ["Release", bench.target, "cpu", "Times as long"], [more])


def idle(bench: Bench) -> None:
    """The models are equal, so that only the first has to be built. A run with nothing to do cannot tell."""
    (empty := bench.folder / "empty").mkdir()
    (empty / "dodo.py").touch()
    projects, first, (few, many) = {}, {}, (1, 2) if bench.quick else (100, 1000)
    for count in (few, many):
        bench.say(f"releasing {count} small split models")
        models = {f"m{index}": {"onnx": {"synthetic": "split"}} for index in range(count)}
        projects[count] = bench.project(f"models-{count}", models=models, **({"cameras": []} if bench.quick else {}))
        bench.kiln(projects[count])
        first[count] = bench.kiln(projects[count])
    rounds = [
        (run_module(["doit"], empty, os.environ), bench.kiln(projects[few]), bench.kiln(projects[many]))
        for _ in range(1 if bench.quick else 7)
    ]
    plain, of_few, of_many = map(median, zip(*rounds, strict=True))
    rows = [(f"{few} models, against an empty dodo.py", of_few, plain), (f"{many}, against {few}", of_many, of_few)]
    rows.append((f"{few}, just after their build, against an empty dodo.py", first[few], plain))
    show(bench, ["Nothing to do", "modelkiln", "Against", "Times as long"], rows)
