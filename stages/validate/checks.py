"""The checks that every unit gets, and the record of what was checked."""

from collections.abc import Mapping

import numpy as np
from tinygrad import GlobalCounters

from modelkiln_runtime.check.expected import Case, write
from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format import records
from modelkiln_runtime.format.manifest import Checks
from modelkiln_runtime.run import buffers, host, samples
from modelkiln_runtime.run.samples import Array
from modelkiln_runtime.run.unit import Unit
from stages.backend import shims
from stages.backend.device import open_toolchain
from stages.compile.artifact import Capture, load_unit
from stages.process.channel import channel
from stages.protocol.request import Request
from stages.protocol.validate import Excerpt, Measurements, Report, SliceError
from stages.validate.parity import allowed_in_place

_TIMED_RUNS, _TIMED_RUNS_FOR_A_LIMIT = 3, 15
_FURTHER_SAMPLES = range(3, 11)  # an output such as a class's number is often the same for two inputs
_LEFT_TO_THE_DEVICE = "it was cross-built: run `modelkiln verify` on the device"


class UnitChecks:
    """A check that fails raises, so a unit has a report only if it passed them all."""

    def __init__(self, request: Request, bundled: Unit | None = None) -> None:
        """`bundled` is the unit, where the artifact is an export's file that has been loaded already."""
        open_toolchain(request)
        self._request = request
        self._capture = records.read(Capture, request.inputs["capture"])
        try:
            self.unit = bundled or load_unit(request.inputs["artifact"], request.inputs["capture"], request.tools)[0]
        except Exception as error:
            raise KilnError(f"load: the artifact does not load ({first_line(error)})") from error
        self.signature = self.unit.signature
        self.passed: list[str] = []
        self.not_made: dict[str, str] = {}
        self.errors: dict[str, SliceError] = {}
        self._excerpts: dict[str, Excerpt] = {}
        self._cases: list[Case] = []
        self._last_arguments: dict[str, Array] = {}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if "reference" in self._request.outputs:
            self.unit.write({name: value for name, value in inputs.items() if name in self.unit.slots})
            self._last_arguments = self._arguments()
        return self._checked(self.unit.run(inputs))

    def _arguments(self) -> dict[str, Array]:
        return {name: buffers.read(slot.tensor) for name, slot in self.unit.slots.items()}

    def leave_for_the_device(self, expected: Mapping[str, Array], allowed: Mapping[str, Array], rtol: float) -> None:
        """Has the device of a cross-build repeat the last run. What that updated in place must agree too."""
        if "reference" not in self._request.outputs:
            return
        before = self._last_arguments
        updated = {name: array for name, array in self._arguments().items() if not np.array_equal(array, before[name])}
        slack = {name: allowed_in_place(array, rtol) for name, array in updated.items()}
        self._cases.append(Case(before, {**expected, **updated}, {**allowed, **slack}))

    def _checked(self, outputs: dict[str, Array]) -> dict[str, Array]:
        for name, spec in self.signature.outputs.items():
            output = outputs[name]
            if (output.shape, output.dtype.name) != (spec.shape, spec.dtype):
                raise KilnError(f"shape: {name} is {output.dtype} {output.shape}, not {spec.dtype} {spec.shape}")
            if count := output.size - np.isfinite(output).sum():
                raise KilnError(f"finite: {count} values of {name} are NaN or infinite")
        return outputs

    def check_replay(self) -> None:
        runs = [self.run(samples.sample(self.signature, index)) for index in (0, 2, 0)]
        first, other, again = map(samples.digest, runs)
        self._excerpts = {name: Excerpt.of(output) for name, output in runs[0].items()}
        further = (samples.digest(self.run(samples.sample(self.signature, index))) for index in _FURTHER_SAMPLES)
        if other == first and all(digest == first for digest in further):
            raise KilnError("varies: another input gave the same output, so the unit ignores its inputs")
        if not first == again == self._capture.digest:
            raise KilnError(
                "replay: the loaded unit does not repeat, bit for bit, the output that it gave when compiled"
            )
        self.passed += ["shape", "finite", "replay", "varies"]

    def finish(self) -> None:
        """Measures the unit, holds it to the model's limits and writes the report."""
        request, limits = self._request, self._request.params.get("limits", {})
        kernels = shims.count_kernels(self.unit.jit)
        if "kernels" in limits:
            if kernels is None:
                raise KilnError("kernels: they cannot be counted with this tinygrad, so remove `limits.kernels`")
            if kernels > limits["kernels"]:
                raise KilnError(f"kernels: it has {kernels}, and the model's limit is {limits['kernels']}")
            self.passed.append("kernels")
        GlobalCounters.reset()
        self.unit.median_ms(1)
        gflop = GlobalCounters.global_ops / 1e9
        tools, limit_ms = request.tools, limits.get("step_ms")
        validated_on, step_ms = tools.hardware, None
        if tools.cross:
            self.not_made |= dict.fromkeys(("hardware", "step_ms"), _LEFT_TO_THE_DEVICE)
            validated_on = f"a host emulator, and never on {validated_on}"
        else:
            step_ms = self._time(limit_ms)
        if "reference" in request.outputs:
            write(request.outputs["reference"], self._cases, limit_ms)
        checks = Checks(tuple(self.passed), self.not_made, validated_on)
        report = Report(request.digests, self.signature, self._capture.container, checks, kernels, gflop)
        records.write(request.outputs["report"], report)
        size = request.inputs["artifact"].stat().st_size
        measurements = Measurements(size, step_ms, host.cpu_name(), self.errors, self._excerpts)
        records.write(request.outputs["measurements"], measurements)

    def _time(self, limit_ms: float | None) -> float:
        with channel.alone():
            step_ms = self.unit.median_ms(_TIMED_RUNS_FOR_A_LIMIT if limit_ms else _TIMED_RUNS)
        if limit_ms:
            if step_ms > limit_ms:
                raise KilnError(f"step_ms: a step takes {step_ms:.3g} ms, and the model's limit is {limit_ms:g}")
            self.passed.append("step_ms")
        return step_ms
