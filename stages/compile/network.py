"""compile:<model>:<component>"""

from collections.abc import Callable
from typing import Any

from tinygrad import Tensor

from modelkiln_runtime import records
from modelkiln_runtime.signature import FLAT_NETWORK, Signature
from stages.compile.capture import compile_unit
from stages.compile.graph import Graph
from stages.request import Request


def run(request: Request) -> None:
    signature = records.read(Signature, request.inputs["signature"])

    def build() -> Callable[..., Any]:
        graph = Graph(request.inputs["onnx"], signature, request.tools.device)

        def network(**inputs: Tensor) -> Tensor | tuple[Tensor, ...] | dict[str, Tensor]:
            outputs = graph(inputs)
            if signature.kind == FLAT_NETWORK:
                return tuple(output.flatten() for output in outputs.values())
            return outputs if len(outputs) > 1 else next(iter(outputs.values()))

        return network

    compile_unit(request, signature, build)
