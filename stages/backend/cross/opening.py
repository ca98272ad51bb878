"""The way in to cross-building."""

import os
from collections.abc import Iterable

from tinygrad import Device

from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.run import host
from stages.backend.cross import compilers
from stages.protocol.messages import Context


def open_fake_devices(context: Context, devices: Iterable[str]) -> None:
    """For a cross-build. No real device opens, even where there is one."""
    os.environ["CC"] = host.write_clang_shim(context.scratch)
    try:
        from stages.backend.cross import fake_device  # other tinygrads lack what it imports

        fake_device.install()
    except (ImportError, AttributeError) as error:
        raise KilnError(
            f"cross-building needs the internals of tinygrad 0.14, and this one differs ({first_line(error)}): "
            "build on the device, without `cross`"
        ) from error
    for device in dict.fromkeys(devices):
        compilers.find(device)
        Device[device].renderer  # noqa: B018
