"""What a new tinygrad costs: every model is compiled and validated again, and nothing that was compiled is of use."""

import os
import re
import uuid
from dataclasses import replace
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.build_time import in_turn, median, show
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import host
from pipeline.matrix.processes import Run, run_module
from pipeline.plan.paths import Paths
from pipeline.registry.targets import BUILT_IN, env_of
from stages.protocol.launch import PASSED_THROUGH
from stages.protocol.machine import cores

_OLD, _NEW = "0.12.0", "0.13.0"
_ADRENO = "a630,IMAGE_PITCH_ALIGNMENT=64"
_REPEATED = re.compile(r"^(?:built|restored) +((?:fetch|prepare|reference):\S+)", re.MULTILINE)
EXPORTED = {"exports_only": True, "exports": ["sunnypilot"], "behavior_version": "v11"}


def bump(bench: Bench) -> None:
    """The catalog is first released under the old tinygrad, so the bump also unpacks and replaces what is there."""
    count = bench.seeds or (2 if bench.quick else 16)
    old, new = (
        bench.data(f"{tree}/tinygrad/__init__.py", "MODELKILN_TEST_TINYGRADS").parents[1] for tree in (_OLD, _NEW)
    )
    models = {f"m{seed}": _model(bench, "split", seed) | EXPORTED for seed in range(count)}

    def project(tinygrad: Path) -> Path:
        targets = {bench.target: {"tinygrad": str(tinygrad), "cross": bench.target == "qcom"}}
        return bench.project("project", models=models, targets=targets)

    bench.say(f"releasing {count} models under {_OLD}")
    bench.kiln(project(old))
    bench.say(f"and again under {_NEW}")
    ours = bench.kiln(folder := project(new))
    if repeated := _REPEATED.findall(ours.output):
        raise KilnError(f"the bump repeated {', '.join(repeated)}")
    paths = Paths(folder, bench.target)
    vision = paths.build("m0").onnx("vision").path
    stock = median([_stock(bench, vision, "OPENCL", new) for _ in range(1 if bench.quick else 3)])
    rows = [(f"{count} split models, exported for sunnypilot", in_turn(*[stock] * count), ours)]
    show(bench, ["After the bump", "Stock recipe", "modelkiln", "Speed-up"], rows)
    frames = paths.build("m0").record("export_sunnypilot", "frames", int).read()
    print(
        f"\nThe stock recipe only compiled a vision network, and its time is {count} times its median. "
        f"modelkiln's includes a long drive of {frames} frames."
    )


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
