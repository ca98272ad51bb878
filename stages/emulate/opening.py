"""All that the core uses of this wing."""

import os
from collections.abc import Iterable
from pathlib import Path

from tinygrad import Device

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import asks_for_mesa
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import host
from stages.accelerate import patches
from stages.emulate import compilers, fake_device
from stages.emulate.opencl_device import OpenClDevice
from stages.protocol.describe import EmulatorFailed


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


def _kind(device: str) -> type[fake_device.FakeDevice]:
    if device == "QCOM" and not asks_for_mesa(os.environ):
        return OpenClDevice
    from stages.emulate.emulated_device import EmulatedDevice  # only tinygrad 0.14 has all that it imports

    fake_device.batch_runner()  # which fails, before any compiler is asked for, under a tinygrad that has no graphs
    return EmulatedDevice
