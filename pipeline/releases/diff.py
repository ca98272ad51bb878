"""What differs between two releases of a model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from modelkiln_runtime.format.manifest import Manifest
from pipeline.releases.reader import ReleaseReader
from pipeline.state.receipts import changes

Pair = tuple[Any, Any]  # old, new


@dataclass(frozen=True)
class Movement:
    largest: float  # absolute difference
    relative: float | None  # the same, over the root mean square of the old values
    moved: int
    compared: int


@dataclass(frozen=True)
class UnitChange:
    identical: bool  # its whole output on the selftest's inputs, bit for bit
    kernels: Pair
    step_ms: Pair
    slices: dict[str, Movement]
    not_compared: str | None  # why there are no slices


@dataclass(frozen=True)
class Comparison:
    toolchain: dict[str, Pair]
    sources: dict[str, Pair]
    interface: dict[str, Pair]
    files: dict[str, Pair]  # the sizes of those whose content differs
    units: dict[str, UnitChange]  # those that both have
    removed: list[str]
    added: list[str]
    hosts: Pair  # the processors on which the steps were timed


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
    slices, not_compared = {}, None
    if list(before.signature.arguments.items()) != list(after.signature.arguments.items()):
        not_compared = "it takes other inputs"
    elif not all(name in release.measured and release.measured[name].outputs for release in (old, new)):
        not_compared = "a release lacks its measurements.json"
    else:
        earlier, later = dict(_slices(name, old)), dict(_slices(name, new))
        shared = [key for key, values in earlier.items() if values and len(values) == len(later.get(key, ()))]
        slices = {key: _movement(earlier[key], later[key]) for key in shared}
        not_compared = None if slices else "it gives other outputs"
    kernels, step_ms = (before.kernels, after.kernels), (old.step_ms(name), new.step_ms(name))
    return UnitChange(before.selftest == after.selftest, kernels, step_ms, slices, not_compared)


def _slices(unit: str, release: ReleaseReader) -> Iterator[tuple[str, list[float]]]:
    """By name, so that a slice which only changed its place is still compared with itself."""
    interfaces, component = release.manifest.interfaces, unit.rpartition(".")[2]  # an export's unit has a prefix
    for output, excerpt in release.measured[unit].outputs.items():
        if interface := interfaces.get(component):
            prefix, spans = "", interface.spans() if output == interface.main_output else {}
        else:  # the step unit names its outputs by component
            prefix, spans = f"{output}/", interfaces[output].spans() if output in interfaces else {}
        yield from ((prefix + name, excerpt.values(span)) for name, span in spans.items())
        if not spans:
            yield output, excerpt.values(slice(None))


def _movement(old: Sequence[float], new: Sequence[float]) -> Movement:
    distances = [abs(first - second) for first, second in zip(old, new, strict=True)]
    scale = math.hypot(*old) / math.sqrt(len(old))
    return Movement(max(distances), max(distances) / scale if scale else None, sum(map(bool, distances)), len(old))
