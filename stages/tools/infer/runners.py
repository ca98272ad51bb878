"""Steps a release through our runtime, or an export through the consumer that stands for its fork in validation."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from modelkiln_runtime.check.consumers import Moment, Shipped
from modelkiln_runtime.check.route import Leg
from modelkiln_runtime.format import export_manifest
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.manifest import bundled_name
from modelkiln_runtime.loading import checked_units, load
from modelkiln_runtime.run import arguments
from modelkiln_runtime.run.models import DrivingModel, MonitoringModel
from modelkiln_runtime.run.samples import Array
from stages.protocol.subject import Subject
from stages.tools.infer.step import Step, Warps


class Runner(Protocol):
    def step(self, step: Step) -> dict[str, Array]:
        """Returns each component's main output."""

    def seen(self, step: Step) -> Array:
        """Returns the warped pictures of the step that has just run."""


def runner(subject: Subject, camera: tuple[int, int]) -> Runner:
    return _Export(subject, subject.export, camera) if subject.export else _Release(subject, camera)


class _Release:
    def __init__(self, subject: Subject, camera: tuple[int, int]) -> None:
        model = load(subject.path, camera)
        assert isinstance(model, DrivingModel | MonitoringModel)
        self._step: Callable[..., dict[str, Array]] = model.raw_step
        self._warp: Callable[..., Array] = model.warp

    def step(self, step: Step) -> dict[str, Array]:
        return self._step(*step.frames, *step.matrices, **step.keywords)

    def seen(self, step: Step) -> Array:
        return self._warp(*step.frames, *step.matrices)


class _Export:
    def __init__(self, subject: Subject, export: str, camera: tuple[int, int]) -> None:
        names = {bundled_name(export, name): name for name in subject.manifest.exports[export].units}
        with export_manifest.opened(subject.path) as release:
            # A pass on the device is recorded only in a release, so an export alone can have none.
            units = checked_units(release, names, allow_unverified=export_manifest.is_one(subject.path))
        shipped = Shipped({names[name]: unit for name, unit in units.items()}, subject.wiring)
        self._consumer = shipped.consumer(Leg("the footage", camera, 0, np.empty(0), np.empty(0)))
        for unit in self._consumer.units.values():
            unit.is_strict = False  # validation has checked its history, which takes long
        self._has_warp = any("frame" in unit.signature.arguments for unit in self._consumer.units.values())
        self._wiring, self._warps = subject.wiring, Warps(subject.picture_shape)
        self._blank = np.zeros((2, *subject.picture_shape), np.uint8)

    def step(self, step: Step) -> dict[str, Array]:
        wiring, given, desire = self._wiring, dict(step.keywords), None
        wanted = given.pop("desire", None) if wiring.driving else None
        if wiring.desire:
            desire = np.zeros(wiring.inputs[wiring.desire].shape[-1], np.float32)
            if wanted is not None:
                desire[:] = arguments.array_of("desire", wanted, TensorSpec(desire.shape, "float32"))
        pictures = self._blank if self._has_warp else self.seen(step)
        given = arguments.checked(given, wiring.given, ())
        return self._consumer.step(Moment(step.frames, np.array(step.matrices), desire, given, pictures))

    def seen(self, step: Step) -> Array:
        """Not every export shows its pictures, so these are NumPy's, to which validation held them."""
        return self._warps.pictures(step)
