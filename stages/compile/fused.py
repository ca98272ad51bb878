"""compile:<model>:step: the history and all of a driving model's networks as one function."""

from collections.abc import Callable, Mapping
from typing import Any

from tinygrad import Tensor

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import FEATURES, PULSE, ROAD, WIDE, Wiring
from modelkiln_runtime.format.signature import PACKED, PREVIOUS, Signature, fused_signature
from stages.compile.compiler import Recipe
from stages.compile.convention import as_called
from stages.compile.queues import append, sample
from stages.compile.runner import PreparedNetwork, Runner
from stages.compile.unit import compile_unit
from stages.compile.warp import driving_warp
from stages.protocol.compile import CompileFused
from stages.protocol.messages import Context


def run(params: CompileFused, context: Context) -> None:
    wiring = params.wiring.read()
    if not wiring.driving:
        raise KilnError("only a driving model has a history to fuse: remove `fused`")
    compile_fused(params, context, wiring, params.signature.read() if params.signature else fused_signature(wiring))


def compile_fused(params: CompileFused, context: Context, wiring: Wiring, signature: Signature) -> None:
    """Compiles the fused model.

    If the signature packs the previous hidden_state, the caller feeds that back. Otherwise it stays on the device.
    """

    device, warp = context.tools.device, None
    if signature.camera:
        warp = driving_warp(signature.camera, wiring.model_size, device, params.has_own_kernels())

    def build(runners: Mapping[str, Runner]) -> Callable[..., Any]:
        def step(arguments: dict[str, Tensor]) -> dict[str, Tensor]:
            if warp:
                frames = {name: arguments.pop(name) for name in ("frame", "big_frame", "tfm", "big_tfm")}
                arguments["warped"] = warp(**frames)
            return _fused(wiring, signature, runners, device, arguments)

        return as_called(signature, step, device)

    networks = {name: PreparedNetwork.read(network) for name, network in params.networks.items()}
    compile_unit(params, context, Recipe(signature, build, networks, wiring.anonymous()))


def _fused(
    wiring: Wiring, signature: Signature, runners: Mapping[str, Runner], device: str, arguments: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Runs one frame: updates the queues, and calls each network.

    If a queue is not an argument, the caller keeps it and passes the model's input instead.
    """
    inputs = {name: tensor.to(device) for name, tensor in arguments.items()}
    if signature.packed:
        inputs |= zip(signature.packed, inputs[PACKED].split(list(signature.packed.values())), strict=True)
    rows = {PULSE: inputs.get(wiring.desire or ""), FEATURES: inputs.get(PREVIOUS)}
    if (warped := inputs.get("warped")) is not None:
        inputs["new_img"], rows[ROAD], rows[WIDE] = warped, warped[0], warped[1]
    waiting = []
    for queue in (queue for queue in wiring.queues if queue.name in arguments):
        if (row := rows[queue.source]) is None:
            waiting.append(queue)
        else:
            append(arguments[queue.name], row)
        inputs[queue.feeds] = sample(queue, arguments[queue.name])

    results: dict[str, Tensor] = {}
    for name, interface in wiring.interfaces.items():
        outputs = runners[name](inputs)
        Tensor.realize(*outputs.values())  # this must happen before a queue that they read is overwritten
        results[name] = outputs[interface.main_output].reshape(signature.outputs[name].shape)
        results |= {state: outputs[later].cast(arguments[state].dtype) for state, later in wiring.states.items()}
        while waiting and wiring.features:
            queue = waiting.pop()
            append(arguments[queue.name], results[name].flatten()[slice(*wiring.features)])
            inputs[queue.feeds] = sample(queue, arguments[queue.name])
    return results
