"""Loads one unit of a release, times its kernels and, for a warp, shows it a picture."""

from contextlib import ExitStack
from dataclasses import replace

from modelkiln_runtime.format import containers, parts
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.unit import Unit
from modelkiln_runtime.run.unpacking import keyed
from stages import capabilities
from stages.process.channel import channel
from stages.protocol.inspection import Findings, Inspect, KernelTime
from stages.protocol.messages import Context
from stages.protocol.validate import by_kernel
from stages.toolchain.device import open_toolchain
from stages.tools.inspection import scene


def run(params: Inspect, context: Context) -> None:
    open_toolchain(context)
    tools = context.tools
    with ExitStack() as stack:
        pieces = [stack.enter_context(piece.path.open("rb")) for piece in params.pieces]
        jit = containers.load(parts.joined(pieces), params.container, tools.device)
    jit = keyed(jit)[params.key] if params.key else jit
    if params.retargetable:
        capabilities.retarget(jit)
    unit = Unit(jit, params.signature, tools)
    views = tuple(scene.views(unit, nv12_layout(*params.camera), params.model_size)) if params.camera else ()
    kernels: tuple[KernelTime, ...]
    if tools.cross:
        kernels, untimed = (), "it was cross-built, so its kernels cannot run here"
    else:
        try:
            kernels, untimed = _slowest_first(unit), None
        except Exception as error:  # a wing can fail in any way
            kernels, untimed = (
                (),
                f"single kernels cannot be timed with this tinygrad: {capabilities.reason_of(error)}",
            )
    params.findings.write(Findings(kernels, untimed, views))


def _slowest_first(unit: Unit) -> tuple[KernelTime, ...]:
    unit.run(samples.sample(unit.signature))
    with channel.alone():
        times = capabilities.time_kernels(unit)
    launches = zip(capabilities.list_launches(unit.jit), times, strict=True)
    kernels = (
        KernelTime(each.name, each.launches, each.ms or 0)
        for each in by_kernel(replace(one, ms=ms) for one, ms in launches)
    )
    return tuple(sorted(kernels, key=lambda kernel: -kernel.ms))
