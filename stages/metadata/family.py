"""metadata:<model>:family: whether a model's components fit each other and its entry in the registry."""

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import wire
from stages.process.channel import channel
from stages.protocol.messages import Context
from stages.protocol.metadata import WireFamily


def run(params: WireFamily, context: Context) -> None:
    interfaces = {name: record.read() for name, record in params.interfaces.items()}
    wiring = wire(interfaces, params.model_size, params.frame_skip)
    if unknown := [name for name in params.input_shapes if name not in wiring.inputs]:
        raise KilnError(f"`input_shapes` names {unknown[0]}, but the model takes {', '.join(wiring.inputs)}")
    if wiring.family == "network" and "dmonitoring" in interfaces:
        channel.note("its image is not the luma warp's, so it is released as a plain network, with no warp")
    params.wiring.write(wiring)
