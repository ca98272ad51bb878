"""Whether validation ever refuses an honest build, and how near it comes."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx

from benchmarks import trained
from benchmarks.bench import Bench, Entry, NothingToMeasure, failures
from modelkiln_runtime.errors import KilnError
from pipeline.matrix.processes import ModuleFailed
from pipeline.plan.paths import Paths
from stages.protocol.synthetic import FAMILIES
from stages.protocol.validate import Measurements

_SEEDS = 20
_QUICK_FAMILIES = ("supercombo", "network")
_TRAINED = ("old_monitoring", "monitoring", *trained.BACKBONES)
_MINILM = {
    "url": "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx",
    "sha256": "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e",
}
Seeded = dict[str, Callable[[int], Entry]]  # by name, what gives the model's entry for a seed


def synthetic(bench: Bench) -> None:
    """Each seed gives other weights and other samples."""
    families = _QUICK_FAMILIES if bench.quick else FAMILIES
    sweep(bench, {family: _made_up(family, "small", fused=not bench.quick) for family in families})


def full_size(bench: Bench) -> None:
    sweep(bench, {"split": _made_up("split", "small" if bench.quick else "full", fused=False)})


def real(bench: Bench) -> None:
    names = [name for name in _TRAINED if any(bench.wants(f"{name} {target}") for target in _targets(bench))]
    sweep(bench, {name: _copies(bench, *trained.model(bench, name)) for name in names})


def minilm(bench: Bench) -> None:
    project = bench.project("download", models={"minilm": {"onnx": {"network": _MINILM}}})
    try:
        bench.kiln(project, "fetch")
    except ModuleFailed as failure:
        raise NothingToMeasure(f"MiniLM cannot be fetched: {failure.output.strip().splitlines()[-1]}") from None
    source = Paths(project, bench.target).build("minilm").onnx("network").path / "model.onnx"
    shapes = {name: [1, 32] for name in ("input_ids", "attention_mask", "token_type_ids")}
    sweep(bench, {"minilm": _copies(bench, "network", source, input_shapes=shapes)})


def _made_up(family: str, size: str, fused: bool) -> Callable[[int], Entry]:
    fused &= family not in ("dmonitoring", "network")
    return lambda seed: {"onnx": {"synthetic": family, "size": size, "seed": seed}, "fused": fused}


def _copies(bench: Bench, component: str, source: Path, **more: Any) -> Callable[[int], Entry]:
    """A file's hash seeds its samples, so a copy with another description gets others. Its drive stays the same."""

    def entry(seed: int) -> Entry:
        model, path = onnx.load(source), bench.folder / f"{source.stem}.{seed}.onnx"
        model.doc_string = f"seed {seed}"
        onnx.save(model, path)
        return {"onnx": {component: str(path)}, **more}

    return entry


def _targets(bench: Bench) -> dict[str, Entry]:
    if bench.target == "cpu":
        return {"optimized": {"extends": "cpu", "optimize": True}, "stock": {"extends": "cpu", "optimize": False}}
    away = bench.target == "qcom" and not os.path.exists("/dev/kgsl-3d0")
    return {f"{bench.target}-cross" if away else f"{bench.target}-native": {"extends": bench.target, "cross": away}}


def sweep(bench: Bench, models: Seeded, seeds: Iterable[int] | None = None) -> None:
    """All seeds are one build, which uses every core. A camera gives each model its drive too."""
    seeds = list(range(bench.seeds or (1 if bench.quick else _SEEDS)) if seeds is None else seeds)
    rows, alarms, cameras = [], list[str](), [] if bench.quick else [trained.CAMERA]
    for target in _targets(bench):
        names = [name for name in models if bench.wants(f"{name} {target}")]
        entries = {f"{name}.{seed}": models[name](seed) for seed in seeds for name in names}
        if not entries:
            continue
        project = bench.project("sweep", cameras=cameras, targets=_targets(bench), models=entries)
        bench.say(f"{len(entries)} models for {target}")
        with contextlib.suppress(ModuleFailed):  # the receipts tell which
            bench.kiln(project, f"target={target}", "--continue", "validate")
        paths, shares, failed = (
            Paths(project, target),
            defaultdict[str, list[float]](list),
            defaultdict[str, list[str]](list),
        )
        for model in entries:
            shares[name := model.rpartition(".")[0]] += _shares(paths, model)
            failed[name] += [f"{model}, {step}: {cause}" for step, cause in failures(paths, model).items()]
        for name in names:
            used = f"{max(shares[name]):.0%}" if shares[name] else "none ran"
            rows.append([name, target, len(seeds), len(shares[name]), len(failed[name]), used])
            alarms += failed[name] or ([] if shares[name] else [f"nothing of {name} was validated for {target}"])
    bench.table(["Model", "Target", "Seeds", "Units passed", "Failed", "Most of a tolerance used"], rows)
    if alarms:
        raise KilnError("\n".join(["honest builds failed:", *alarms]))


def _shares(paths: Paths, model: str) -> Iterator[float]:
    for unit in (*{name for family in FAMILIES.values() for name in family}, "step"):
        if (record := paths.build(model).record(unit, "measurements", Measurements)).path.exists():
            yield max(error.share for error in record.read().errors.values())
