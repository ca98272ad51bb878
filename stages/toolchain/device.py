"""Opens a target's devices in a stage's process."""

import os
from collections.abc import Iterable

from tinygrad import Device

from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.fast import firmware
from modelkiln_runtime.format.devices import Dev, device_name, facts_of
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import compatibility, host
from stages.accelerate import ir3, quick_start, textures
from stages.accelerate.disk_cache import use_our_cache
from stages.protocol.messages import Context

_opened: list[Toolchain] = []


def open_toolchain(context: Context, quickly: bool = True) -> None:
    """Every stage that uses the device calls this first. One that runs other stages may so call it again."""
    if (tools := context.tools) in _opened:
        return
    _opened.append(tools)
    use_our_cache(context)
    quick_start.compile_patterns_on_use()
    if quickly and quick_start.is_allowed(context):
        quick_start.install(context)
    if "IR3" in os.environ.get("DEV", ""):
        ir3.clear_addresses()
    if tools.env.get("IMAGE", "0") != "0":
        textures.narrow_stores()
    if tools.cross:
        from stages.emulate.opening import open_fake_devices  # so that it is in no native step's key

        open_fake_devices(context.scratch, (tools.device, tools.warp_device), tools)
    else:
        open_devices(context, (tools.device, tools.warp_device))


def expect_no_timing() -> None:
    """Before the device opens. CUDA opens for one process at a time, and in half the time with a single queue."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"


def open_devices(context: Context, devices: Iterable[str]) -> None:
    compatibility.accept_present_names()
    for device in dict.fromkeys(devices):
        if device_name(device) == "CPU":
            os.environ["CC"] = host.write_clang_shim(context.scratch, *_arch_flags())
        if facts_of(device).needs_firmware:
            firmware.prefer_local()
        try:
            Device[device].renderer  # noqa: B018  # choosing it loads the compiler
        except Exception as error:  # drivers raise anything
            facts = facts_of(device)
            crossing = " add cross=true," if facts.cross and device != "CPU" else ""
            raise KilnError(
                f"cannot open the device {device} ({first_line(error)}), which needs {facts.needs}: build on such a "
                f"machine, reach one with the target's `ssh`,{crossing} or choose another target"
            ) from error


def _arch_flags() -> list[str]:
    """Older tinygrads always ask clang for the builder's own processor. The last flag wins."""
    machine, _, cpu = os.environ.get("MODELKILN_CPU_ARCH", "").partition(",")
    if not cpu or Dev.parse(os.environ["DEV"]).of("CPU").arch:
        return []
    return [f"{'-march' if machine == 'x86_64' else '-mcpu'}={cpu.split(',')[0]}"]
