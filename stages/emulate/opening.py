"""All that the core uses of this wing."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tinygrad import Device

from modelkiln_runtime.check.watched import POISON
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import asks_for_mesa
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import buffers, host
from stages.accelerate import patches
from stages.emulate import compilers, fake_device
from stages.emulate.opencl_device import OpenClDevice
from stages.protocol.describe import EmulatorFailed

_ALLOCATE = patches.Patch("tinygrad.device:Buffer.allocate")


def open_fake_devices(scratch: Path, devices: Iterable[str], tools: Toolchain | None = None) -> None:
    """No real device opens, even where there is one. The compilers must still be those that `tools` names."""
    os.environ["CC"] = host.write_clang_shim(scratch)
    fake_device.install(kinds := {device: _kind(device) for device in devices})
    for device in kinds:
        if (name := compilers.find(device).name) and tools and name not in tools.compiler:
            raise KilnError(f"the compiler for {device} has changed since this build began: build again")
        Device[device].renderer  # noqa: B018


def open_for_a_trial(scratch: Path, device: str) -> compilers.CrossCompiler:
    """A plain KilnError says what to install. Other exceptions mean that the emulator does not fit this tinygrad."""
    OpenClDevice.makes_binaries = False
    try:
        open_fake_devices(scratch, [device])
    except patches.Missing as error:
        raise EmulatorFailed(str(error)) from error
    return compilers.find(device)


def with_used_memory(tools: Toolchain) -> AbstractContextManager[None]:
    """Fills new buffers with NaN. Here they would hold zeros, and in a car whatever was there before."""
    devices = [device for device in (tools.device, tools.warp_device) if buffers.direct_copies(device)]

    def allocate(original: Callable[..., Any], buffer: Any, *memory: Any, **named: Any) -> Any:
        result = original(buffer, *memory, **named)
        given = (*memory, *named.values(), getattr(buffer.options, "external_ptr", None))
        if buffer.device in devices and buffer.base is buffer and all(each is None for each in given):
            buffers.fill(buffer, bytes([POISON]) * buffer.nbytes)
        return result

    return _ALLOCATE.wrapped(allocate)


def _kind(device: str) -> type[fake_device.FakeDevice]:
    if device == "QCOM" and not asks_for_mesa(os.environ):
        return OpenClDevice
    from stages.emulate.emulated_device import EmulatedDevice  # only tinygrad 0.14 has all that it imports

    fake_device.batch_runner()  # which fails, before any compiler is asked for, under a tinygrad that has no graphs
    return EmulatedDevice
