"""The way in to cross-building."""

import os
from collections.abc import Iterable
from pathlib import Path

from tinygrad import Device

from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format.devices import asks_for_mesa
from modelkiln_runtime.format.toolchain import Toolchain
from stages.emulate import compilers, fake_device
from stages.emulate.opencl_device import OpenClDevice
from stages.toolchain.device import provide_clang


def open_fake_devices(scratch: Path, devices: Iterable[str], tools: Toolchain | None = None) -> None:
    """No real device opens, even where there is one. The compilers must still be those that `tools` names."""
    provide_clang(scratch)
    fake_device.install(kinds := {device: _kind(device) for device in devices})
    for device in kinds:
        if (name := compilers.find(device).name) and tools and name not in tools.compiler:
            raise KilnError(f"the compiler for {device} has changed since this build began: build again")
        Device[device].renderer  # noqa: B018


def _kind(device: str) -> type[fake_device.FakeDevice]:
    if device == "QCOM" and not asks_for_mesa(os.environ):
        return OpenClDevice
    try:
        from stages.emulate.emulated_device import EmulatedDevice  # other tinygrads lack what it imports

        fake_device.batches()
    except (ImportError, AttributeError) as error:
        advice = "leave IR3 out of the target's DEV" if device == "QCOM" else "build on the device, without `cross`"
        raise KilnError(
            f"cross-building for {device} in this way needs the internals of tinygrad 0.14, and this one differs "
            f"({first_line(error).partition(' (/')[0]}): {advice}"
        ) from error
    return EmulatedDevice
