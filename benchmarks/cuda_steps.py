"""`ROUNDS RELEASE...`: prints, as JSON, the median seconds of each network's call as a pickle and in the runtime."""

import json
import sys
import time
from pathlib import Path

from benchmarks.timing import medians
from modelkiln_runtime.fast import cuda_graph
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.loading import checked_units
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.unit import Unit


def _seconds(folder: Path, rounds: int) -> dict[str, float]:
    with Release(folder) as release:
        (plain,) = checked_units(release, list(release.manifest.units), True, False).values()
    units: dict[str, Unit] = {"pickle": plain, "runtime": cuda_graph.quickest(plain)}
    for unit in units.values():
        unit.run(samples.sample(unit.signature))
    steps = {name: lambda unit=unit: (unit.call(), unit.wait()) for name, unit in units.items()}
    return medians(steps, rounds, time.perf_counter)


if __name__ == "__main__":
    print(json.dumps([_seconds(Path(folder), int(sys.argv[1])) for folder in sys.argv[2:]]))
