"""`python -m benchmarks.runtime_steps STEPS RELEASE...`: prints, as JSON, where the time of each model's step goes."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, TinyJit

from modelkiln_runtime import load, nv12_layout, warp_matrix
from modelkiln_runtime.fast.cuda import Stream

_CAMERA = (1928, 1208)
_BUFFERS = 8  # a camera server cycles through a few
_WARM_UP = 2 * _BUFFERS


class JitClock:
    """Adds up the time of every JIT call or CUDA graph, to the moment when the device has finished it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        for kind, method in ((type(TinyJit(print)), "__call__"), (Stream, "launch")):
            setattr(kind, method, self._timed(getattr(kind, method)))

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        device = Device[Device.DEFAULT]

        def timed(*arguments: Any, **named: Any) -> Any:
            device.synchronize()  # an upload that is still under way is the runtime's work
            start = time.perf_counter()
            result = call(*arguments, **named)
            device.synchronize()
            self.seconds += time.perf_counter() - start
            return result

        return timed


def measure(model: Any, frames: Sequence[Any], steps: int, clock: JitClock) -> Any:
    """Rows of the runtime's own seconds, and of the JITs'."""
    driving = model.family != "dmonitoring"
    matrices = [warp_matrix(_CAMERA, view) for view in (("road", "wide") if driving else ("driver",))]
    wired = ("img", "desire_pulse", "features_buffer", "state_")
    inputs = {
        name: np.zeros(8 if name == "desire" else shape, np.float32)
        for name, shape in (model.input_shapes | ({"desire": (8,)} if driving else {})).items()
        if not any(word in name for word in wired)
    }
    times = []
    for index in range(_WARM_UP + steps):
        chosen = [frames[(index + camera) % len(frames)] for camera in range(len(matrices))]
        clock.seconds, start = 0.0, time.perf_counter()
        model.step(*chosen, *matrices, **inputs)
        times.append((time.perf_counter() - start - clock.seconds, clock.seconds))
    return np.array(times[_WARM_UP:]).T


def main(steps: str, *releases: str) -> None:
    models, clock = [load(release, _CAMERA) for release in releases], JitClock()
    arrays = list(np.random.default_rng(0).integers(0, 256, (_BUFFERS, nv12_layout(*_CAMERA).size), dtype=np.uint8))
    tensors = [Tensor(array).realize() for array in arrays]
    rows = []
    for model in models:
        own, jits = measure(model, arrays, int(steps), clock)
        own_on_device, _ = measure(model, tensors, int(steps), clock)
        rows.append((model.name, np.median(own), np.quantile(own, 0.9), np.median(own_on_device), np.median(jits)))
    print(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
