"""Whether a release's frames became slower: by their times where one device ran both releases, or else by counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from modelkiln_runtime.format.manifest import Frame, Manifest
from modelkiln_runtime.format.times import SLOWER, Times
from modelkiln_runtime.format.toolchain import Toolchain
from pipeline.releases.reader import ReleaseReader, weights_of
from pipeline.text import milliseconds, size
from stages.protocol.validate import Launch, by_kernel, summed

NOISY = "judged by counts, since noise may explain the times"
_COUNTS = {
    "launches": "kernels",
    "operations": "arithmetic",
    "bytes_moved": "bytes moved",
    "gated_reads": "gated texture reads",
}
_NAMED = 3  # kernels
_FAR_SLOWER = 2  # a release from before frames were timed has only a few calls' times, with unknown noise


@dataclass(frozen=True)
class FrameChange:
    frame: Frame
    times: tuple[Times | None, Times | None]  # old, new
    basis: str  # what it was judged by, or why it was not
    slower: str | None  # why it fails `--check`


def frame_changes(old: ReleaseReader, new: ReleaseReader) -> list[FrameChange]:
    earlier = {frame.name: frame for frame in old.manifest.frames()}
    return [
        FrameChange(frame, (old.times(before), new.times(frame)), *_judge(old, before, new, frame))
        for frame in new.manifest.frames()
        if (before := earlier.get(frame.name))
    ]


def _judge(old: ReleaseReader, before: Frame, new: ReleaseReader, after: Frame) -> tuple[str, str | None]:
    if weights_of(old.manifest) != weights_of(new.manifest):
        return "not judged, since the weights differ", None
    if not _is_same_device(old.manifest.toolchain, new.manifest.toolchain):
        return "not judged, since the devices differ", None
    if _all_that_runs(old.manifest, before) == _all_that_runs(new.manifest, after):
        return "the same files and toolchain", None
    launches, then, now = (old.launches(before), new.launches(after)), old.times(before), new.times(after)
    counted = "; ".join(_grown_counts(_totals(old, before), _totals(new, after), *launches)) or None
    if not then or not now or then.host != now.host:
        return "judged by counts", counted or (None if then else _far_slower(old, before, new, after))
    if slowdown := now.slowdown(then):
        old_ms, new_ms, _ = slowdown
        least = min(old_ms, then.fastest_ms) * (new_ms / old_ms - 1) / 20  # kernels are timed at their fastest
        kernels = _grown_kernels("ms", *launches, least=least)
        return "judged by time", f"{_change(*slowdown)}, or {new_ms / old_ms - 1:.0%} more{kernels}"
    if now.busy and then.busy and now.busy.typical_ms <= then.busy.typical_ms * SLOWER:
        return "judged by time", None
    # Noise in the old time can hide a slower frame as well.
    if (now.busy and then.busy) or now.fastest_ms > (then.fastest_ms - then.noise_ms) * SLOWER:
        return NOISY, counted and f"{_change(then.fastest_ms, now.fastest_ms, 'at its fastest')}, and {counted}"
    return "judged by time", None


def _change(old_ms: float, new_ms: float, kind: str) -> str:
    return f"{milliseconds(old_ms)} \u2192 {milliseconds(new_ms)} {kind}"


def _is_same_device(old: Toolchain, new: Toolchain) -> bool:
    """Each tinygrad spells the rest of an architecture in its own way, and old ones give just the device's name."""
    known = {each.arch.partition(",")[0] for each in (old, new)} - {old.device}
    return old.device == new.device and len(known) < 2


def _all_that_runs(manifest: Manifest, frame: Frame) -> object:
    units = manifest.every_unit()
    return manifest.toolchain, [manifest.files[units[name].file].sha256 for name in frame.units]


def _totals(release: ReleaseReader, frame: Frame) -> Launch:
    """An older release has only the counts in its manifest."""
    if launches := release.launches(frame):
        return summed("", launches)
    entries = [release.manifest.every_unit()[name] for name in frame.units]
    known = (Launch("", round((each.gflop or 0) * 1e9) or None, launches=each.kernels or 0) for each in entries)
    return summed("", known) if all(each.kernels for each in entries) else Launch("", launches=0)


def _grown_counts(then: Launch, now: Launch, old: Sequence[Launch], new: Sequence[Launch]) -> Iterator[str]:
    for figure, title in _COUNTS.items() if then.launches else ():
        before, after = getattr(then, figure), getattr(now, figure)
        if before is not None and after is not None and after > before * SLOWER:
            kernels = _grown_kernels(figure, old, new, least=(after - before) / 20) if figure != "launches" else ""
            yield f"its {title} went from {_shown(figure, before)} to {_shown(figure, after)}{kernels}"


def _far_slower(old: ReleaseReader, before: Frame, new: ReleaseReader, after: Frame) -> str | None:
    """Noise only adds time. So kernels that take far longer at their fastest than whole calls did are slower."""
    calls, kernels = [old.step_ms(name) for name in before.units], summed("", new.launches(after)).ms
    if None in calls or not kernels or old.measured[before.units[0]].host != new.measured[after.units[0]].host:
        return None
    if kernels <= (total := sum(filter(None, calls))) * _FAR_SLOWER:
        return None
    return f"its calls took {milliseconds(total)}, and now its kernels alone take {milliseconds(kernels)}"


def _grown_kernels(figure: str, old: Sequence[Launch], new: Sequence[Launch], least: float) -> str:
    """Names those whose figure grew by more than `least`.

    A kernel's name tells its options, which a bump often changes. So equally many launches are paired by their order.
    """
    if not old or not new or any(getattr(each, figure) is None for each in (*old, *new)):
        return ""
    if len(old) == len(new):
        old = [summed(later.name, [earlier]) for earlier, later in zip(old, new, strict=True)]
    earlier = {kernel.name: getattr(kernel, figure) for kernel in by_kernel(old)}
    pairs = {kernel.name: (earlier.get(kernel.name, 0), getattr(kernel, figure)) for kernel in by_kernel(new)}
    grown = [name for name, (before, after) in pairs.items() if after > max(before + least, before * SLOWER)]
    grown.sort(key=lambda name: pairs[name][0] - pairs[name][1])
    if not grown:
        return " (no single kernel grew by much)"

    def described(name: str) -> str:
        before, after = (_shown(figure, each) for each in pairs[name])
        return f"{name} from {before} to {after}" if name in earlier else f"{name}, which is new, with {after}"

    return f" (most in {'; '.join(map(described, grown[:_NAMED]))})"


def _shown(figure: str, value: float) -> str:
    if figure == "operations":
        return f"{value / 1e9:.3g} GFLOP"
    return {"ms": milliseconds, "bytes_moved": size}.get(figure, str)(value)
