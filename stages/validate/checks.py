"""The checks that every unit gets, and the record of what was checked."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from tinygrad import GlobalCounters

from modelkiln_runtime.check.expected import Case, write
from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format.manifest import Checks
from modelkiln_runtime.run import buffers, host, samples
from modelkiln_runtime.run.samples import Array
from modelkiln_runtime.run.unit import Unit
from stages.backend import shims
from stages.backend.device import open_toolchain
from stages.compile.artifact import load_unit
from stages.process.channel import channel
from stages.protocol.messages import Context
from stages.protocol.validate import Excerpt, Measurements, Report, SliceError, V, Validate, Validation
from stages.validate.parity import allowed_in_place

_TIMED_RUNS, _TIMED_RUNS_FOR_A_LIMIT = 3, 15
_FURTHER_SAMPLES = range(3, 11)  # an output such as a class's number is often the same for two inputs
_LEFT_TO_THE_DEVICE = "it was cross-built: run `modelkiln verify` on the device"


@dataclass(frozen=True)
class Passed:
    report: Report
    measurements: Measurements

    def write(self, params: Validate[V]) -> None:
        params.report.write(self.report)
        params.measurements.write(self.measurements)


class UnitChecks:
    """A check that fails raises, so a unit has a report only if it passed them all."""

    def __init__(self, validation: Validation, context: Context, bundled: Unit | None = None) -> None:
        """`bundled` is the unit, where the artifact is an export's file that has been loaded already."""
        open_toolchain(context)
        self._validation, self._tools = validation, context.tools
        self._capture = validation.unit.capture.read()
        try:
            self.unit = bundled or load_unit(validation.unit, self._tools)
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
        if self._validation.for_the_device:
            self.unit.write({name: value for name, value in inputs.items() if name in self.unit.slots})
            self._last_arguments = self._arguments()
        return self._checked(self.unit.run(inputs))

    def _arguments(self) -> dict[str, Array]:
        return {name: buffers.read(slot.tensor) for name, slot in self.unit.slots.items()}

    def leave_for_the_device(self, expected: Mapping[str, Array], allowed: Mapping[str, Array], rtol: float) -> None:
        """Has the device of a cross-build repeat the last run. What that updated in place must agree too."""
        if not self._validation.for_the_device:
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

    def finish(self) -> Passed:
        """Measures the unit, and holds it to the model's limits."""
        validation, limits = self._validation, self._validation.limits
        kernels = shims.count_kernels(self.unit.jit)
        if limits.kernels:
            if kernels is None:
                raise KilnError("kernels: they cannot be counted with this tinygrad, so remove `limits.kernels`")
            if kernels > limits.kernels:
                raise KilnError(f"kernels: it has {kernels}, and the model's limit is {limits.kernels}")
            self.passed.append("kernels")
        GlobalCounters.reset()
        self.unit.median_ms(1)
        gflop = GlobalCounters.global_ops / 1e9
        tools, limit_ms = self._tools, limits.step_ms
        validated_on, step_ms = tools.hardware, None
        if tools.cross:
            self.not_made |= dict.fromkeys(("hardware", "step_ms"), _LEFT_TO_THE_DEVICE)
            validated_on = f"a host emulator, and never on {validated_on}"
        else:
            step_ms = self._time(limit_ms)
        if validation.for_the_device:
            write(validation.for_the_device.path, self._cases, limit_ms)
        checks, artifact = Checks(tuple(self.passed), self.not_made, validated_on), validation.unit.artifact
        sources = tuple(sha256 for folder in validation.onnx_folders for sha256 in folder.files.values())
        return Passed(
            Report(artifact.sha256, sources, self.signature, self._capture.container, checks, kernels, gflop),
            Measurements(artifact.path.stat().st_size, step_ms, host.cpu_name(), self.errors, self._excerpts),
        )

    def _time(self, limit_ms: float | None) -> float:
        with channel.alone():
            step_ms = self.unit.median_ms(_TIMED_RUNS_FOR_A_LIMIT if limit_ms else _TIMED_RUNS)
        if limit_ms:
            if step_ms > limit_ms:
                raise KilnError(f"step_ms: a step takes {step_ms:.3g} ms, and the model's limit is {limit_ms:g}")
            self.passed.append("step_ms")
        return step_ms
