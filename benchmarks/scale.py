"""How memory and time grow with a model's size, and with the number of models."""

import shutil
from pathlib import Path

from benchmarks.bench import Bench
from pipeline.matrix.processes import Run
from pipeline.plan.paths import Paths

_STAGES = ("fetch", "metadata", "reference", "prepare", "compile", "validate", "selftest", "split", "release")


def size(bench: Bench) -> None:
    small, large = (_release(bench, name) for name in (("small", "full") if bench.quick else ("full", "huge")))
    rows = [[step, *(cell for size, runs in (small, large) for cell in _cells(runs[step], size))] for step in small[1]]
    headings = [f"{size / 1e6:,.0f} MB: {what}" for size, _ in (small, large) for what in ("time", "peak")]
    bench.table(["Step", *headings], rows)
    before, after = (sum(runs[stage].seconds for stage in _STAGES) for _, runs in (small, large))
    print(f"\n{large[0] / small[0]:.0f} times the size took {after / before:.1f} times as long to release.")
    peak, stage = max((large[1][stage].peak_bytes, stage) for stage in _STAGES)
    print(f"The largest peak was that of {stage}, at {peak / large[0]:.2f} times the larger model's size.")


def _cells(run: Run, size: int) -> list[str]:
    return [
        f"{run.seconds:.1f} s ({run.cpu_seconds:.1f} s CPU)",
        f"{run.peak_bytes / 1e6:,.0f} MB ({run.peak_bytes / size:.2f}\u00d7)",
    ]


def _release(bench: Bench, size: str) -> tuple[int, dict[str, Run]]:
    """A supercombo from a local file and empty caches, one stage at a time."""
    bench.say(f"a {size} supercombo")
    maker = bench.project("maker", models={"model": {"onnx": {"synthetic": "supercombo", "size": size}}})
    bench.kiln(maker, "fetch", cache="maker/cache")
    project = bench.project(size, cameras=[], models={"model": {"onnx": "supercombo.onnx"}})
    source = Paths(maker, bench.target).build("model").onnx("supercombo").path / "model.onnx"
    source = source.rename(project / "supercombo.onnx")
    shutil.rmtree(maker)
    runs = {stage: bench.kiln(project, stage, cache=f"{size}/cache") for stage in _STAGES}
    runs["verify"] = bench.kiln(project, "verify", "--allow", "unchecked", cache=f"{size}/cache")
    shutil.rmtree(project / "cache")
    Path(Paths(project, bench.target).digests).unlink()
    runs["hashing (status)"] = bench.kiln(project, "status")
    shutil.rmtree(project / "artifacts")
    runs["split-file"] = bench.kiln(project, "split-file", source, *(["--part-mib", 1] if size == "small" else []))
    source.unlink()
    runs["join-file"] = bench.kiln(project, "join-file", source)
    result = source.stat().st_size, runs
    shutil.rmtree(project)
    return result


def count(bench: Bench) -> None:
    runs = {}
    for models in (1, 3) if bench.quick else (10, 100):
        entries = {f"m{seed}": {"onnx": {"synthetic": "split", "seed": seed}} for seed in range(models)}
        runs[models] = bench.kiln(bench.project(f"{models}-models", models=entries), cache=f"{models}-cache")
    first = next(iter(runs.values()))
    bench.table(
        ["Small split models, two cameras", "Release from empty caches", "Ratio", "Peak"],
        [
            [
                models,
                f"{run.seconds:.0f} s ({run.cpu_seconds:.0f} s CPU)",
                f"{run.seconds / first.seconds:.1f}",
                f"{run.peak_bytes / 1e6:.0f} MB",
            ]
            for models, run in runs.items()
        ],
    )
