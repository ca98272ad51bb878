"""compile:<model>:<component>: one ONNX graph as a function of its inputs."""

from collections.abc import Callable, Mapping
from typing import Any

from tinygrad import Tensor

from modelkiln_runtime.format.signature import FLAT_NETWORK
from stages.compile.compiler import Recipe
from stages.compile.convention import as_called, finished
from stages.compile.runner import PreparedNetwork, Runner
from stages.compile.unit import compile_unit
from stages.protocol.compile import CompileNetwork
from stages.protocol.messages import Context


def run(params: CompileNetwork, context: Context) -> None:
    model = PreparedNetwork.read(params.network)
    signature = model.signature

    def build(runners: Mapping[str, Runner]) -> Callable[..., Any]:
        if signature.convention:
            return as_called(signature, runners["network"], context.tools.device)

        def network(**inputs: Tensor) -> Tensor | tuple[Tensor, ...] | dict[str, Tensor]:
            outputs = finished(runners["network"](inputs), inputs)
            if signature.kind == FLAT_NETWORK:
                return tuple(output.flatten() for output in outputs.values())
            return outputs if len(outputs) > 1 else next(iter(outputs.values()))

        return network

    compile_unit(params, context, Recipe(signature, build, {"network": model}))
