"""tune:<model>: has the tuner search the options of a model's kernels on the device."""

from modelkiln_runtime.errors import KilnError
from stages import capabilities
from stages.protocol.capabilities import Capability
from stages.protocol.compile import Tune
from stages.protocol.messages import Context
from stages.toolchain.device import open_toolchain


def run(params: Tune, context: Context) -> None:
    if why := (allowed := params.capabilities.read()).disabled.get(Capability.TUNING):
        raise KilnError(f"the target's tinygrad does not allow tuning: {why}")
    open_toolchain(context, allowed)
    capabilities.tune(params, context)
