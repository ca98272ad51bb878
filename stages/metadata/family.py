"""metadata:<model>:family: whether a model's components fit each other and its entry in the registry."""

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records
from modelkiln_runtime.format.families import wire
from modelkiln_runtime.format.interface import Interface
from stages.process.channel import channel
from stages.protocol.request import Request


def run(request: Request) -> None:
    interfaces = {name: records.read(Interface, path) for name, path in request.inputs_named("interface").items()}
    width, height = request.params["model_size"]
    wiring = wire(interfaces, (width, height), request.params["frame_skip"])
    if unknown := [name for name in request.params["input_shapes"] if name not in wiring.inputs]:
        raise KilnError(f"`input_shapes` names {unknown[0]}, but the model takes {', '.join(wiring.inputs)}")
    if wiring.family == "network" and "dmonitoring" in interfaces:
        channel.note("its image is not the luma warp's, so it is released as a plain network, with no warp")
    records.write(request.outputs["wiring"], wiring)
