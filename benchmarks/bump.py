"""What a new tinygrad costs: every model is compiled and validated again, and nothing that was compiled is of use."""

import os
import re
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.build_time import in_turn, show
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import host
from pipeline.matrix.processes import Run, run_module
from pipeline.plan.paths import Paths
from pipeline.registry.targets import BUILT_IN, env_of
from pipeline.target.launch import PASSED_THROUGH
from stages.protocol.machine import cores
from stages.protocol.synthetic import FAMILIES

_OLD, _NEW = "0.12.0", "0.13.0"
_ARCHITECTURES = ("split", "supercombo", "stateful", "supercombo_20hz")  # stock tinygrad cannot read multi_policy
_ADRENO = "a630,IMAGE_PITCH_ALIGNMENT=64"
_REPEATED = re.compile(r"^(?:built|restored) +((?:fetch|prepare|reference):\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Workload:
    label: str
    target: str
    task: str
    families: Sequence[str]


WORKLOADS = (
    Workload("of one architecture, released for `cpu`", "cpu", "release", _ARCHITECTURES[:1]),
    Workload("of four architectures, released for `cpu`", "cpu", "release", _ARCHITECTURES),
    Workload("of one architecture, validated for `qcom` with no device", "qcom", "validate", _ARCHITECTURES[:1]),
)


def bump(bench: Bench) -> None:
    count, jobs = (2, WORKLOADS[::2]) if bench.quick else (16, WORKLOADS)
    stock: dict[tuple[str, str], Run] = {}
    rows = [(f"{count} models {job.label}", *measure(bench, job, count, stock)) for job in jobs]
    show(bench, ["After the bump", "Stock recipe", "modelkiln", "Speed-up"], rows)
    print(
        "\nThe stock recipe only compiled the networks. It was timed on one model of each architecture, and that time "
        "counts for each of them. For `qcom` it ran on tinygrad's null device, with no compiler after the OpenCL."
    )


def measure(bench: Bench, job: Workload, count: int, stock: dict[tuple[str, str], Run]) -> tuple[Run, Run]:
    """The stock recipe's cost and ours. `stock` keeps the former, by target and family."""
    bench = replace(bench, target=job.target)
    old, new = (
        bench.data(f"{tree}/tinygrad/__init__.py", "MODELKILN_TEST_TINYGRADS").parents[1] for tree in (_OLD, _NEW)
    )
    families = {
        f"{family}-{seed}": (family, seed) for family in job.families for seed in range(count // len(job.families))
    }
    models = {name: _model(bench, *made) for name, made in families.items()}
    cameras: dict[str, list[str]] = {"cameras": []} if bench.quick else {}

    def project(tinygrad: Path) -> Path:
        targets = {job.target: {"tinygrad": str(tinygrad), "cross": job.target == "qcom"}}
        return bench.project("project", models=models, targets=targets, **cameras)

    bench.say(f"{count} models {job.label}")
    bench.kiln(project(old), "prepare", "reference", cache="before")  # what else it would build is of no use afterwards
    folder = project(new)
    for name, (family, _) in families.items():
        if (job.target, family) not in stock:
            sources = (Paths(folder, job.target).build(name).onnx(part).path for part in FAMILIES[family])
            stock[job.target, family] = in_turn(*(_stock(bench, source, "OPENCL", new) for source in sources))
    ours = bench.kiln(folder, job.task, cache="project/cache")
    if repeated := _REPEATED.findall(ours.output):
        raise KilnError(f"the bump repeated {', '.join(repeated)}")
    shutil.rmtree(folder)
    return in_turn(*(stock[job.target, family] for family, _ in families.values())), ours


def cross(bench: Bench) -> None:
    """Both sides use the installed tinygrad, and Mesa's compiler."""
    bench = replace(bench, target="qcom")
    folder = bench.project("project", models={"m": _model(bench, "split", 0)}, targets={"qcom": {"cross": True}})
    bench.kiln(folder, "fetch", cache="before")
    ours = bench.kiln(folder, "compile:m:vision")
    stock = _stock(bench, Paths(folder, "qcom").build("m").onnx("vision").path, "IR3")
    show(bench, ["Work", "Stock recipe", "modelkiln", "Speed-up"], [("Compile vision from empty caches", stock, ours)])
    print("\nThe stock recipe ran on tinygrad's null device, where no kernel runs and no weight is laid out.")


def _model(bench: Bench, family: str, seed: int) -> dict[str, object]:
    return {"onnx": {"synthetic": family, "seed": seed, "size": "small" if bench.quick else "full"}}


def _stock(bench: Bench, source: Path, adreno_renderer: str, tinygrad: Path | None = None) -> Run:
    env = {name: os.environ[name] for name in PASSED_THROUGH if name in os.environ} | env_of(BUILT_IN[bench.target])
    env |= {"CACHEDB": str(bench.folder / f"{uuid.uuid4().hex}.db"), "CC": host.write_clang_shim(bench.folder)}
    env |= {"PARALLEL": str(cores()), "OPENBLAS_NUM_THREADS": "1"}
    if bench.target == "qcom":
        env |= {"DEV": f"NULL:{adreno_renderer}:{_ADRENO}", "NULL_ALLOW_COPYOUT": "1"}
    recipe = "benchmarks.stock_without_device" if bench.target == "qcom" else "stages.tools.matrix.stock"
    command = [recipe, source / "model.onnx", bench.folder / "stock.pkl"]
    return run_module(command, bench.folder, env, tinygrad)
