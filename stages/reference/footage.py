"""Fits decoded footage to a model: as a leg of its drive, and as samples that wake what the others leave off."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modelkiln_runtime.check.route import Leg
from modelkiln_runtime.run.samples import Array
from stages.protocol.footage import CARS_CURVATURE, FED_BACK, FOOTAGE, curvature_ages
from stages.reference.coverage import Watch
from stages.reference.inputs import Inputs, Sample, is_picture

_TRIED, _MOST_CHOSEN = 32, 8  # frames. Trying one costs one run, and a chosen one costs about ten.
_BOTH_VIEWS = ("warped", "new_img", "state_img_q")
_PAIR_STRIDE = 4  # the frames between the two pictures that a vision model takes
_HELD = 12  # frames for which a desire is held
_BASES = 7  # a frame takes its other inputs from one of the first samples


def fitted_leg(leg: Leg, examples: Mapping[str, Array], desires: Array | None, frame_skip: int) -> Leg:
    """Gives the leg the model's own inputs, in the form of `examples`: the recorded values, and otherwise zeros.

    A leg's inputs are fixed before it is driven, so the curvature that is fed back is the one that the car desired.
    Footage with no log holds each of `desires` in turn.
    """
    given = {}
    for name, rows in examples.items():
        recorded = leg.given.get(name, np.zeros((1, 1)))
        if name in FED_BACK:
            frames = np.arange(leg.length)[:, None] - np.array(curvature_ages(rows[0].size, frame_skip))
            recorded = np.append(0, leg.given[CARS_CURVATURE])[frames.clip(0)]
        given[name] = np.stack([np.resize(row, rows.shape[1:]) for row in recorded]).astype(rows.dtype)
    if desires is None or leg.desires is None:
        return replace(leg, given=given, desires=None if desires is None else np.repeat(desires, _HELD, axis=0))
    return replace(leg, given=given, desires=leg.desires @ np.eye(leg.desires.shape[1], desires.shape[1], dtype="f"))


@dataclass
class FootageSamples:
    scenes: Array  # (frames, views, *a picture's shape), as the warp gives them
    frames: tuple[int, ...] = ()
    watch: Watch | None = None  # if it is given, the frames are chosen with it

    def __call__(self, inputs: Inputs, drawn: Sequence[Sample]) -> list[Sample]:
        if self.watch and self._pictures(inputs, 0):
            self.frames = self._choose(self.watch, inputs, drawn)
        return [self._sample(inputs, drawn, frame) for frame in self.frames]

    def _choose(self, watch: Watch, inputs: Inputs, drawn: Sequence[Sample]) -> tuple[int, ...]:
        """Each next frame is the one that wakes the most. One is taken even if it wakes nothing."""
        tried = np.unique(np.linspace(0, len(self.scenes) - 1, _TRIED).astype(int)).tolist()
        usual = [each for each in drawn if not each.optional]
        wakes = watch.wakes([each.inputs for each in usual + [self._sample(inputs, drawn, x) for x in tried]])
        off, wakes, chosen = ~wakes[: len(usual)].any(0), wakes[len(usual) :], list[int]()
        while len(chosen) < _MOST_CHOSEN and ((gains := (wakes & off).sum(1)).any() or not chosen):
            chosen.append(tried[best := gains.argmax()])
            off &= ~wakes[best]
        return tuple(sorted(chosen))

    def _sample(self, inputs: Inputs, drawn: Sequence[Sample], frame: int) -> Sample:
        pictures = inputs.fitted(self._pictures(inputs, frame))
        return Sample(f"frame {frame} of {FOOTAGE}", drawn[frame % _BASES].inputs | pictures)

    def _pictures(self, inputs: Inputs, frame: int) -> dict[str, Array]:
        """An input that holds several pictures gets earlier frames too, and a queue only those."""
        pictures = {}
        for name, spec in inputs.arguments.items():
            views = self.scenes if name in _BOTH_VIEWS else self.scenes[:, -1:] if "big" in name else self.scenes[:, :1]
            if is_picture(name, spec) and spec.dtype == "uint8" and spec.size % views[0].size == 0:
                ages = np.arange(spec.size // views[0].size)[::-1]
                ages = ages + 1 if name.endswith("_q") else ages * _PAIR_STRIDE
                pictures[name] = views[np.maximum(frame - ages, 0)].swapaxes(0, 1)
        return pictures
