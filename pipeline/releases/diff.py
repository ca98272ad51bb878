"""What differs between two releases of a model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from modelkiln_runtime.format.manifest import Manifest
from modelkiln_runtime.format.quantities import Quantity, in_slice
from pipeline.releases.reader import ReleaseReader
from pipeline.releases.speed import NOISY, FrameChange, frame_changes
from pipeline.state.receipts import changes
from stages.protocol.validate import Answer, Excerpt

Pair = tuple[Any, Any]  # old, new
_LEAST_TOLERANCE = 1e-45  # a tolerance of 0 would give an infinite share, which JSON cannot hold


@dataclass(frozen=True)
class Movement:
    largest: float  # absolute difference
    relative: float | None  # the same, over the root mean square of the old values
    moved: int
    compared: int
    worst: str | None = None  # the value that moved most for its tolerance, in a driver's words and units
    share: float | None = None  # the part of that tolerance that it used, or None if no release recorded one


@dataclass(frozen=True)
class UnitChange:
    identical: bool  # whether its outputs are the same, bit for bit, for every input that both releases tried
    kernels: Pair
    step_ms: Pair
    slices: dict[str, Movement]
    not_compared: str | None  # why there are no slices
    problem: str | None  # why it fails `--check`


@dataclass(frozen=True)
class Comparison:
    toolchain: dict[str, Pair]
    sources: dict[str, Pair]
    interface: dict[str, Pair]
    files: dict[str, Pair]  # the sizes of the files whose content differs
    units: dict[str, UnitChange]  # the units that both releases have
    removed: list[str]
    added: list[str]
    hosts: Pair  # the processors on which the units were timed
    frames: list[FrameChange]

    @property
    def slower(self) -> list[str]:
        """The frames that fail `--check`."""
        return [f"{each.frame.name} is slower: {each.slower}" for each in self.frames if each.slower]

    @property
    def doubts(self) -> list[str]:
        advice = "a machine was too busy to tell. Build it again with `-a` while nothing else runs"
        doubtful = (each for each in self.frames if each.basis == NOISY and not each.slower)
        return [f"{each.frame.name} may be slower, but {advice}" for each in doubtful]

    @property
    def problems(self) -> list[str]:
        """The reasons why the outputs fail `--check`. What could not be judged does not pass."""
        if not self.units:
            return ["the two have no unit in common"]
        return [f"{name}: {unit.problem}" for name, unit in self.units.items() if unit.problem]


@dataclass(frozen=True)
class _Slice:
    """What a release recorded of one slice, by index within the slice."""

    values: dict[int, float]
    allowed: dict[int, float]
    quantity: Callable[[int], Quantity]


def compare(old: ReleaseReader, new: ReleaseReader) -> Comparison:
    before, after = old.manifest, new.manifest
    files = {}
    for name in before.files | after.files:
        entries = before.files.get(name), after.files.get(name)
        if entries[0] != entries[1]:
            files[name] = (entries[0] and entries[0].size, entries[1] and entries[1].size)
    earlier, later = before.every_unit(), after.every_unit()
    hosts = [next((each.host for each in release.measured.values()), None) for release in (old, new)]
    return Comparison(
        toolchain=_differing(_toolchain, before, after),
        sources=_differing(_sources, before, after),
        interface=_differing(_interface, before, after),
        files=files,
        units={name: _unit(name, old, new) for name in earlier if name in later},
        removed=[name for name in earlier if name not in later],
        added=[name for name in later if name not in earlier],
        hosts=(hosts[0], hosts[1]),
        frames=frame_changes(old, new),
    )


def _differing(part: Callable[[Manifest], dict[str, Any]], old: Manifest, new: Manifest) -> dict[str, Pair]:
    return {each.name: (each.old, each.new) for each in changes("", "", part(old), part(new))}


def _toolchain(manifest: Manifest) -> dict[str, Any]:
    return {"target": manifest.target, "tinygrad_commit": manifest.tinygrad_commit, **asdict(manifest.toolchain)}


def _sources(manifest: Manifest) -> dict[str, Any]:
    return {f"{name}/{file}": blob.sha256 for name, files in manifest.sources.items() for file, blob in files.items()}


def _interface(manifest: Manifest) -> dict[str, Any]:
    facts = {
        key: getattr(manifest, key) for key in ("family", "synthetic", "behavior_version", "frame_skip", "model_size")
    }
    facts["components"] = ", ".join(manifest.interfaces)
    for component, interface in manifest.interfaces.items():
        for side, specs in (("input", interface.inputs), ("output", interface.outputs)):
            facts |= {f"{component} {side} {name}": f"{spec.dtype} {spec.shape}" for name, spec in specs.items()}
        facts |= {f"{component} slice {name}": f"{span.start}:{span.stop}" for name, span in interface.spans().items()}
        facts[f"{component} checkpoint"] = interface.checkpoint
    return facts


def _unit(name: str, old: ReleaseReader, new: ReleaseReader) -> UnitChange:
    before, after = old.manifest.every_unit()[name], new.manifest.every_unit()[name]
    slices: dict[str, Movement] = {}
    not_compared = None
    if list(before.signature.arguments.items()) != list(after.signature.arguments.items()):
        not_compared = "it takes other inputs"
    elif not all(name in release.measured and release.measured[name].outputs for release in (old, new)):
        not_compared = "a release lacks its measurements.json"
    else:
        for answers in _common_answers(name, old, new):
            earlier, later = dict(_slices(name, old, answers[0])), dict(_slices(name, new, answers[1]))
            for key in (
                key for key in earlier if key in later and earlier[key].values.keys() & later[key].values.keys()
            ):
                slices[key[0]] = _joined(slices.get(key[0]), _movement(earlier[key], later[key]))
        not_compared = None if slices else "it gives other outputs"
    kernels, step_ms = (before.kernels, after.kernels), (old.step_ms(name), new.step_ms(name))
    identical = before.selftest == after.selftest and not any(move.moved for move in slices.values())
    # A warp has no tolerance: validation checks every pixel, and allows a difference only where two are equally near.
    is_exempt = identical or (after.signature.is_warp and before.signature == after.signature)
    problem = None if is_exempt else _problem(slices, not_compared)
    return UnitChange(identical, kernels, step_ms, slices, not_compared, problem)


def _common_answers(unit: str, old: ReleaseReader, new: ReleaseReader) -> list[tuple[Answer, Answer]]:
    """Pairs what both releases gave for the same inputs: samples, the frames of the drive, and the selftest's.

    A JIT with arguments of a fork's own has no tolerances for its selftest, so the other inputs speak for it.
    """
    before, after = old.measured[unit], new.measured[unit]
    pairs = [(answer, after.answers[inputs]) for inputs, answer in before.answers.items() if inputs in after.answers]
    if before.allowed or after.allowed or not pairs:
        pairs.append((Answer(before.outputs, before.allowed), Answer(after.outputs, after.allowed)))
    return pairs


def _joined(earlier: Movement | None, later: Movement) -> Movement:
    """Sums the counts of two inputs' movements, and keeps the worse of the rest. An unjudged move is the worst."""
    if earlier is None:
        return later
    worse = max(earlier, later, key=lambda move: (math.inf if move.share is None else move.share) if move.moved else -1)
    widest = max(earlier, later, key=lambda move: move.largest)
    moved, compared = earlier.moved + later.moved, earlier.compared + later.compared
    return Movement(widest.largest, widest.relative, moved, compared, worse.worst, worse.share)


def _problem(slices: dict[str, Movement], not_compared: str | None) -> str | None:
    if not_compared:
        return f"it cannot be judged, because {not_compared}"
    moves = [move for move in slices.values() if move.moved]
    if any(move.share is None for move in moves):
        return "its outputs moved, and neither release has tolerances for the same inputs: build both again"
    worst = max(moves, key=lambda move: move.share or 0, default=None)
    return worst.worst if worst and (worst.share or 0) > 1 else None


def _slices(unit: str, release: ReleaseReader, answer: Answer) -> Iterator[tuple[tuple[str, int], _Slice]]:
    """A slice's key is its name and width, so one that only changed its place is still compared with itself."""
    interfaces, component = release.manifest.interfaces, unit.rpartition(".")[2]  # an export's unit has a prefix
    own, specs = interfaces.get(component), release.manifest.every_unit()[unit].signature.outputs
    for output, excerpt in answer.outputs.items():
        if own and output in (own.main_output, component):
            prefix, spans = "", own.spans()
        else:  # the fused model and a drive name their outputs by component
            prefix, spans = f"{output}/", interfaces[output].spans() if output in interfaces else {}
        if not spans:
            prefix, spans = "", {output: slice(0, specs[output].size if output in specs else interfaces[output].width)}
        for name, span in spans.items():
            width, allowed = span.stop - span.start, _by_place(answer.allowed.get(output), span)
            yield (prefix + name, width), _Slice(_by_place(excerpt, span), allowed, partial(in_slice, name, width))


def _by_place(excerpt: Excerpt | None, span: slice) -> dict[int, float]:
    return dict(zip(count(-span.start % excerpt.stride, excerpt.stride), excerpt.values(span))) if excerpt else {}


def _distance(old: float, new: float) -> float:
    """A model may give NaN for the selftest's inputs, and two NaNs count as equal."""
    if math.isfinite(old) and math.isfinite(new):
        return abs(old - new)
    return 0 if repr(old) == repr(new) else math.inf


def _movement(old: _Slice, new: _Slice) -> Movement:
    """A value may move by the larger of its two tolerances, so that float16 can be held against float32."""
    distances = {at: _distance(value, new.values[at]) for at, value in old.values.items() if at in new.values}
    largest, scale = max(distances.values()), math.hypot(*old.values.values()) / math.sqrt(len(old.values))
    moved = [at for at, distance in distances.items() if distance]
    movement = Movement(largest, largest / scale if scale else None, len(moved), len(distances))
    if not moved:
        return movement
    if not (old.allowed or new.allowed):
        quantity = new.quantity(max(moved, key=distances.__getitem__))
        return replace(movement, worst=f"{quantity} moved by {quantity.amount(largest)}")
    allowed = {at: max(old.allowed.get(at, 0), new.allowed.get(at, 0)) for at in moved}
    shares = {at: distances[at] / max(allowed[at], _LEAST_TOLERANCE) for at in moved}
    quantity = new.quantity(at := max(moved, key=shares.__getitem__))
    worst = (
        f"{quantity} moved by {quantity.amount(distances[at])}, and validation allows {quantity.amount(allowed[at])}"
    )
    return replace(movement, worst=worst, share=shares[at])
