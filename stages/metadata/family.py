"""metadata:<model>:family: whether a model's components fit each other and its entry in the registry."""

import math

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import wire
from stages.process.channel import channel
from stages.protocol.messages import Context
from stages.protocol.metadata import WireFamily
from stages.reference import second_reading


def run(params: WireFamily, context: Context) -> None:
    interfaces = {name: record.read() for name, record in params.interfaces.items()}
    wiring = wire(interfaces, params.model_size, params.frame_skip)
    second_reading.check_wiring(wiring, params.frame_skip)
    for key, given in params.named_inputs.items():
        if unknown := [name for name in given if name not in wiring.inputs]:
            raise KilnError(f"`{key}` names {unknown[0]}, but the model takes {', '.join(wiring.inputs)}")
    for name, (least, most) in params.input_ranges.items():
        if name not in wiring.inputs:
            continue
        if least > most or ("float" not in wiring.inputs[name].dtype and math.ceil(least) > most):
            raise KilnError(
                f"`input_ranges` leaves {name}, of {wiring.inputs[name].dtype}, no value from {least:g} to {most:g}: "
                "give the least and then the most"
            )
    parts = [name for each in interfaces.values() for name in each.spans() or [each.main_output]]
    parts += [name for each in interfaces.values() for name in each.outputs if name != each.main_output]
    if unknown := [name for name in params.tolerated if name not in parts]:
        raise KilnError(f"`tolerance` names {unknown[0]}, but the model gives {', '.join(dict.fromkeys(parts))}")
    if not wiring.has_warp and "dmonitoring" in interfaces:
        channel.note("its image is not the luma warp's, so it is released as a plain network, with no warp")
    params.wiring.write(wiring)
    if params.anonymous:
        params.anonymous.write(wiring.anonymous())
