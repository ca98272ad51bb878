"""reference:<model>:drive: runs the source files through a model's drive, with their state running freely.

The runs with rounding errors are free too. So a frame's noise floor holds all the error that has built up before it.
That can hide a fault, so a long leg's frames also get the floor of one frame alone, which holds given the same history.
"""

import itertools
import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modelkiln_runtime.check.route import Leg, Route
from modelkiln_runtime.format.families import FEATURES
from modelkiln_runtime.run.samples import Array
from stages.protocol.drive import DriveReference, Itinerary
from stages.protocol.footage import FOOTAGE
from stages.protocol.messages import Context
from stages.reference import expected
from stages.reference.expected import Arrays, Expectations, Expected
from stages.reference.fused import FusedModelReference
from stages.reference.history import History
from stages.reference.inputs import Sample
from stages.reference.legs import EXTRA, FIRST_LEG, LegRun, Planner, judged_frames
from stages.reference.network import Noise, Peak, Reference, Traits
from stages.reference.noise import Rounding
from stages.reference.tolerance import expect, expect_of_few

_LATE = 100
_RUNS, _SHAKEN_RUNS = 4, 32


def run(params: DriveReference, context: Context) -> None:
    model = FreeRun(params.itinerary)
    Route(model.legs).write(params.route.path)
    usual = [frame for leg, frame in model.judged if leg.name not in EXTRA]
    judged = _tightened(_expected(model, {leg.name for leg in model.legs} - {*EXTRA}), usual)
    judged += [each for name in EXTRA for each in _expected(model, {name})]
    expected.write(params.expected.path, Expectations(judged + SameHistory(model).expected(), [], [], []))


def _expected(model: "FreeRun", legs: Container[str]) -> list[Expected]:
    """What the judged frames of these legs must give. Their floors are pooled."""
    frames = [
        Sample(leg.label(frame), {"at": np.array(at)}, optional=leg.name in EXTRA)
        for at, (leg, frame) in enumerate(model.judged)
        if leg.name in legs
    ]
    return [replace(each, inputs={}) for each in expect(model, frames)] if frames else []


def _tightened(judged: list[Expected], numbers: Sequence[int]) -> list[Expected]:
    """Halves what a late frame is allowed beyond the early ones.

    The usual margin is for one frame's few roundings. What has built up is the sum of hundreds, which strays less from
    its floor, and a back end that always rounds one way would hide in that margin.
    """
    early = [each.allowed for each in judged[:FIRST_LEG]]

    def tighter(precision: str, name: str, bound: Array) -> Array:
        usual = np.max([each[precision][name] for each in early if precision in each], axis=0, initial=0)
        return np.asarray(np.minimum(bound, usual + bound / 2), np.float32)

    return [
        replace(each, allowed={p: {n: tighter(p, n, b) for n, b in own.items()} for p, own in each.allowed.items()})
        if number >= _LATE and not each.label.endswith(FOOTAGE)
        else each
        for each, number in zip(judged, numbers, strict=True)
    ]


@dataclass(frozen=True)
class _Start:
    """All that the exact run had as a frame began."""

    leg: Leg
    frame: int
    history: History
    inputs: Arrays


class FreeRun:
    """A reference model whose one input is the number of a judged frame. It drives once for each set of errors."""

    def __init__(self, itinerary: Itinerary) -> None:
        self.wiring = wiring = itinerary.wiring.read()
        self.references = {name: Reference(folder.path) for name, folder in itinerary.sources.items()}
        self.fused = FusedModelReference(wiring, self.references)
        self.starts: list[_Start] = []  # those of each leg's milestones, once the exact run has been made
        self.legs = list(Planner(self.fused, wiring).legs(itinerary)) if wiring.has_warp else []
        self.judged = [(leg, frame) for leg in self.legs for frame in judged_frames(leg)]
        self._runs: dict[tuple[Noise | None, int], list[tuple[Arrays, list[Peak]]]] = {}
        self._locks: dict[tuple[Noise | None, int], threading.Lock] = {}

    @property
    def traits(self) -> Traits:
        return self.fused.traits

    def __call__(self, inputs: Mapping[str, Array], added: Noise | None = None, draw: int = 0) -> Arrays:
        key = added, draw % (_SHAKEN_RUNS if added and added.shake else _RUNS)
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._runs:
                self._runs[key] = list(self._run(added and replace(added, peaks=[]), key[1]))
        outputs, peaks = self._runs[key][int(inputs["at"])]
        if added:
            added.peaks.extend(peaks)
        return outputs

    def _run(self, added: Noise | None, draw: int) -> Iterator[tuple[Arrays, list[Peak]]]:
        """Gives each judged frame the large values that were met since the last one."""
        peaks = added.peaks if added else []
        for _, outputs in self.drive(added, draw):
            yield (
                outputs,
                list({(peak.reference, peak.value): peak for peak in sorted(peaks, key=lambda p: p.size)}.values()),
            )
            peaks.clear()

    def drive(self, added: Noise | None = None, draw: int = 0) -> Iterator[tuple[Arrays, Arrays]]:
        """Yields all that the networks were given on each judged frame, and each one's main output."""
        draws = itertools.count(draw + _SHAKEN_RUNS, _SHAKEN_RUNS)  # no two frames of any run have the same errors
        for leg in self.legs:
            run, judged = LegRun(leg, self.fused, self.wiring), judged_frames(leg)
            for frame in range(leg.length):
                if frame in leg.milestones and leg.name not in EXTRA and added == Noise(Rounding.WATCHED):
                    self.starts.append(_Start(leg, frame, run.history.copy(), run.inputs(frame)))
                stepped = run.step(frame, added, next(draws))
                if frame in judged:
                    yield stepped


class SameHistory:
    """A reference model of single frames, each of which begins with the exact run's history.

    It leaves out short legs, in which errors do not build up, and a leg's first two frames, since the drive must see
    the second read what the first wrote.
    """

    def __init__(self, run: FreeRun) -> None:
        self._wiring, self._fused, self._references = run.wiring, run.fused, run.references.values()
        remembers = run.wiring.features or run.wiring.states
        self._starts = [each for each in run.starts if remembers and each.leg.length > FIRST_LEG and each.frame > 1]

    @property
    def traits(self) -> Traits:
        return self._fused.traits

    def __call__(self, inputs: Mapping[str, Array], added: Noise | None = None, draw: int = 0) -> Arrays:
        start = self._starts[int(inputs["at"])]
        outputs = self._fused.advance(start.history.copy(), start.inputs, added, draw)[1]
        return {name: outputs[name] for name in self._wiring.interfaces}

    def expected(self) -> list[Expected]:
        frames = [
            Sample(each.leg.same_history_label(each.frame), {"at": np.array(at)})
            for at, each in enumerate(self._starts)
        ]
        made = expect_of_few(self, frames) if frames else []
        return [replace(each, inputs=self._lent(start)) for each, start in zip(made, self._starts, strict=True)]

    def _lent(self, start: _Start) -> Arrays:
        """The part of the history that the networks computed, by each name under which a unit may take it.

        It is rounded to the file's types, as onnxruntime's inputs are. A unit may keep more digits.
        """
        fed = self._fused.advance(start.history.copy(), start.inputs)[0]
        taken = {name: value for each in self._references for name, value in each.as_declared(fed).items()}
        lent = {name: taken[name] for name in self._wiring.states if name != start.leg.shown}
        for queue in (each for each in self._wiring.queues if each.source == FEATURES):
            rows = start.history.queue(queue.feeds).astype(taken[queue.feeds].dtype)
            lent |= {queue.name: rows, queue.feeds: taken[queue.feeds]}
        return {name: value if value.dtype.kind in "biu" else value.astype(np.float32) for name, value in lent.items()}
