"""Loads one unit of a release, and finds the weights that each kernel reads or, for a warp, shows it a picture."""

from contextlib import ExitStack
from typing import Any

from modelkiln_runtime.format import containers, memory, parts
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.unit import Unit
from modelkiln_runtime.run.unpacking import keyed
from stages import capabilities
from stages.process.channel import channel
from stages.process.errors import reason_of
from stages.protocol.inspection import Findings, Inspect
from stages.protocol.messages import Context
from stages.toolchain.device import open_toolchain
from stages.tools.inspection import scene
from stages.tools.inspection.weights import fingerprints_of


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
    params.findings.write(Findings(() if params.signature.is_warp else _fingerprints(jit), views))


def _fingerprints(jit: Any) -> tuple[tuple[int, ...], ...]:
    try:
        launches = capabilities.list_buffers(jit)
    except Exception as error:  # a wing can fail in any way
        channel.note(f"kernels cannot be traced to layers with this tinygrad: {reason_of(error)}")
        return ()
    known = {buffer: fingerprints_of(memory.read(buffer)) for buffer in set().union(*launches)}
    return tuple(tuple(each for buffer in buffers for each in known[buffer]) for buffers in launches)
