"""How often the check for a slower frame is wrong, on this machine as busy as it is.

A rebuild repeats its bytes, and would pass on that alone. So each one here is only timed again, in a new process.
"""

import itertools
import json
import os
import statistics
import sys
import timeit
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from modelkiln_runtime.format.times import Times
from pipeline.plan.paths import Paths

_PLANTED = 0.25
_CALIBRATION = 10_000


def _work(amount: int) -> None:
    sum(range(amount))


def slowdown(bench: Bench) -> None:
    project = bench.project("p", cameras=["1344x760"], models={"m": {"onnx": {"synthetic": "split"}}})
    bench.kiln(project)
    count, loads = bench.seeds or (2 if bench.quick else 50), []

    def timed(work: int) -> Times:
        printed = bench.python("benchmarks.slowdown", Paths(project, bench.target).release("m"), work)
        loads.append(os.getloadavg()[0])
        bench.say(f"{len(loads)}, with {work} of planted work: {printed.splitlines()[-1]}")
        return Times(**json.loads(printed.splitlines()[-1]))

    honest = [timed(0) for _ in range(count + 1)]
    fastest_ms = min(each.fastest_ms for each in honest)
    work_ms = min(timeit.repeat(lambda: _work(_CALIBRATION), number=1, repeat=2000)) * 1e3 / _CALIBRATION
    slow = [timed(round(_PLANTED * fastest_ms / work_ms)) for _ in range(max(1, count // 5))]
    print(f"A frame takes {fastest_ms:.3g} ms at its fastest, and the load averaged {statistics.mean(loads):.1f}.")
    rows = {
        "Honest, against the build before": list(itertools.pairwise(honest)),
        "Honest, in every pairing": list(itertools.permutations(honest, 2)),
        f"{_PLANTED:.0%} slower, against every honest one": list(itertools.product(honest, slow)),
    }
    refused = {name: sum(new.is_slower_than(old) for old, new in pairs) for name, pairs in rows.items()}
    bench.table(("Rebuilds", "Comparisons", "Refused"), [(name, len(rows[name]), refused[name]) for name in rows])


def _time_here(folder: Path, work: int) -> Times:
    """Times the release's frames as its build does, with so much more work in one call of each."""
    from modelkiln_runtime.check.timing import time_frames
    from modelkiln_runtime.format.families import wire
    from modelkiln_runtime.format.release import Release
    from modelkiln_runtime.run.unpacking import units_in

    def slowed(jit: Callable[..., Any]) -> Callable[..., Any]:
        def call(**arguments: Any) -> Any:
            _work(work)
            return jit(**arguments)

        return call

    with Release(folder) as release:
        record = release.manifest
        (frame,) = record.frames()
        units = {name: units_in(release, record.units[name].file)[name] for name in frame.units}
    units[frame.units[-1]].jit = slowed(units[frame.units[-1]].jit)
    return time_frames(units, wire(record.interfaces, record.model_size, record.frame_skip))[0]


if __name__ == "__main__":
    print(json.dumps(asdict(_time_here(Path(sys.argv[1]), int(sys.argv[2])))))
