"""Tells `doctor` what a target's tinygrad allows."""

from dataclasses import replace

from stages.probe import capabilities
from stages.protocol.capabilities import Capabilities, FindCapabilities
from stages.protocol.messages import Context


def run(params: FindCapabilities, context: Context) -> Capabilities:
    return capabilities.with_tuning(replace(context, toolchain=params.toolchain), retry=True)
