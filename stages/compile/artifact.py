"""Loads a compiled unit, for the stages that come after `compile`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from modelkiln_runtime.format import containers
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.protocol.capabilities import CORE_ONLY, Capabilities, Capability
from stages.protocol.compile import Compiled
from stages.protocol.messages import Context
from stages.toolchain.device import open_toolchain


def open_device_for(context: Context, units: Iterable[Compiled]) -> Capabilities:
    """Opens the device with the capabilities that these units were compiled with."""
    return open_toolchain(context, next((unit.capture.read().capabilities for unit in units), CORE_ONLY))


def load_unit(compiled: Compiled, tools: Toolchain) -> Unit:
    capture = compiled.capture.read()
    with compiled.artifact.path.open("rb") as file:
        return Unit(containers.load(file, capture.container), capture.signature, tools)


def with_used_memory(tools: Toolchain, allowed: Capabilities) -> AbstractContextManager[None]:
    """Surrounds a unit's first call, which then shows a kernel that reads memory that nothing wrote."""
    can_fill = tools.cross or Capability.KERNEL_COUNTS in allowed
    return capabilities.with_used_memory(tools) if can_fill else nullcontext()
