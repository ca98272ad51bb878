"""The stage that stands in for a download: writes an ONNX file with a real interface and made-up weights."""

from dataclasses import replace
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.fetch import Synthesize
from stages.protocol.messages import Context
from stages.protocol.synthetic import FAMILIES, SIZES, Blueprint
from stages.synthetic import full, small
from stages.synthetic.builder import writing
from stages.synthetic.wiring import write_outputs

_HUGE_BALLAST_BYTES = 1_750_000_000  # the file stays under protobuf's limit of 2 GiB


def write_model(path: Path, blueprint: Blueprint, seed: int, size: str = "small") -> None:
    """Equal arguments give equal bytes. Another seed gives the same graph with other weights."""
    if size not in SIZES:
        raise KilnError(f"There is no synthetic size {size!r}. Choose one of {', '.join(SIZES)}.")
    if seed < 0:
        raise KilnError(f"The seed of a synthetic model is {seed}. Choose 0 or more.")
    if size != "small":
        blueprint = replace(blueprint, opset=max(blueprint.opset, full.LOWEST_OPSET))
    with writing(path, blueprint, seed) as graph:
        ballast = _HUGE_BALLAST_BYTES if size == "huge" else 0
        write_outputs(graph, small.network(graph) if size == "small" else full.network(graph, ballast))


def run(params: Synthesize, context: Context) -> None:
    params.onnx.path.mkdir(parents=True)
    write_model(params.onnx.path / MODEL_NAME, FAMILIES[params.family][params.component], params.seed, params.size)
