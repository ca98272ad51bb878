"""`python -m benchmarks.frame_steps ROUNDS NAME CHECKOUT RELEASE ...`: times each under its checkout's runtime."""

import functools
import importlib.util
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln_runtime import nv12_layout, warp_matrix
from modelkiln_runtime.format.signature import WARP, Argument, Signature
from modelkiln_runtime.run import samples

CAMERA = (1928, 1208)
_BUFFERS = 8  # a camera server cycles through a few for each camera
_FRAMES_IN_A_TURN = 16
_CLOCK = time.thread_time if os.environ.get("DEV", "").startswith("CPU") else time.perf_counter
_DESIRES = np.eye(8, dtype=np.float32)


def report(models: Mapping[str, Any], to_device: Callable[[samples.Array], Any], rounds: int) -> None:
    """Prints, as JSON, each model's median seconds and its last plan, with frames on the device and on the host."""
    camera = Signature("network", {"frame": Argument((nv12_layout(*CAMERA).size,), "uint8", WARP)}, {})
    arrays = [samples.sample(camera, index)["frame"] for index in range(2 * _BUFFERS)]
    matrices = [warp_matrix(CAMERA, view, (0.01, 0.02, -0.01)) for view in ("road", "wide")]
    traffic = np.array([1, 0], np.float32)
    figures: dict[str, tuple[list[float], list[Any]]] = {name: ([], []) for name in models}
    for frames in (list(map(to_device, arrays)), arrays):
        times: dict[str, list[float]] = {name: [] for name in models}
        plans = {}
        for model in models.values():
            model.reset()
        for _ in range(rounds):
            for name, model in models.items():
                for index in range(_FRAMES_IN_A_TURN):
                    road, wide = frames[index % _BUFFERS], frames[_BUFFERS + index % _BUFFERS]
                    start = _CLOCK()
                    outputs = model.step(road, wide, *matrices, _DESIRES[index // 2], traffic_convention=traffic)
                    times[name].append(_CLOCK() - start)
                plans[name] = outputs["plan"].tolist()
        for name, (medians, last_plans) in figures.items():
            medians.append(statistics.median(times[name]))
            last_plans.append(plans[name])
    print(json.dumps(figures))


@functools.cache
def _runtime_of(checkout: str) -> Any:
    """The package gets a name of its own, as when an openpilot fork copies it."""
    name = f"runtime_{len(sys.modules)}"
    spec: Any = importlib.util.spec_from_file_location(name, Path(checkout, "modelkiln_runtime/__init__.py"))
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def main(rounds: str, *words: str) -> None:
    triples = zip(words[::3], words[1::3], words[2::3], strict=True)
    models = {name: _runtime_of(checkout).load(release, CAMERA) for name, checkout, release in triples}
    report(models, lambda array: Tensor(array).realize(), int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
