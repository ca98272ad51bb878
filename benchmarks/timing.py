"""Times several ways to compute one step, in turns and in one process, and holds each against a reference."""

import json
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

Array = NDArray[Any]

_STEPS_IN_A_TURN = 3
_NUMPY_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(uint8)": "uint8"}


@dataclass(frozen=True)
class Variant:
    step: Callable[[], object]  # returns when the device is done; inputs and output stay on it
    output: Callable[[], Array]


def onnxruntime_variant(path: Path) -> tuple[dict[str, Array], Variant]:
    """Seeded inputs for a model, and onnxruntime on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    random, feed = np.random.default_rng(0), {}
    for value in session.get_inputs():
        dtype = _NUMPY_TYPES[value.type]
        feed[value.name] = (random.random(value.shape) * (256 if dtype == "uint8" else 1)).astype(dtype)
    return feed, Variant(lambda: session.run(None, feed), lambda: session.run(None, feed)[0])


def medians(steps: Mapping[str, Callable[[], object]], rounds: int, clock: Callable[[], float]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()  # brings its weights back into the caches
            for _ in range(_STEPS_IN_A_TURN):
                start = clock()
                step()
                times[name].append(clock() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def report(variants: Mapping[str, Variant], expected: Array, rounds: int, clock: Callable[[], float]) -> None:
    """Prints, as JSON, each variant's median seconds and its largest error."""
    seconds, figures = medians({name: variant.step for name, variant in variants.items()}, rounds, clock), {}
    for name, variant in variants.items():
        variant.step()
        error = np.abs(variant.output().astype(np.float64).reshape(expected.shape) - expected).max()
        figures[name] = (seconds[name], float(error))
    print(json.dumps(figures))
