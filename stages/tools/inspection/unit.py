"""Loads one unit of a release, times its kernels and, for a warp, shows it a picture."""

from contextlib import ExitStack

from modelkiln_runtime.format import containers, parts, records
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.unit import Unit
from stages.backend.device import open_toolchain
from stages.backend.kernel_times import kernel_times
from stages.backend.tested import is_tested
from stages.process.channel import channel
from stages.protocol.inspection import Findings, Kernel
from stages.protocol.request import Request
from stages.tools.inspection import scene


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
