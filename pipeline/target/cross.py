"""A target's settings when its hardware is not here, so that tinygrad cannot ask the device what it is."""

import re
from typing import NamedTuple

from modelkiln_runtime.errors import KilnError
from pipeline.registry.targets import Target


class _Kind(NamedTuple):
    renderer: str
    arch: str  # the default
    pattern: str


_KINDS = {
    "CPU": _Kind("CLANG", "arm64,cortex-a75", r"(arm64|x86_64),(?!native).+"),  # a comma device's
    "CUDA": _Kind("CUDA", "sm_90", r"sm_[0-9]{2,3}"),
    "QCOM": _Kind("IR3", "a630", r"a630"),
    "AMD": _Kind("LLVM", "gfx1200", r"gfx[0-9a-f]{3,4}"),
}
_TEXTURES = ",IMAGE_PITCH_ALIGNMENT=64"  # without it, tinygrad silently uses none


def supports(target: Target) -> bool:
    return target.device in _KINDS and target.warp_device in _KINDS


def _refusal(target: Target, reason: str) -> KilnError:
    return KilnError(f"the target {target.name} cannot be cross-built: {reason}")


def _is_on(target: Target, setting: str) -> bool:
    return target.env.get(setting, "0") not in ("", "0")


def _in_dev(target: Target) -> tuple[str, str, str]:
    """The interface with its plus sign, the renderer and the architecture, each empty where DEV leaves it out."""
    interface, plus, rest = target.env["DEV"].split(";")[0].rpartition("+")
    _, renderer, arch, *_ = (*rest.split(":"), "", "")
    return interface + plus, renderer.upper(), arch


def arch(target: Target) -> str:
    if not supports(target):
        raise _refusal(target, f"only {', '.join(_KINDS)} can, so build it where its hardware is")
    kind = _KINDS[target.device]
    chosen = (target.entry.arch or _in_dev(target)[2] or kind.arch).removesuffix(_TEXTURES)
    if target.device == "CPU" and "," not in chosen:
        chosen = {"arm64": "arm64,generic", "aarch64": "arm64,generic"}.get(chosen, f"arm64,{chosen}")
    if not re.fullmatch(kind.pattern, chosen):
        raise _refusal(target, f"{chosen} is no architecture of {target.device}; set `arch` to one such as {kind.arch}")
    return chosen


def settings(target: Target) -> dict[str, str]:
    archs = {target.device: arch(target)}
    archs.setdefault(target.warp_device, _KINDS[target.warp_device].arch)
    interface, renderer, _ = _in_dev(target)
    if renderer not in ("", supported := _KINDS[target.device].renderer):
        raise _refusal(
            target, f"its DEV asks for the renderer {renderer}, and only {supported} works without the device"
        )
    if target.warp_device == "CPU" != target.device:
        raise _refusal(target, "the processor beside its GPU is not known, so remove `warp_device`")
    if searches := [setting for setting in ("BEAM", "JITBEAM") if _is_on(target, setting)]:
        raise _refusal(target, f"{searches[0]} times kernels on the device, so remove it from `env`")
    if "QCOM" in archs and _is_on(target, "IMAGE"):
        archs["QCOM"] += _TEXTURES
    devices = ";".join(f"{device}:{_KINDS[device].renderer}:{name}" for device, name in archs.items())
    return target.env | {"DEV": interface + devices}
