"""The checks that every unit gets, and the record of what was checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln_runtime.check.expected import write
from modelkiln_runtime.check.parity import Case, Sliced
from modelkiln_runtime.check.watched import Watched
from modelkiln_runtime.comma import state as comma
from modelkiln_runtime.errors import KilnError, WrongValues, first_line
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.manifest import PARITY_OF, Checks
from modelkiln_runtime.format.quantities import SliceError, is_control
from modelkiln_runtime.format.times import Times
from modelkiln_runtime.run import host, samples
from modelkiln_runtime.run.samples import Array
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile import held_weights, host_code
from stages.compile.artifact import load_unit, open_device_for, with_used_memory
from stages.process.channel import channel
from stages.protocol.capabilities import Capability
from stages.protocol.footage import FOOTAGE
from stages.protocol.messages import Context
from stages.protocol.validate import Answer, Excerpt, Launch, Measurements, Report, V, Validate, Validation, with_times
from stages.reference.expected import Arrays, Expectations, Expected
from stages.validate import parity, timing
from stages.validate.parity import ParityTolerance

_ANSWERS = 4  # the samples whose outputs are kept for `diff`
_TOO_NOISY = "most of its values have a tolerance of over half their size"


@dataclass(frozen=True)
class Passed:
    report: Report
    measurements: Measurements

    def write(self, params: Validate[V]) -> None:
        params.report.write(self.report)
        params.measurements.write(self.measurements)


@dataclass(frozen=True)
class _Call:
    outputs: Arrays
    changed: Arrays  # the arguments that it updated in place


class UnitChecks:
    """Runs the checks on one unit. A failed check raises, so a unit gets a report only if it passed them all."""

    def __init__(
        self, validation: Validation, context: Context, bundled: Unit | None = None, wiring: Wiring | None = None
    ) -> None:
        """Loads the unit, unless it comes as `bundled`, already loaded from an export's file."""
        self._capabilities = open_device_for(context, [validation.unit])
        self._validation, self._tools = validation, context.tools
        self._capture = validation.unit.capture.read()
        try:
            self.unit = Watched(bundled or load_unit(validation.unit, self._tools), wiring)
        except Exception as error:
            raise KilnError(f"load: the artifact does not load ({first_line(error)})") from error
        if not bundled:
            held_weights.check(self.unit.jit, self._capture.weights)
        self.signature = self.unit.signature
        self.passed: list[str] = []
        self.not_made: dict[str, str] = {}
        self._errors: dict[str, SliceError] = {}
        self._excerpts: dict[str, Excerpt] = {}
        self._allowed: dict[str, Excerpt] = {}
        self._answers: dict[str, Answer] = {}
        self._overrides: dict[str, float] = {}
        self._sources: tuple[str, ...] = ()
        self._cases: list[Case] = []
        self._calls: dict[str, _Call] = {}  # by the hash of all the arguments

    def answer(self, inputs: Mapping[str, Array]) -> Arrays:
        """Needs every argument, and remembers the result, so that checks with equal inputs share a call."""
        return _finite(self._call(inputs).outputs)

    def _call(self, inputs: Mapping[str, Array]) -> _Call:
        given = {name: np.asarray(inputs[name], slot.spec.dtype) for name, slot in self.unit.slots.items()}
        if (key := samples.digest(given)) not in self._calls:
            outputs, after = self._shaped(inputs), self.unit.read(*given)
            changed = {name: value for name, value in after.items() if value.tobytes() != given[name].tobytes()}
            if spoilt := [name for name in changed if name not in self.unit.held]:
                raise KilnError(f"replay: a call changes its input {spoilt[0]}, which a caller may pass again")
            self._calls[key] = _Call(outputs, changed)
        return self._calls[key]

    def _shaped(self, inputs: Mapping[str, Array]) -> Arrays:
        with with_used_memory(self._tools, self._capabilities):
            outputs = self.unit.run(inputs)
        for name, spec in self.signature.outputs.items():
            output = outputs[name]
            if (output.shape, output.dtype.name) != (spec.shape, spec.dtype):
                raise KilnError(f"shape: {name} is {output.dtype} {output.shape}, not {spec.dtype} {spec.shape}")
        return outputs

    def check_replay(self, others: Sequence[Arrays]) -> None:
        """Checks that the unit repeats its selftest's output, and gives another for other inputs.

        That output need not be finite, since the selftest's inputs may lie outside the model's `input_ranges`.
        """
        selftest = samples.sample(self.signature)
        outputs = self._shaped(selftest)
        self._excerpts = {name: Excerpt.of(output) for name, output in outputs.items()}
        first = samples.digest(outputs)
        # An output such as a class's number is often the same for two inputs.
        if all(samples.digest(self._call(inputs).outputs) == first for inputs in others):
            raise KilnError(
                "varies: another input gave the same output, so the unit ignores its inputs. "
                "If the model is meant for other values, say so with `input_ranges`"
            )
        if first != self._capture.digest:
            raise KilnError(
                "replay: the loaded unit does not repeat, bit for bit, the output that it gave when compiled"
            )
        self.passed += ["shape", "finite", "replay", "varies"]

    def check_parity(self, sliced: Sliced, expectations: Expectations, tolerance: ParityTolerance) -> None:
        """Compares the unit with the reference, including the arguments that a call updates in place."""
        updated = [name for name in expectations.samples[0].outputs if name not in self.signature.outputs]

        def run(inputs: Arrays) -> Arrays:
            call = self._call(inputs)
            return call.outputs | {name: call.changed.get(name, inputs[name]) for name in updated}

        self._errors = parity.check(run, sliced, expectations, tolerance)
        names = parity.too_noisy(sliced, tolerance.judged(expectations.samples), tolerance)
        self.passed += ["responds"] if any(map(is_control, names)) else ["parity", "responds"]
        if names:
            self.not_made |= {PARITY_OF + name: _TOO_NOISY for name in names}
            channel.note(f"parity says little about {', '.join(names)}: {_TOO_NOISY}")
        self._sources, self._overrides = expectations.sources, tolerance.overrides
        for sample in tolerance.judged(expectations.selftest):
            allowed = tolerance.allowed(sample)
            self._allowed = {name: Excerpt.of(allowed[name].astype(np.float32)) for name in self.signature.outputs}
        for sample in tolerance.judged(expectations.samples)[:_ANSWERS]:
            answer = Answer.of(self._call(sample.inputs).outputs, tolerance.allowed(sample))
            self._answers[f"{sample.label} {samples.digest(sample.inputs):.16}"] = answer
        if self._validation.for_the_device:
            drawn = [
                each for each in expectations.samples if not each.label.endswith(FOOTAGE)
            ]  # footage may be private
            self._cases = [self._case(each, tolerance) for each in tolerance.judged(drawn)]

    def _case(self, sample: Expected, tolerance: ParityTolerance) -> Case:
        """Makes a sample for the device to check.

        An updated argument that the reference lacks is a queue, and must come out there exactly as it does here.
        """
        changed = self._call(sample.inputs).changed
        queues = {name: rows for name, rows in changed.items() if name not in sample.outputs}
        exact = {name: np.zeros(rows.shape, np.uint8) for name, rows in queues.items()}
        return Case(sample.inputs, sample.outputs | queues, tolerance.allowed(sample) | exact)

    def write_for_the_device(self) -> None:
        if file := self._validation.for_the_device:
            write(file.path, self._cases, self._validation.limits.step_ms, self._validation.limits.frame_ms)

    def finish(self) -> Passed:
        """Measures the unit, and checks the model's limits."""
        validation, limits = self._validation, self._validation.limits
        self.unit.is_strict = False
        host_code.check(self.unit.jit, self._tools)
        counted = timing.looking(Capability.KERNEL_COUNTS, self._capabilities, self._count)
        kernels, gflop, launches = counted or (None, None, [])
        if limits.kernels:
            if kernels is None:
                raise KilnError("kernels: they cannot be counted with this tinygrad, so remove `limits.kernels`")
            if kernels > limits.kernels:
                raise KilnError(f"kernels: it has {kernels}, and the model's limit is {limits.kernels}")
            self.passed.append("kernels")
        if self.unit.selftest() != self._capture.digest:
            raise KilnError("replay: after the other checks, the unit no longer gives its selftest's output")
        tools, step_ms, frames, kernel_ms = self._tools, None, dict[str, Times](), tuple[float, ...]()
        validated_on = tools.hardware
        if why := timing.why_untimed(tools):
            self.not_made |= dict.fromkeys(("hardware", "step_ms", *["frame_ms"] * bool(limits.frame_ms)), why)
            validated_on = f"a host emulator, and never on {validated_on}" if tools.cross else tools.compiler
            if not tools.cross:
                channel.note(f"validated on {validated_on}: a QCOM's own kernels need {'; '.join(tools.device_needs)}")
        elif limits.step_ms or limits.is_a_frame:  # or else the long drive takes its times, once for an architecture
            self._record("step_ms", limits.step_ms, step_ms := timing.step_ms(self.unit, limits.step_ms))
            if limits.is_a_frame:
                self._record("frame_ms", limits.frame_ms, frames := timing.lone_frames(self.unit, limits))
                kernel_ms = timing.kernel_ms(self.unit, self._capabilities)
        self.write_for_the_device()
        checks = Checks(tuple(self.passed), self.not_made, validated_on, self._overrides, self._capture.basics)
        artifact = validation.unit.artifact
        size, compared = artifact.path.stat().st_size, (self._errors, self._excerpts, self._allowed, self._answers)
        return Passed(
            Report(artifact.sha256, self._sources, self.signature, self._capture.container, checks, kernels, gflop),
            Measurements(size, step_ms, host.cpu_name(), *compared, with_times(launches, kernel_ms), frames),
        )

    def _count(self) -> tuple[int, float, list[Launch]]:
        """The kernels and the GFLOP of one call, and its launches."""
        jit, before = self.unit.jit, capabilities.count_operations()
        self.unit.call()
        gflop = (capabilities.count_operations() - before) / 1e9
        return capabilities.count_kernels(jit), gflop, capabilities.list_launches(jit)

    def _record(self, check: str, limit_ms: float | None, measured: object) -> None:
        if limit_ms and measured:
            self.passed.append(check)
        elif limit_ms:
            self.not_made[check] = comma.SLOW_CORES


def _finite(outputs: Arrays) -> Arrays:
    for name, output in outputs.items():
        if count := output.size - np.isfinite(output).sum():
            raise WrongValues(f"finite: {count} values of {name} are NaN or infinite")
    return outputs
