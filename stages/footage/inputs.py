"""Turns a recording's moments into the arguments of a model's `step`, as modeld does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.run.samples import Array
from stages.footage.feedback import Feedback
from stages.footage.moment import Conditions, Moment
from stages.footage.picture import Size
from stages.footage.recording import Recording

# The fields of Conditions that go into each input.
_MADE_OF = {
    "traffic_convention": {"right_hand_drive"},
    "lateral_control_params": {"speed", "lateral_delay"},
    "action_t": {"lateral_delay", "longitudinal_delay"},
    "calib": {"calibration"},
    "desire": {"desire"},
}


def views_of(wiring: Wiring) -> tuple[str, ...]:
    return ("road", "wide") if wiring.driving else ("driver",)


def logged_inputs(conditions: Conditions, desires: int = 8) -> dict[str, Sequence[float]]:
    """Returns every input that a model may take from the conditions."""
    return {
        "traffic_convention": (0, 1) if conditions.right_hand_drive else (1, 0),
        "lateral_control_params": (conditions.speed, conditions.lateral_delay),
        "action_t": conditions.action_times,
        "calib": conditions.calibration,
        "desire": [each == conditions.desire for each in range(desires)],
    }


class StepInputs:
    """The inputs that come from the model's own outputs are zero here, for a `Feedback` to fill."""

    def __init__(self, recording: Recording, wiring: Wiring, cameras: Sequence[Size]) -> None:
        self._recording, self._wiring, self._cameras, self._given = recording, wiring, cameras, wiring.given
        self._desires = wiring.inputs[wiring.desire].shape[-1] if wiring.desire else 8
        self._fed_back = Feedback(wiring).names
        self._camera: Size | None = None
        self._assumed: frozenset[str] | None = None

    def camera(self, moment: Moment) -> Size:
        """Returns the camera to load the model for. It is the same for every moment."""
        self._camera = self._camera or moment.shots[views_of(self._wiring)[0]].camera_among(self._cameras)
        return self._camera

    def frames(self, moment: Moment) -> list[Array]:
        """Returns each view's NV12 frame: the first arguments of `step`."""
        return [moment.shots[view].frame(self.camera(moment)) for view in views_of(self._wiring)]

    def matrices(self, moment: Moment) -> list[Array]:
        """Returns each view's warp matrix: the arguments after the frames."""
        camera, calibration, size = self.camera(moment), moment.conditions.calibration, self._wiring.model_size
        return [moment.shots[view].matrix(camera, view, calibration, size) for view in views_of(self._wiring)]

    def keywords(self, moment: Moment) -> dict[str, Any]:
        """Returns every keyword argument of `step`, with a driving model's one-hot `desire`."""
        known = logged_inputs(moment.conditions, self._desires)
        values: dict[str, Array] = {}
        for name, spec in self._given.items():
            fits = name in known and len(known[name]) == spec.size
            values[name] = np.asarray(known[name] if fits else np.zeros(spec.size), spec.dtype).reshape(spec.shape)
        if self._wiring.driving:
            values["desire"] = np.array(known["desire"], np.float32)
        if moment.assumed != self._assumed:
            self._say_what_is_assumed(moment, values)
        for name, numbers in self._recording.overrides.inputs.items():
            if name in values:  # one number fills the whole input
                values[name] = np.full(values[name].shape, numbers[0]) if len(numbers) == 1 else np.array(numbers)
        return values

    def _say_what_is_assumed(self, moment: Moment, values: Mapping[str, Array]) -> None:
        self._assumed, recording = moment.assumed, self._recording
        for name in ("lateral_delay", "longitudinal_delay"):  # the plan is read after these, whatever the inputs
            if self._wiring.driving and name in moment.assumed:
                recording.note(f"assuming a {name.replace('_', ' ')} of {getattr(moment.conditions, name):g} s")
        if self._wiring.driving and "speed" in moment.assumed:
            recording.note("no speed is known: deriving the curvature with each model's own estimate")
        if not self._wiring.driving and "right_hand_drive" in moment.assumed:
            recording.note("no log says where the driver sits: going by each model's own estimate")
        shown = [
            f"{name} {' '.join(f'{each:.3g}' for each in (value.flat if value.any() else [0]))}"
            for name, value in values.items()
            if name not in (*recording.overrides.inputs, *self._fed_back)
            and (name not in _MADE_OF or _MADE_OF[name] & moment.assumed)
        ]
        if shown:
            recording.note(f"assuming {', '.join(shown)}: set others with --input")
        if "calibration" in moment.assumed:
            angles = " ".join(f"{each:g}" for each in moment.conditions.calibration)
            recording.note(f"assuming a calibration of {angles}: set another with --calibration")
