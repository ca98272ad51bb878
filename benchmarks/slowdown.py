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
    rounds = bench.seeds or (1 if bench.quick else 25)
    one, other = _Fork(bench, "one", "# one\n"), _Fork(bench, "other", "# other\n")
    first = [one.rebuilt() for _ in range(1 if bench.quick else 3)]
    (frame,) = first[0].manifest.frames()
    fastest_ms = min(times.fastest_ms for each in first if (times := each.times(frame)))
    each_ms = min(timeit.repeat(_WORK.format(10_000), number=1, repeat=2000)) * 1e3 / 10_000
    work = _WORK.format(round(_PLANTED * fastest_ms / len(frame.units) / each_ms))
    planted = _Fork(bench, "planted", _PLANT.format(work=work))
    ones, others, slow, loads = first[-1:], [], [], []
    for number in range(rounds):
        others.append(other.rebuilt())
        slow.append(planted.rebuilt())
        ones.append(one.rebuilt())
        loads.append(os.getloadavg()[0])
        bench.say(f"round {number + 1} of {rounds}: {[each[-1].times(frame) for each in (others, slow, ones)]}")
    print(f"A frame takes {fastest_ms:.3g} ms at its fastest, and the load averaged {statistics.mean(loads):.1f}.")
    rows = {
        "Honest, against the build before": [*zip(ones, others, strict=False), *zip(others, ones[1:], strict=True)],
        "Honest, in every pairing": [*itertools.product(ones, others), *itertools.product(others, ones)],
        f"{_PLANTED:.0%} slower, against the build before": list(zip(others, slow, strict=True)),
    }
    headings = "Rebuilds", "Comparisons", "Refused", "Said to be too noisy"
    bench.table(headings, [(name, len(pairs), *_verdicts(pairs)) for name, pairs in rows.items()])


def _verdicts(pairs: Iterable[tuple[ReleaseReader, ReleaseReader]]) -> tuple[int, int]:
    changes = [change for pair in pairs for change in frame_changes(*pair)]
    return sum(bool(each.slower) for each in changes), sum(each.basis == NOISY and not each.slower for each in changes)
