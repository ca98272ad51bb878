"""Drives a step function frame by frame, beside onnxruntime fed by an independent history.

The unit runs on every frame, but onnxruntime only on a few, which keeps a full-size model affordable. Between those,
the history is given the unit's own features, and every queue must equal it exactly.
"""

from collections.abc import Mapping

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import HOST, PACKED, PREVIOUS, Argument
from modelkiln_runtime.run import buffers, samples
from modelkiln_runtime.run.samples import Array
from stages.process.channel import channel
from stages.reference.history import History
from stages.reference.network import Reference
from stages.validate.checks import UnitChecks
from stages.validate.parity import Tolerance, allowed_errors, compare

Outputs = dict[str, dict[str, Array]]  # by component, then by ONNX name
_LOUD = 4.0  # times the size of real features
_PAST_THE_WRAP = 8


class HistoryCheck:
    def __init__(
        self,
        checks: UnitChecks,
        wiring: Wiring,
        references: Mapping[str, Reference],
        tolerances: Mapping[str, Tolerance],
    ) -> None:
        self._checks, self._wiring, self._references, self._tolerances = checks, wiring, references, tolerances
        self._slots, self._random = checks.unit.slots, np.random.default_rng(0)
        shapes = {name: spec.shape for name, spec in wiring.inputs.items()}
        self._history = History(shapes, wiring.frame_skip, split="vision" in wiring.interfaces)
        self._features = slice(*wiring.features or (0, 0))
        held = [*(queue.name for queue in wiring.queues), *wiring.states]
        self._longest = max((max(self._slots[name].spec.shape[:2]) for name in held), default=1)
        for name in held:
            self._slots[name].clear()

    def from_rest(self) -> None:
        """Runs for longer than the longest queue, and compares at the start and around where each queue first fills."""
        frames = self._longest + _PAST_THE_WRAP
        checked = {0, self._wiring.frame_skip + 1, self._longest // 2, self._longest - 1, self._longest, frames - 1}
        pairs = []
        for frame in range(frames):
            channel.progress(frame, frames, "frames")
            inputs, actual = self._advance(read_states=frame in checked)
            if frame in checked:
                self._check_queues(frame)
                pairs.append((actual, self._expected(inputs)))
        self._compare(pairs)

    def with_a_loud_past(self) -> None:
        """Real features of nearby frames look alike, which hides a queue that is read a row off.

        So this fills queues and states with rows that differ strongly, and demands that the unit lie nearer to the true
        history than to one in which any series has slipped by a frame.
        """
        past = self._history.past
        scale = _LOUD * float(np.sqrt(np.mean(np.square(past["features"])))) if self._wiring.features else 0
        past["features"] = [self._random.normal(0, scale, row.shape).astype(np.float32) for row in past["features"]]
        states = {
            name: samples.plausible(name, self._checks.signature.arguments[name], self._random)
            for name in self._wiring.states
        }
        self._checks.unit.write(self._queues() | states)
        inputs, actual = self._advance(read_states=True)
        expected = self._expected(inputs)
        error = _distance(actual, expected)
        for queue in self._wiring.queues:
            for late in (-1, 1):
                slipped = self._expected(inputs, {str(self._history.series_of(queue.feeds)): late})
                if _distance(actual, slipped) < error / 2:
                    raise KilnError(
                        f"history: the model gets {queue.feeds} one frame too {'old' if late > 0 else 'new'}"
                    )
        self._compare([(actual, expected)], "with a loud past, ")

    def _advance(self, read_states: bool) -> tuple[dict[str, Array], Outputs]:
        """Runs the unit on a new frame. Returns what onnxruntime needs besides the history, and the unit's outputs."""
        wiring, signature, past = self._wiring, self._checks.signature, self._history.past
        warped = samples.plausible("warped", signature.arguments["warped"], self._random)
        parts = {
            name: samples.plausible(name, Argument((size,), "float32", HOST), self._random)
            for name, size in signature.packed.items()
        }
        if PREVIOUS in parts:
            parts[PREVIOUS] = past["features"][-1] if past["features"] else np.zeros_like(parts[PREVIOUS])
        inputs = {"new_img": warped} | {
            name: value.reshape(wiring.inputs[name].shape)
            for name, value in parts.items()
            if name != PREVIOUS and not self._history.series_of(name)
        }
        inputs |= self._states() if read_states else {}
        results = self._checks.run(
            {"warped": warped} | ({PACKED: np.concatenate(list(parts.values()))} if parts else {})
        )
        actual = {name: {wiring.interfaces[name].main_output: result} for name, result in results.items()}
        if read_states and wiring.states:
            actual["supercombo"] |= {wiring.states[name]: value for name, value in self._states().items()}
        past["road"].append(warped[0])
        past["wide"].append(warped[1])
        past["pulse"].append(parts.get(wiring.desire or "", np.zeros(0)))
        past["features"].append(next(iter(results.values())).reshape(-1)[self._features])
        return inputs, actual

    def _states(self) -> dict[str, Array]:
        return {name: buffers.read(self._slots[name].tensor) for name in self._wiring.states}

    def _expected(self, inputs: Mapping[str, Array], slip: Mapping[str, int] | None = None) -> Outputs:
        feed = {**inputs, **self._history.inputs(slip)}
        return {name: reference(feed) for name, reference in self._references.items()}

    def _queues(self) -> dict[str, Array]:
        """What the queues must hold now. Where the caller feeds the features back, the newest are not in them yet."""
        past = self._history.past["features"]
        held_by_caller = [past.pop()] if PREVIOUS in self._checks.signature.packed else []
        expected = {queue.name: self._history.queue(queue.feeds) for queue in self._wiring.queues}
        past += held_by_caller
        return expected

    def _check_queues(self, frame: int) -> None:
        for name, rows in self._queues().items():
            actual = buffers.read(self._slots[name].tensor)
            if actual.shape != rows.shape:
                raise KilnError(f"history: {name} is {actual.shape}, and the model's inputs call for {rows.shape}")
            if not np.array_equal(actual, rows):
                raise KilnError(
                    f"history: after frame {frame}, {name} does not hold the last {len(rows)} rows in order"
                )

    def _compare(self, pairs: list[tuple[Outputs, Outputs]], label: str = "") -> None:
        """The last pair is that of the unit's last run."""
        last, allowed = {}, {}
        for name, interface in self._wiring.interfaces.items():
            actual, expected = ([pair[side][name] for pair in pairs] for side in (0, 1))
            errors = compare(interface, actual, expected, self._tolerances[name], f"{label}{name}/")
            self._checks.errors |= {} if label else errors
            last[name] = expected[-1][interface.main_output]
            allowed[name] = allowed_errors(interface, expected, self._tolerances[name])[-1][interface.main_output]
        if label:  # one frame is enough where its past is loud
            self._checks.leave_for_the_device(last, allowed, max(each.rtol for each in self._tolerances.values()))


def _distance(actual: Outputs, expected: Outputs) -> float:
    differences = [
        output.astype(np.float64).reshape(-1) - expected[component][name].reshape(-1)
        for component, outputs in actual.items()
        for name, output in outputs.items()
    ]
    return float(np.linalg.norm(np.concatenate(differences)))
