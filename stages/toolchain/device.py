"""Opens a target's devices in a stage's process."""

import os
from collections.abc import Iterable
from pathlib import Path

from tinygrad import Device, Tensor

from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format.devices import Dev, device_name, facts_of
from modelkiln_runtime.run import compatibility, host
from stages import capabilities
from stages.protocol.capabilities import CORE_ONLY, Capabilities, Capability
from stages.protocol.messages import Context

_opened: dict[Path, object] = {}  # how the process was set up, by the scratch folder of the request that did it


def open_toolchain(context: Context, allowed: Capabilities = CORE_ONLY, variant: object = None) -> Capabilities:
    """Every stage that uses the device calls this first. A process that has opened it may call it again.

    It returns the capabilities that the stage may use: those allowed, less any that an earlier attempt failed in.
    Patches and a variant's settings stay, as do the programs made with them, so a later request must have the same.
    """
    tools, allowed = context.tools, allowed.without(context.without)
    setup = tools, allowed, variant
    if _opened:
        if context.scratch not in _opened and setup not in _opened.values():
            raise KilnError("this warm process was set up with other capabilities, or for another variant")
        if "CC" in os.environ:
            provide_clang(context.scratch)
        return allowed
    _opened[context.scratch] = setup
    if Capability.KERNEL_REPAIRS in allowed:
        capabilities.repair_kernels(context)
    if Capability.BINARY_CACHE in allowed:
        capabilities.cache_binaries(context)
    if Capability.QUICK_START in allowed:
        capabilities.start_quickly(context)
    if tools.cross:
        capabilities.emulator().open_fake_devices(context.scratch, (tools.device, tools.warp_device), tools)
    else:
        open_devices(context, (tools.device, tools.warp_device), try_compiler=False)
    return allowed


def expect_no_timing() -> None:
    """Before the device opens. CUDA opens for one process at a time, and in half the time with a single queue."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"


def open_devices(context: Context, devices: Iterable[str], try_compiler: bool = True) -> None:
    compatibility.accept_present_names()
    for device in dict.fromkeys(devices):
        if device_name(device) == "CPU" or "MODELKILN_CPU_ARCH" in os.environ:  # a GPU may compile for its host
            provide_clang(context.scratch)
        if facts_of(device).needs_firmware:
            compatibility.prefer_local_firmware()
        try:
            Device[device]
            if try_compiler:
                (Tensor([1.0], device=device) + 1).tolist()
        except Exception as error:  # drivers raise anything
            facts = facts_of(device)
            crossing = " add cross=true," if facts.cross and device != "CPU" else ""
            raise KilnError(
                f"cannot open the device {device} ({first_line(error)}), which needs {facts.needs}: build on such a "
                f"machine, reach one with the target's `ssh`,{crossing} or choose another target"
            ) from error


def provide_clang(scratch: Path) -> None:
    """tinygrad reads `CC` only once, and a warm process moves to a new scratch folder. So the path is relative."""
    os.environ["CC"] = os.path.join(os.curdir, os.path.relpath(host.write_clang_shim(scratch, *_arch_flags())))


def _arch_flags() -> list[str]:
    """Older tinygrads always ask clang for the builder's own processor. The last flag wins."""
    machine, _, cpu = os.environ.get("MODELKILN_CPU_ARCH", "").partition(",")
    if not cpu or Dev.parse(os.environ["DEV"]).of("CPU").arch:
        return []
    return [f"{'-march' if machine == 'x86_64' else '-mcpu'}={cpu.split(',')[0]}"]
