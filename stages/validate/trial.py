"""The checks that every unit gets, and the record of what was checked."""

import statistics
import time
from collections.abc import Mapping

import numpy as np
from tinygrad import GlobalCounters

from modelkiln_runtime import buffers, fitness, host, records, samples
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.manifest import Checks
from modelkiln_runtime.samples import Array
from stages.capture_record import load_unit
from stages.channel import channel
from stages.device import open_toolchain
from stages.internals import basics
from stages.reports import Measurements, Report, SliceError
from stages.request import Request

_TIMED_RUNS, _TIMED_RUNS_FOR_A_LIMIT = 3, 15


class Trial:
    """A check that fails raises, so a unit has a report only if it passed them all."""

    def __init__(self, request: Request) -> None:
        open_toolchain(request)
        self._request = request
        try:
            self.unit, self._capture = load_unit(request.inputs["artifact"], request.inputs["capture"], request.tools)
        except Exception as error:
            raise KilnError(f"load: the artifact does not load ({fitness.first_line(error)})") from error
        self.signature = self.unit.signature
        self.passed: list[str] = []
        self.not_made: dict[str, str] = {}
        self.errors: dict[str, SliceError] = {}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.checked(self.unit.run(inputs))

    def checked(self, outputs: dict[str, Array]) -> dict[str, Array]:
        for name, spec in self.signature.outputs.items():
            output = outputs[name]
            if (output.shape, output.dtype.name) != (spec.shape, spec.dtype):
                raise KilnError(f"shape: {name} is {output.dtype} {output.shape}, not {spec.dtype} {spec.shape}")
            if count := output.size - np.isfinite(output).sum():
                raise KilnError(f"finite: {count} values of {name} are NaN or infinite")
        return outputs

    def check_replay(self) -> None:
        first, other, again = (samples.digest(self.run(samples.sample(self.signature, index))) for index in (0, 2, 0))
        if other == first:
            raise KilnError("varies: another input gave the same output, so the unit ignores its inputs")
        if not first == again == self._capture.digest:
            raise KilnError(
                "replay: the loaded unit does not repeat, bit for bit, the output that it gave when compiled"
            )
        self.passed += ["shape", "finite", "replay", "varies"]

    def finish(self) -> None:
        """Measures the unit, holds it to the model's limits and writes the report."""
        request, limits = self._request, self._request.params.get("limits", {})
        kernels = basics.count_kernels(self.unit.jit)
        if "kernels" in limits:
            if kernels is None:
                raise KilnError("kernels: they cannot be counted with this tinygrad, so remove `limits.kernels`")
            if kernels > limits["kernels"]:
                raise KilnError(f"kernels: it has {kernels}, and the model's limit is {limits['kernels']}")
            self.passed.append("kernels")
        GlobalCounters.reset()
        self._time_once()
        gflop = GlobalCounters.global_ops / 1e9
        with channel.alone():
            runs = _TIMED_RUNS_FOR_A_LIMIT if "step_ms" in limits else _TIMED_RUNS
            step_ms = statistics.median(self._time_once() for _ in range(runs))
        if "step_ms" in limits:
            if step_ms > limits["step_ms"]:
                raise KilnError(
                    f"step_ms: a step takes {step_ms:.3g} ms, and the model's limit is {limits['step_ms']:g}"
                )
            self.passed.append("step_ms")
        checks = Checks(tuple(self.passed), self.not_made, f"{request.tools.device} ({request.tools.arch})")
        report = Report(request.digests, self.signature, self._capture.container, checks, kernels, round(gflop, 6))
        records.write(request.outputs["report"], report)
        size = request.inputs["artifact"].stat().st_size
        records.write(request.outputs["measurements"], Measurements(size, step_ms, host.cpu_name(), self.errors))

    def _time_once(self) -> float:
        start = time.perf_counter()
        for tensor in self.unit.call().values():
            buffers.read(tensor)  # which waits for the device
        return (time.perf_counter() - start) * 1e3
