"""A target's settings when its hardware is not here, so that tinygrad cannot ask the device what it is."""

import re
from dataclasses import replace

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import ADRENO, DEVICES, CrossFacts, Dev, DeviceSpec, asks_for_mesa
from pipeline.target.target import Target
from stages.protocol.capabilities import WITHOUT

_CROSS = {name: facts.cross for name, facts in DEVICES.items() if facts.cross}


def supports(target: Target) -> bool:
    return target.device in _CROSS and target.warp_device in _CROSS


def _refusal(target: Target, reason: str) -> KilnError:
    return KilnError(f"the target {target.name} cannot be cross-built: {reason}")


def arch(target: Target) -> str:
    if not supports(target):
        raise _refusal(target, f"only {', '.join(_CROSS)} can, so build it where its hardware is")
    facts = _CROSS[target.device]
    chosen = (target.entry.arch or target.dev.default.arch or facts.arch).removesuffix(facts.image_arch)
    if target.device == "CPU" and "," not in chosen:
        chosen = {"arm64": "arm64,generic", "aarch64": "arm64,generic"}.get(chosen, f"arm64,{chosen}")
    if not re.fullmatch(facts.arch_pattern, chosen):
        advice = f"set `arch` to one such as {facts.arch}"
        raise _refusal(target, f"{chosen} is no architecture of {target.device}; {advice}")
    return chosen


def settings(target: Target) -> dict[str, str]:
    archs = {target.device: arch(target)}
    archs.setdefault(target.warp_device, _CROSS[target.warp_device].arch)
    if target.warp_device == "CPU" != target.device:
        raise _refusal(target, "the processor beside its GPU is not known, so remove `warp_device`")
    if searches := [setting for setting in ("BEAM", "JITBEAM") if target.is_on(setting)]:
        raise _refusal(target, f"{searches[0]} times kernels on the device, so remove it from `env`")
    specs = (_spec(target, name, _CROSS[name], chosen) for name, chosen in archs.items())
    return target.env | {"DEV": str(Dev(tuple(specs)))}


def switches_off_the_emulator(target: Target) -> bool:
    return "emulator" in map(str.strip, target.env.get(WITHOUT, "").split(","))


def opencl_stand_in(target: Target, why_no_emulator: str) -> Target:
    """Gives a native target that has a QCOM's settings on this machine's OpenCL. No other device has a stand-in."""
    if target.devices != [ADRENO] or asks_for_mesa(target.env):
        advice = "leave IR3 out of its DEV" if target.device == ADRENO else "build on the device, without `cross`"
        raise _refusal(target, f"there is no emulator ({why_no_emulator}): {advice}")
    # With an Adreno's alignment, tinygrad makes the same buffers into textures, and gives them the same shapes.
    dev = DeviceSpec("CL", arch=f"cl_khr_fp16{_CROSS[ADRENO].image_arch}")
    env = {"RUSTICL_FEATURES": "fp16", **target.entry.env, "DEV": str(dev)}
    entry = msgspec.structs.replace(target.entry, env=env, cross=False, warp_device=None, arch=None, compiler=None)
    return replace(target, entry=entry)


def no_stand_in(target: Target, why_no_emulator: str, why_no_opencl: str) -> KilnError:
    return _refusal(
        target,
        f"there is no emulator ({why_no_emulator}), and OpenCL cannot stand in: {why_no_opencl}. Install a driver that "
        "has float16 and lays images over buffers. With no GPU, Mesa 25's does: on Debian 13, run "
        "`apt install mesa-opencl-icd` and set RUSTICL_ENABLE=llvmpipe. Or build on the device, without `cross`",
    )


def _spec(target: Target, name: str, facts: CrossFacts, arch: str) -> DeviceSpec:
    images = facts.image_arch if target.is_on("IMAGE") else ""
    return replace(target.dev.of(name), renderer=_renderer(target, name, facts), arch=arch + images)


def _renderer(target: Target, name: str, facts: CrossFacts) -> str:
    """An Adreno's default is Mesa's renderer, since that always gives a release, but only some tinygrads allow it."""
    if (asked := target.dev.of(name).renderer) in facts.renderers:
        return asked
    if asked:
        only = " or ".join(facts.renderers)
        raise _refusal(target, f"its DEV asks for the renderer {asked}, and only {only} works without the device")
    suits_the_emulator = target.tree and target.tree.suits_the_emulator
    return "CL" if name == ADRENO and not suits_the_emulator else facts.renderers[0]
