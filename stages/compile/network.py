"""compile:<model>:<component>"""

from collections.abc import Callable, Mapping
from typing import Any

from tinygrad import Tensor

from modelkiln_runtime.format import records
from modelkiln_runtime.format.signature import FLAT_NETWORK, Signature
from stages.compile.architecture import Architecture
from stages.compile.capture import Recipe, compile_unit
from stages.compile.runner import Runner
from stages.protocol.request import Request


def run(request: Request) -> None:
    signature = records.read(Signature, request.inputs["signature"])

    def build(runners: Mapping[str, Runner]) -> Callable[..., Any]:
        def network(**inputs: Tensor) -> Tensor | tuple[Tensor, ...] | dict[str, Tensor]:
            outputs = runners["network"](inputs)
            if signature.kind == FLAT_NETWORK:
                return tuple(output.flatten() for output in outputs.values())
            return outputs if len(outputs) > 1 else next(iter(outputs.values()))

        return network

    compile_unit(request, Recipe(signature, build, {"network": Architecture.read(request.inputs["onnx"], signature)}))
