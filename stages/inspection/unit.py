"""Loads one unit of a release, times its kernels and, for a warp, shows it a picture."""

from contextlib import ExitStack

from modelkiln_runtime import containers, parts, records, samples
from modelkiln_runtime.camera import nv12_layout
from modelkiln_runtime.signature import Signature
from modelkiln_runtime.unit import Unit
from stages.channel import channel
from stages.device import open_toolchain
from stages.inspection import scene
from stages.inspection.findings import Findings, Kernel
from stages.internals.kernel_times import kernel_times
from stages.internals.tested import is_tested
from stages.request import Request


def run(request: Request) -> None:
    open_toolchain(request)
    params, tools = request.params, request.tools
    with ExitStack() as stack:
        pieces = [stack.enter_context(path.open("rb")) for path in request.inputs_named("piece").values()]
        jit = containers.load(parts.joined(pieces), params["container"], tools.device)
    unit = Unit(jit, records.decode(Signature, params["signature"]), tools)
    views = tuple(scene.views(unit, nv12_layout(*params["camera"]), params["model_size"])) if params["camera"] else ()
    kernels: tuple[Kernel, ...]
    if tools.cross:
        kernels, untimed = (), "it was cross-built, so its kernels cannot run here"
    elif not is_tested():
        kernels, untimed = (), "single kernels cannot be timed with this tinygrad"
    else:
        kernels, untimed = _slowest_first(unit), None
    records.write(request.outputs["findings"], Findings(kernels, untimed, views))


def _slowest_first(unit: Unit) -> tuple[Kernel, ...]:
    unit.run(samples.sample(unit.signature))
    with channel.alone():
        times = kernel_times(unit.jit, unit.arguments, unit.signature.positional)
    kernels = (Kernel(name, len(seconds), sum(seconds) * 1e3) for name, seconds in times.items())
    return tuple(sorted(kernels, key=lambda kernel: -kernel.ms))
