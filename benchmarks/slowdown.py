"""How often the check for a slower frame is wrong, on this machine as busy as it is."""

import importlib.util
import itertools
import os
import shutil
import statistics
import timeit
from collections.abc import Iterable
from pathlib import Path

from benchmarks.bench import Bench
from pipeline.plan.paths import Paths
from pipeline.releases.reader import ReleaseReader
from pipeline.releases.speed import NOISY, frame_changes

_PLANTED = 0.25
_WORK = "sum(range({}))"
_PLANT = """
_call = CapturedJit.__call__
def _slower_call(*arguments):
  {work}
  return _call(*arguments)
CapturedJit.__call__ = _slower_call
"""


class _Fork:
    """A project with a small split model, under its own copy of tinygrad. Equal files would pass without any timing."""

    def __init__(self, bench: Bench, name: str, addition: str) -> None:
        spec = importlib.util.find_spec("tinygrad")
        assert spec and spec.origin
        package = shutil.copytree(Path(spec.origin).parent, bench.folder / f"{name} tree/tinygrad")
        with (package / "engine/jit.py").open("a", encoding="utf-8") as file:
            file.write(addition)
        targets, models = {bench.target: {"tinygrad": str(package.parent)}}, {"m": {"onnx": {"synthetic": "split"}}}
        self._bench, self._project = bench, bench.project(name, cameras=["1344x760"], targets=targets, models=models)
        bench.kiln(self._project)

    def rebuilt(self) -> ReleaseReader:
        """A compile repeats its bytes, so only the step that times frames need run again."""
        self._bench.kiln(self._project, "--always-execute", "--single", "validate:m:long")
        self._bench.kiln(self._project)
        return ReleaseReader.read(Path(Paths(self._project, self._bench.target).release("m")))


def slowdown(bench: Bench) -> None:
    count = bench.seeds or (2 if bench.quick else 50)
    forks, honest, loads = [_Fork(bench, name, f"# {name}\n") for name in ("one", "other")], [], []
    for number in range(count + 1):
        honest.append(forks[number % 2].rebuilt())
        loads.append(os.getloadavg()[0])
        (frame,) = honest[-1].manifest.frames()
        bench.say(f"rebuild {number} of {count}: {honest[-1].times(frame)!r}")
    fastest_ms = min(times.fastest_ms for each in honest if (times := each.times(frame)))
    each_ms = min(timeit.repeat(_WORK.format(10_000), number=1, repeat=2000)) * 1e3 / 10_000
    work = _WORK.format(round(_PLANTED * fastest_ms / len(frame.units) / each_ms))
    planted = _Fork(bench, "planted", _PLANT.format(work=work))
    slow = [planted.rebuilt() for _ in range(max(1, count // 5))]
    bench.say(f"planted: {[each.times(frame) for each in slow]}")
    print(f"A frame takes {fastest_ms:.3g} ms at its fastest, and the load averaged {statistics.mean(loads):.1f}.")
    rows = {
        "Honest, against the build before": list(itertools.pairwise(honest)),
        "Honest, in every pairing": list(itertools.permutations(honest, 2)),
        f"{_PLANTED:.0%} slower, against every honest one": list(itertools.product(honest, slow)),
    }
    rows = {name: [(a, b) for a, b in pairs if a.folder != b.folder] for name, pairs in rows.items()}
    headings = "Rebuilds", "Comparisons", "Refused", "Said to be too noisy"
    bench.table(headings, [(name, len(pairs), *_verdicts(pairs)) for name, pairs in rows.items()])


def _verdicts(pairs: Iterable[tuple[ReleaseReader, ReleaseReader]]) -> tuple[int, int]:
    changes = [change for pair in pairs for change in frame_changes(*pair)]
    return sum(bool(each.slower) for each in changes), sum(each.basis == NOISY and not each.slower for each in changes)
