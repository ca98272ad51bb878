"""Opens a target's devices in a stage's process."""

import os
from collections.abc import Iterable

from tinygrad import Device

from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format.devices import Dev, device_name, facts_of
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import firmware, host
from stages.backend import fast_paths
from stages.backend.cross import compilers
from stages.backend.disk_cache import use_our_cache
from stages.backend.tested import TESTED_VERSION, is_tested
from stages.process.channel import channel
from stages.protocol.request import Request

_opened: list[Toolchain] = []


def open_toolchain(request: Request) -> None:
    """Every stage that uses the device calls this first. One that runs other stages may so call it again."""
    if (tools := request.tools) in _opened:
        return
    _opened.append(tools)
    use_our_cache(request)
    fast_paths.install(request)
    (open_fake_devices if tools.cross else open_devices)(request, (tools.device, tools.warp_device))


def open_fake_devices(request: Request, devices: Iterable[str]) -> None:
    """For a cross-build. No real device opens, even where there is one."""
    os.environ["CC"] = host.write_clang_shim(request.scratch)
    try:
        from stages.backend.cross import fake_device  # other tinygrads lack what it imports

        fake_device.install()
    except (ImportError, AttributeError) as error:
        raise KilnError(
            f"cross-building needs the internals of tinygrad 0.14, and this one differs ({first_line(error)}): "
            "build on the device, without `cross`"
        ) from error
    if not is_tested():  # there is no plain path to fall back on, and the emulator and the device judge what comes out
        channel.note(f"cross-building was tested only with tinygrad {TESTED_VERSION}")
    for device in dict.fromkeys(devices):
        compilers.find(device)
        Device[device].renderer  # noqa: B018


def open_devices(request: Request, devices: Iterable[str]) -> None:
    for device in dict.fromkeys(devices):
        if device_name(device) == "CPU":
            os.environ["CC"] = host.write_clang_shim(request.scratch, *_arch_flags())
        if facts_of(device).needs_firmware:
            firmware.prefer_local()
        try:
            Device[device].renderer  # noqa: B018  # choosing it loads the compiler
        except Exception as error:  # drivers raise anything
            facts = facts_of(device)
            crossing = " add cross=true," if facts.cross and device != "CPU" else ""
            raise KilnError(
                f"cannot open the device {device} ({first_line(error)}): "
                f"build on a machine with {facts.needs},{crossing} or choose another target"
            ) from error


def _arch_flags() -> list[str]:
    """Older tinygrads always ask clang for the builder's own processor. The last flag wins."""
    machine, _, cpu = os.environ.get("MODELKILN_CPU_ARCH", "").partition(",")
    if not cpu or Dev.parse(os.environ["DEV"]).of("CPU").arch:
        return []
    return [f"{'-march' if machine == 'x86_64' else '-mcpu'}={cpu.split(',')[0]}"]
