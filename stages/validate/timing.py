"""Times a unit or the whole frames of a model, with the build's other steps paused, and holds them to the limits."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from modelkiln_runtime.check import timing
from modelkiln_runtime.check.consumers import Shipped
from modelkiln_runtime.comma import state as comma
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import warp_unit
from modelkiln_runtime.format.times import NO_CAMERA, Times, camera_name
from modelkiln_runtime.format.toolchain import STAND_IN, Toolchain
from modelkiln_runtime.run import host, samples
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.process.channel import channel
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.drive import FrameTiming, Timed
from stages.protocol.validate import Launch, UnitLimits, by_kernel, with_times

T = TypeVar("T")
LEFT_TO_THE_DEVICE = "it was cross-built: run `modelkiln verify` on the device"
_LONE_CALL_S = 0.3  # a lone network is timed for every model, and whole frames only once for an architecture
_WORTH_A_NOTE_MS = 1


def why_untimed(tools: Toolchain) -> str | None:
    if tools.cross:
        return LEFT_TO_THE_DEVICE
    return "another device stood in for the target's" if STAND_IN in tools.compiler else None


def _alone(measure: Callable[[], tuple[T, bool]], limit: str | None) -> T | None:
    """Returns None where the time would say nothing about a drive. `limit` names the one that waits for it."""
    with channel.alone():
        result, is_full_speed = measure()
    if limit and not is_full_speed:
        channel.provisional(f"{limit} was not checked, since {comma.SLOW_CORES}")
    return result if is_full_speed else None


def step_ms(unit: Unit, limit_ms: float | None) -> float | None:
    found = _alone(partial(timing.time_step, unit, bool(limit_ms)), "step_ms" if limit_ms else None)
    if found:
        timing.hold_step(found, limit_ms)
    return found


def lone_frames(unit: Unit, limits: UnitLimits) -> dict[str, Times]:
    """A model with no warp has no camera, so a frame is one call of the unit."""
    measure = partial(timing.time_frames, {"": unit}, None, _LONE_CALL_S, timing.fewest_frames(limits.frame_ms))
    if not (times := _alone(measure, "frame_ms" if limits.frame_ms else None)):
        return {}
    times.hold(limits.frame_ms, NO_CAMERA)
    return {NO_CAMERA: times}


def frame_units(shipped: Shipped, camera: tuple[int, int]) -> dict[str, Unit]:
    """Old driver monitoring is built with warps that it has no use for."""
    names = (name for name in shipped.called(camera) if shipped.wiring.has_warp or name != warp_unit(camera))
    return {name: shipped.units[name] for name in names}


def whole_frames(
    load: Callable[[], Shipped], asked: FrameTiming | None, tools: Toolchain, allowed: Capabilities
) -> None:
    """Writes the times of each camera's frames, each unit and each kernel. It loads only what can be timed."""
    if not asked:
        return
    frames: dict[str, dict[str, Times]] = {}
    checked: dict[str, bool] = {}
    for camera in () if why_untimed(tools) else asked.cameras:
        shipped = load()
        units, has_warp = frame_units(shipped, camera), shipped.wiring.has_warp
        if not units:  # an export may be for one camera only
            continue
        measure = partial(timing.time_frames, units, shipped.wiring, least=timing.fewest_frames(asked.limit_ms))
        if times := _alone(measure, "frame_ms" if asked.limit_ms else None):
            times.hold(asked.limit_ms, source := camera_name(camera) if has_warp else NO_CAMERA)
            frames.setdefault([*units][-1], {})[source] = times
        checked |= {name: checked.get(name, True) and bool(times) for name in units if asked.limit_ms}
    kernels, calls = {}, {}
    for name, unit in () if why_untimed(tools) else load().units.items():
        (twin := unit.twin()).run(samples.sample(unit.signature))
        calls[name], kernels[name] = step_ms(twin, None), kernel_ms(twin, allowed)
    asked.timed.write(Timed(frames, checked, kernels, calls, host.cpu_name()))


def kernel_ms(unit: Unit, allowed: Capabilities) -> tuple[float, ...]:
    """Gives the time of each launch, on the inputs that the unit has. It is empty if they cannot be timed."""

    def measure() -> list[float]:
        if Capability.KERNEL_COUNTS not in allowed or not (launches := capabilities.list_launches(unit.jit)):
            return []
        with channel.alone():
            times = capabilities.time_kernels(unit)
        if not unit.signature.is_warp:
            note_heaviest(with_times(launches, times))
        return times

    return tuple(looking(Capability.KERNEL_TIMES, allowed, measure) or ())


def looking(capability: Capability, allowed: Capabilities, look: Callable[[], T]) -> T | None:
    """Looks into a JIT, if the capability is on and works for it."""
    if capability not in allowed:
        return None
    try:
        return look()
    except KilnError as error:  # after any other failure in a wing, the step runs again without it
        channel.note(f"no {capability}: {error}")
        return None


def note_heaviest(launches: Sequence[Launch]) -> None:
    kernels: Mapping[str, float] = {kernel.name: kernel.ms or 0 for kernel in by_kernel(launches)}
    name, total = max(kernels, key=kernels.__getitem__, default=""), sum(kernels.values())
    if len(kernels) > 1 and kernels[name] > max(total / 2, _WORTH_A_NOTE_MS):
        channel.note(
            f"one kernel takes most of a call: {name}, with {kernels[name]:.3g} of {total:.3g} ms. "
            "`modelkiln report` names its layer, and `tune` may speed it up"
        )
