"""Turns a recording's moments into the arguments of a model's `step`, as modeld does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.run.samples import Array
from stages.footage.cameras import Size
from stages.footage.moment import Moment
from stages.footage.recording import Recording


def views_of(wiring: Wiring) -> tuple[str, ...]:
    return ("road", "wide") if wiring.driving else ("driver",)


class StepInputs:
    """Each model needs its own, since a model's last curvature is fed back to it."""

    def __init__(self, recording: Recording, wiring: Wiring, cameras: Sequence[Size]) -> None:
        self._recording, self._wiring, self._cameras = recording, wiring, cameras

    def camera(self, moment: Moment) -> Size:
        """Returns the camera to load the model for. It is the same for every moment."""
        return moment.shots[views_of(self._wiring)[0]].camera_among(self._cameras)

    def frames(self, moment: Moment) -> list[Array]:
        """Returns each view's NV12 frame: the first arguments of `step`."""
        return [moment.shots[view].frame(self.camera(moment)) for view in views_of(self._wiring)]

    def matrices(self, moment: Moment) -> list[Array]:
        """Returns each view's warp matrix: the arguments after the frames."""
        camera, calibration, size = self.camera(moment), moment.conditions.calibration, self._wiring.model_size
        return [moment.shots[view].matrix(camera, view, calibration, size) for view in views_of(self._wiring)]

    def keywords(self, moment: Moment) -> dict[str, Any]:
        """Returns every keyword argument of `step`, with a driving model's one-hot `desire`."""
        known = {"traffic_convention": [1.0, 0.0], "calib": moment.conditions.calibration}
        given = {name: known.get(name, np.zeros(spec.shape, spec.dtype)) for name, spec in self._wiring.given.items()}
        return given | self._recording.overrides.inputs

    def feed_back(self, outputs: Mapping[str, Array]) -> None:
        """Takes the parsed outputs of each step."""
