"""Tells the pipeline what it cannot learn without running a target's Python or opening its device."""

import importlib.metadata
import os
import platform

import tinygrad

from modelkiln_runtime.format import records
from modelkiln_runtime.run import compatibility
from stages.backend import device_compiler, shims
from stages.backend.cross import compilers
from stages.backend.cross.opening import open_fake_devices
from stages.backend.device import open_devices
from stages.protocol.request import Request


def run(request: Request) -> None:
    found = {
        "tinygrad": os.path.dirname(tinygrad.__file__),
        "python": ".".join(platform.python_version_tuple()[:2]),
        **{name: importlib.metadata.version(name) for name in request.params["libraries"]},
    }
    if device := request.params["device"]:
        shims.use_disk_cache(request.scratch / "cache.db")
        if request.params.get("cross"):
            open_fake_devices(request, [device])
            compiler = compilers.find(device)
            found |= {"compiler": compiler.name, "needs": compiler.needs}
        else:
            open_devices(request, [device])
            found |= {"arch": compatibility.arch_of(device), "compiler": device_compiler.describe(device)}
    records.write(request.outputs["found"], found)
