"""Tells `doctor` what a target's tinygrad allows."""

from stages.backend import capabilities
from stages.protocol.capabilities import Capabilities, FindCapabilities
from stages.protocol.messages import Context


def run(params: FindCapabilities, context: Context) -> Capabilities:
    return capabilities.with_tuning(context, retry=True)
