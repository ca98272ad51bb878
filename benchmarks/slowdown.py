"""How often the check for a slower frame is wrong, on a quiet machine and on a busy one.

A rebuild repeats its bytes, and would pass on that alone. So each one here is only timed again, in a new process.
"""

import itertools
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from benchmarks.bench import Bench
from modelkiln_runtime.format.times import Times
from pipeline.plan.paths import Paths

_PLANTED = 0.25


def slowdown(bench: Bench) -> None:
    project = bench.project("p", cameras=["1928x1208"], models={"m": {"onnx": {"synthetic": "split"}}})
    bench.kiln(project)
    # Processes that run at once keep the machine busy for each other.
    for machine, usual, at_once in (("quiet", 20, 1), ("busy", 50, 3 * (os.cpu_count() or 1))):
        if bench.wants(machine):
            _compare(bench, project, machine, bench.seeds or (2 if bench.quick else usual), at_once)


def _compare(bench: Bench, project: Path, machine: str, count: int, at_once: int) -> None:
    loads = []

    def timed(share: float) -> Times:
        printed = bench.python("benchmarks.slowdown", Paths(project, bench.target).release("m"), share)
        loads.append(os.getloadavg()[0])
        bench.say(f"{len(loads)}, made {share:.0%} slower: {printed.splitlines()[-1]}")
        return msgspec.json.decode(printed.splitlines()[-1], type=Times)

    shares = [share for index in range(count + 1) for share in ([0, _PLANTED] if index % 5 == 1 else [0])]
    with ThreadPoolExecutor(at_once) as pool:
        results = list(zip(shares, pool.map(timed, shares), strict=True))
    honest, slow = ([times for share, times in results if share == wanted] for wanted in (0, _PLANTED))
    fastest_ms = min(each.fastest_ms for each in honest)
    print(f"A frame takes {fastest_ms:.3g} ms at its fastest, and the load averaged {statistics.mean(loads):.1f}.")
    rows = {
        "Honest, against the build before": list(itertools.pairwise(honest)),
        "Honest, in every pairing": list(itertools.permutations(honest, 2)),
        f"{_PLANTED:.0%} slower, against every honest one": list(itertools.product(honest, slow)),
    }
    refused = {name: sum(bool(new.slowdown(old)) for old, new in pairs) for name, pairs in rows.items()}
    headings = f"Rebuilds on a {machine} machine", "Comparisons", "Refused"
    bench.table(headings, [(name, len(rows[name]), refused[name]) for name in rows])


def _time_here(folder: Path, share: float) -> Times:
    """Times the release's frames as its build does. Each goes on working for that share of the time that it took."""
    from modelkiln_runtime.check.timing import measure, whole_frame
    from modelkiln_runtime.format.families import wire
    from modelkiln_runtime.format.release import Release
    from modelkiln_runtime.run.unpacking import units_in

    with Release(folder) as release:
        record = release.manifest
        (frame,) = record.frames()
        units = [units_in(release, record.units[name].file)[name] for name in frame.units]
    run = whole_frame(units, wire(record.interfaces, record.model_size, record.frame_skip))
    is_on_cpu = record.toolchain.device == "CPU"
    clock = time.thread_time if is_on_cpu else time.perf_counter

    def slowed() -> None:
        start = clock()
        run()
        end = start + (clock() - start) * (1 + share)
        while clock() < end:
            pass

    for _ in range(2):
        run()
    return measure(slowed if share else run, 2, 5, is_on_cpu)


if __name__ == "__main__":
    print(msgspec.json.encode(_time_here(Path(sys.argv[1]), float(sys.argv[2]))).decode())
