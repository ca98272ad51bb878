"""Tells `doctor` what a target's tinygrad allows."""

from dataclasses import replace

from stages.probe.stage import probe
from stages.protocol.capabilities import Capabilities, FindCapabilities
from stages.protocol.messages import Context


def run(params: FindCapabilities, context: Context) -> Capabilities:
    return probe(replace(context, toolchain=params.toolchain)).capabilities
