"""The drive: whatever ships, stepped through consecutive frames as its consumer steps it.

`validate` and `verify` both run it, and `diff` compares its outputs. Its state runs freely, as does the reference's.
The two drift apart, so a long leg's frames are also tried with the reference's history, and judged more closely.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..collector import no_collections
from ..errors import InputError, KilnError, WrongValues
from ..format.toolchain import Toolchain
from ..run import buffers, samples
from ..run.outputs import OutputParser, Parsed
from ..run.unit import Unit
from .consumers import Consumer, Moment, Shipped, main_outputs
from .meanings import check_parsing, check_warp_matrix
from .parity import Case, compare_cases
from .replay import check_inputs_arrive, check_replay, interrupted, pause
from .route import Leg, Route
from .watched import Arrays

SEGMENT = 1300  # frames: more than a minute's 1,200
_QUICK_S = 0.06
_REPEATED = 1  # the first frame that follows another
_PAST_THE_WRAP = 8
_SHORT_LAP = 13  # a turn of the drive's desires
_AFTER_A_RESET = 2  # frames that end every long drive, so that the consumer's own `reset` is tried
_LONG_LAP = 599  # a prime, so that a fault which comes every so many calls meets other frames in each lap
_STEADY = 300  # from this frame of a long lap on only the pictures change, as for most of a real drive

Load = Callable[[tuple[int, int]], Any]  # gives the release's model for a camera
Progress = Callable[[int, int, str], None]


@dataclass(frozen=True)
class Frame:
    """What one frame of a drive gave."""

    leg: Leg
    number: int
    outputs: Arrays  # by component
    parsed: Parsed | None
    seconds: float

    @property
    def label(self) -> str:
        return self.leg.label(self.number)


def drive(shipped: Shipped, route: Route, progress: Progress = lambda *_: None) -> list[tuple[Frame, Case]]:
    """Drives every leg, and returns the judged frames. Raises a KilnError if anything is wrong."""
    cases, judged = {case.label: case for case in route.cases}, []
    done, total = 0, sum(leg.length for leg in route.legs)
    for leg in route.legs:
        watched = {0, _REPEATED} | {number for number in range(leg.length) if leg.label(number) in cases}
        consumer = shipped.consumer(leg)
        lent = {at: case for at in watched if (case := cases.get(leg.same_history_label(at)))}
        for frame in _frames(consumer, leg, leg.length, watched, {_REPEATED}, lent):
            progress(done := done + 1, total, "frames")
            if frame.outputs and frame.label in cases:
                judged.append((frame, cases[frame.label]))
            if frame.outputs and frame.number in lent:
                judged.append((_with_lent_history(frame, consumer, shipped), lent[frame.number]))
    compare_cases(shipped.wiring.interfaces, (frame.outputs for frame, _ in judged), (case for _, case in judged))
    if shipped.manifest:  # a fork has its own code for these
        check_warp_matrix()
        parse = OutputParser(shipped.wiring.interfaces)  # for a model that has no warp, and so no `step`
        for frame, _ in judged:
            check_parsing(shipped.wiring.interfaces, frame.outputs, frame.parsed or parse(frame.outputs))
    return judged


def _with_lent_history(frame: Frame, consumer: Consumer, shipped: Shipped) -> Frame:
    """A network that takes no history keeps the output that it gave in the drive."""
    outputs = dict(frame.outputs)
    for name, unit in consumer.units.items():
        if unit.lent_results:
            outputs |= main_outputs(shipped.wiring, name, unit, unit.lent_results)
    return replace(frame, outputs=outputs, parsed=None)


def check_loaded(load: Load, frames: Iterable[Frame]) -> None:
    """The drive made its own model. The one that `load` gives must repeat its first frames, bit for bit."""
    stepped = enumerate(frame for frame in frames if frame.parsed is not None)
    opening = [frame for _, frame in itertools.takewhile(lambda each: each[0] == each[1].number, stepped)]
    if not opening:  # the runtime steps neither an export nor a model with no warp
        return
    model = load(opening[0].leg.camera)
    for frame in opening:
        moment = Moment.of(frame.leg, frame.number)
        if samples.digest(model.raw_step(*moment.frames, **moment.keywords)) != samples.digest(frame.outputs):
            raise KilnError(f"replay: on {frame.label}, the model that `load` gives has other outputs than its units")


def drive_long(shipped: Shipped, route: Route, is_emulated: bool, progress: Progress = lambda *_: None) -> int:
    """Drives every camera's units long, and returns the number of frames that the first camera's had."""
    totals: list[int] = []
    driven: set[str] = set()
    for leg in route.legs:
        new = [name for name in shipped.called(leg.camera) if name not in driven]
        driven.update(new)
        for name in new:
            check_inputs_arrive(name, shipped.units[name])
        if not totals or not all(shipped.units[name].signature.is_warp for name in new):
            totals.append(_drive_laps(shipped, leg, is_emulated, progress))
        elif new:  # the networks have had their laps
            check_replay(new[0], shipped.units[new[0]], totals[0])
    return totals[0]


def _drive_laps(shipped: Shipped, leg: Leg, is_emulated: bool, progress: Progress) -> int:
    """Every lap uses the same buffers, and every frame must repeat the first lap's, bit for bit.

    A fork drives the second lap, even of our own units, which shows a runtime that goes wrong in the same way each lap.
    If they are not to fill a segment, the first lap ends once all history has been replaced, and the second after a
    few frames.
    """
    leg = leg.steady_between(_STEADY, _LONG_LAP)
    consumer, wiring, tools = shipped.consumer(leg), shipped.wiring, next(iter(shipped.units.values())).toolchain
    shapes = [*(queue.spec.shape for queue in wiring.queues), *(wiring.inputs[name].shape for name in wiring.states)]
    replaced = min(max((max(shape[:2]) for shape in shapes), default=0) + _PAST_THE_WRAP, _LONG_LAP)
    first, seconds, total, ends = [], [], SEGMENT, {replaced - 1, _LONG_LAP - 1}
    for frame in _frames(consumer, leg, _LONG_LAP, ends.union(range(replaced - _PAST_THE_WRAP, replaced)), ends):
        progress(frame.number, replaced if frame.number < replaced else total, "frames")
        if not all(np.isfinite(output).all() for output in frame.outputs.values()):
            raise WrongValues(f"finite: with {frame.label}, an output is NaN or infinite")
        first.append(samples.digest(frame.outputs))
        seconds.append(frame.seconds)
        if len(first) == replaced and not _fills_a_segment(tools, is_emulated, statistics.median(seconds)):
            total = replaced + min(max(leg.length, _SHORT_LAP), replaced)
            break
    drivers = itertools.cycle([shipped.as_a_fork(consumer.units, leg), consumer])
    starts = range(len(first), total, len(first))
    laps = [(driver, start, min(len(first), total - start)) for start, driver in zip(starts, drivers, strict=False)]
    for driver, start, count in [*laps, (consumer, total, _AFTER_A_RESET)]:
        driver.reset()
        with interrupted(), no_collections():
            for frame in _frames(driver, leg, count, (), ()):
                progress(min(start + frame.number, total), total, "frames")
                if samples.digest(frame.outputs) != first[frame.number]:
                    raise KilnError(f"replay: after {start + frame.number} frames, the same drive gives other outputs")
                if start + frame.number == len(first):  # the second lap's first frame
                    pause(tools.dev.fits_a_car and not is_emulated)
    return total


def _fills_a_segment(tools: Toolchain, is_emulated: bool, frame_s: float) -> bool:
    """An emulator has none of a device's counters. A slow device may rely on the probe's long replay, but not if it is
    a car's, nor if it has a cross-build, whose probe ran elsewhere.
    """
    return not is_emulated and (frame_s <= _QUICK_S or tools.cross or tools.dev.fits_a_car)


def _frames(
    consumer: Consumer,
    leg: Leg,
    count: int,
    watched: Container[int],
    repeated: Container[int],
    lent: Mapping[int, Case] = {},
) -> Iterator[Frame]:
    """On the `watched` frames, the pictures, queues and states are read back and must be exactly right.

    Those of them that are `repeated` are run again from a copy of their state, and as if the frame before was dropped.
    A frame that has a `lent` case is first tried with that case's history.
    """
    for unit in consumer.units.values() if leg.begins else ():
        unit.write({name: value for name, value in leg.begins.items() if name in unit.slots})
    for number in range(count):
        for unit in consumer.units.values():
            unit.is_strict, unit.repeats = number in watched, number in repeated
            unit.stays = not 0 < number < _STEADY  # so the next lap begins with a change to what has long stood still
            unit.lent_history = lent[number].arguments if number in lent else {}
        moment = Moment.of(leg, number)
        start = time.perf_counter()
        try:
            outputs = consumer.step(moment)
        except InputError as error:  # the runtime refuses outputs that are not finite
            raise WrongValues(f"finite: with {leg.label(number)}, {error}") from None
        seconds = time.perf_counter() - start
        seen = consumer.seen(moment) if number in watched else None
        if seen is not None and (wrong := int((seen.ravel() != moment.pictures.ravel()[: seen.size]).sum())):
            raise KilnError(f"warp: on {leg.label(number)}, {wrong} of {seen.size} bytes differ from NumPy's warp")
        yield Frame(leg, number, outputs, consumer.parsed, seconds)


def check_together(units: Mapping[str, Unit], digests: Mapping[str, str]) -> None:
    """Pickles from separate processes can silently share buffers once they are loaded into one."""
    for order in dict.fromkeys([tuple(units), tuple(units)[::-1]]):
        results = {}
        for name in order:
            units[name].write(samples.sample(units[name].signature))
            results[name] = units[name].call()
        for name, tensors in results.items():  # results are read last, to catch one that another unit overwrote
            if samples.digest({output: buffers.read(tensor) for output, tensor in tensors.items()}) != digests[name]:
                others = ", ".join(other for other in units if other != name)
                raise KilnError(
                    f"together: {name} is right alone, but computes differently once loaded with {others}. "
                    "This tinygrad lets separate pickles share buffers: build with another commit of it"
                )
