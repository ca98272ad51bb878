"""What the runtime adds to a step: all of `step` that is not spent inside a JIT."""

import json

from benchmarks.bench import Bench
from pipeline.plan.paths import Paths

_FAMILIES = ("split", "multi_policy", "supercombo_20hz", "stateful")


def runtime(bench: Bench) -> None:
    """That work depends on a model's interface and not on its weights, so small networks stand in."""
    models: dict[str, dict[str, object]] = {}
    for family in _FAMILIES[:1] if bench.quick else _FAMILIES:
        models[family] = {"onnx": {"synthetic": family}}
        models[f"{family}_fused"] = {**models[family], "fused": True}
    if not bench.quick:
        models["dmonitoring"] = {"onnx": {"synthetic": "dmonitoring"}}
    project = bench.project("project", cameras=["1928x1208"], models=models)
    bench.say(f"building {len(models)} models")
    bench.kiln(project)
    releases = map(Paths(project, bench.target).release, models)
    rows = json.loads(bench.python("benchmarks.runtime_steps", 10 if bench.quick else 400, *releases))
    headings = ["Model", "Own ms, median", "Own ms, 9th decile", "Own ms, frames on the device", "JITs, median ms"]
    bench.table(headings, [(name, *(f"{seconds * 1e3:.2f}" for seconds in figures)) for name, *figures in rows])
