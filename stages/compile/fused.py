"""compile:<model>:step: the history and all of a driving model's networks as one function."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tinygrad import Tensor

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import FEATURES, PULSE, ROAD, WIDE, Queue, Wiring
from modelkiln_runtime.format.signature import PACKED, PREVIOUS, Signature, fused_signature
from stages.backend.compiling import Recipe
from stages.backend.runner import Model, Runner
from stages.compile.capture import compile_unit
from stages.protocol.compile import CompileFused
from stages.protocol.messages import Context


def run(params: CompileFused, context: Context) -> None:
    wiring = params.wiring.read()
    if not wiring.driving:
        raise KilnError("only a driving model has a history to fuse: remove `fused`")
    compile_fused(params, context, wiring, params.signature.read() if params.signature else fused_signature(wiring))


def compile_fused(params: CompileFused, context: Context, wiring: Wiring, signature: Signature) -> None:
    """Where the signature packs the previous hidden_state, the caller feeds it back. Else it stays on the device."""

    def build(runners: Mapping[str, Runner]) -> Callable[..., tuple[Tensor, ...]]:
        return lambda **arguments: _fused(wiring, signature, runners, context.tools.device, arguments)

    models = {name: Model.read(network) for name, network in params.networks.items()}
    unnamed = {name: replace(interface, checkpoint=None) for name, interface in wiring.interfaces.items()}
    compile_unit(params, context, Recipe(signature, build, models, replace(wiring, interfaces=unnamed)))


def _fused(
    wiring: Wiring, signature: Signature, runners: Mapping[str, Runner], device: str, arguments: Mapping[str, Tensor]
) -> tuple[Tensor, ...]:
    warped = arguments["warped"].to(device)
    inputs = {"new_img": warped} | {name: arguments[name] for name in wiring.states}
    if signature.packed:
        parts = arguments[PACKED].to(device).split(list(signature.packed.values()))
        inputs |= zip(signature.packed, parts, strict=True)
    rows = {ROAD: warped[0], WIDE: warped[1], PULSE: inputs.get(wiring.desire or ""), FEATURES: inputs.get(PREVIOUS)}
    waiting = []
    for queue in wiring.queues:
        if (row := rows[queue.source]) is None:
            waiting.append(queue)
        else:
            _append(arguments[queue.name], row)
        inputs[queue.feeds] = _sample(queue, arguments[queue.name])

    results: list[Tensor] = []
    for name, interface in wiring.interfaces.items():
        outputs = runners[name](inputs)
        Tensor.realize(*outputs.values())  # before any state that they read is overwritten
        results.append(outputs[interface.main_output].reshape(signature.outputs[name].shape))
        for state, successor in wiring.states.items():
            arguments[state].assign(outputs[successor].cast(arguments[state].dtype)).realize()
        while waiting and wiring.features:
            queue = waiting.pop()
            _append(arguments[queue.name], results[0].flatten()[slice(*wiring.features)])
            inputs[queue.feeds] = _sample(queue, arguments[queue.name])
    return tuple(results)


def _append(rows: Tensor, row: Tensor) -> None:
    """Through a copy: a GPU that shifts a buffer in place overwrites rows that it has yet to read."""
    shifted = row.reshape(1, *rows.shape[1:])
    if rows.shape[0] > 1:
        shifted = rows[1:].cat(shifted).contiguous().realize()
    rows.assign(shifted).realize()


def _sample(queue: Queue, rows: Tensor) -> Tensor:
    if queue.pooled:
        return rows.reshape(-1, queue.stride, *rows.shape[1:]).max(axis=1)
    return rows[:: queue.stride]
