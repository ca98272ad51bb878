"""A frame through each export, loaded from its release and called as its fork calls it.

`python -m benchmarks.export_frames FRAMES RELEASE EXPORT` is the consumer's process, and prints its figures as JSON.
"""

import json
import statistics
import sys
import time
from typing import Any

from benchmarks.bench import Bench, Entry
from pipeline.plan.paths import Paths

_CAMERA = (1928, 1208)
_EXPORTS: dict[str, dict[str, Entry]] = {
    "stateful": {"openpilot": {}, "starpilot": {}},  # sunnypilot's has the form of openpilot's
    "split": {"openpilot": {"layout": "warp_history"}, "starpilot": {}, "sunnypilot": {}},
}
_WARM_UP = 5


def exports(bench: Bench) -> None:
    """What a frame costs beside its kernels depends on the interface alone, so on a CPU small networks stand in."""
    size = "small" if bench.quick or bench.target == "cpu" else "full"
    chosen: dict[str, dict[str, Entry]] = {"stateful": {"openpilot": {}}} if bench.quick else _EXPORTS
    models = {
        family: {"onnx": {"synthetic": family, "size": size}, "exports": formats, "exports_only": True}
        for family, formats in chosen.items()
        if bench.wants(family)
    }
    defaults = {"behavior_version": "v11"}
    project = bench.project("project", cameras=["{}x{}".format(*_CAMERA)], models=models, defaults=defaults)
    bench.say(f"building {len(models)} {size} models")
    bench.kiln(project, "release")
    rows = []
    for family in models:
        for export in chosen[family]:
            release = Paths(project, bench.target).release(family)
            *times, tensors = json.loads(bench.python(__name__, 10 if bench.quick else 200, release, export))
            rows.append((f"{family}, {export}", *(f"{seconds * 1e3:.2f}" for seconds in times), tensors))
    bench.table(["Median ms", "A frame", "In CPU time", "In tinygrad's check of the arguments", "Tensors passed"], rows)


def _consume(frames: str, folder: str, export: str) -> None:
    from tinygrad.engine import jit

    from modelkiln_runtime.check import consumers, timing
    from modelkiln_runtime.format.families import wire
    from modelkiln_runtime.format.manifest import bundled_name
    from modelkiln_runtime.format.release import Release
    from modelkiln_runtime.loading import checked_units

    with Release(folder) as release:
        record = release.manifest
        names = {bundled_name(export, name): name for name in record.exports[export].units}
        units = {names[name]: unit for name, unit in checked_units(release, names).items()}
    wiring = wire(record.interfaces, record.model_size, record.frame_skip)
    frame = timing.whole_frame([units[name] for name in consumers.Shipped(units, wiring).called(_CAMERA)], wiring)
    prepare, checks, rows = vars(jit)["_prepare_jit_inputs"], list[tuple[float, int]](), []

    def timed(*arguments: Any) -> Any:
        start, prepared = time.perf_counter(), prepare(*arguments)
        checks.append((time.perf_counter() - start, len(prepared[0])))
        return prepared

    vars(jit)["_prepare_jit_inputs"] = timed
    for _ in range(_WARM_UP + int(frames)):
        checks.clear()
        start, cpu_start = time.perf_counter(), time.process_time()
        frame()
        rows.append(
            (time.perf_counter() - start, time.process_time() - cpu_start, *map(sum, zip(*checks, strict=True)))
        )
    print(json.dumps([statistics.median_low(column) for column in zip(*rows[_WARM_UP:], strict=True)]))


if __name__ == "__main__":
    _consume(*sys.argv[1:])
