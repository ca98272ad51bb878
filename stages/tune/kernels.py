"""tune:<model>, where our own options apply: searches them for each of the model's kernels."""

from stages import capabilities
from stages.protocol.messages import Context
from stages.protocol.tune import Tune
from stages.toolchain.device import open_toolchain


def run(params: Tune, context: Context) -> None:
    open_toolchain(context, params.capabilities.read())
    capabilities.tune(params, context)
