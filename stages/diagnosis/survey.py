"""Lists a graph's nodes, and finds out in onnxruntime alone whether our preparation changed what it computes."""

from pathlib import Path

from modelkiln_runtime.check.parity import ParityError
from modelkiln_runtime.errors import KilnError
from stages.diagnosis import cutting
from stages.onnx_io import onnx_graph
from stages.protocol.diagnosis import Node, Survey, SurveyGraph, first_wrong
from stages.protocol.messages import Context
from stages.reference.expected import Expected
from stages.reference.network import Reference
from stages.validate.parity import ParityTolerance, compare


def run(params: SurveyGraph, context: Context) -> None:
    source, prepared = cutting.source_model(params.source.path), cutting.compiled_model(params.prepared)
    kept = {name for node in prepared.graph.node for name in node.output}
    nodes = {
        name: Node(
            onnx_graph.describe(node), tuple(onnx_graph.reads(node)), name in kept and node.op_type != "Constant"
        )
        for node in source.graph.node
        for name in filter(None, node.output)
    }
    failed = cutting.failed_samples(params.failure) if params.failure else []

    def differs(values: list[str], samples: list[Expected]) -> bool | None:
        return _differs(cutting.cut(prepared, params.prepared.onnx.path, values, context.scratch / "prepared"), samples)

    def is_wrong(value: str) -> bool | None:
        try:
            part = cutting.cut(source, params.source.path, [value], context.scratch / "source")
            return differs([value], cutting.expect_of(part, failed))
        except KilnError:  # the value cannot be judged, as when a mask holds minus infinity
            return None

    is_ours = failed and differs([value.name for value in source.graph.output], failed)
    params.survey.write(Survey(nodes, first_wrong(nodes, is_wrong) if is_ours else None))


def _differs(prepared: Path, samples: list[Expected]) -> bool | None:
    """onnxruntime computes the prepared graph in float32, so the tolerance of any precision is wide enough."""
    try:
        samples, reference = ParityTolerance().judged(samples), Reference(prepared)
        compare({}, [reference(sample.inputs) for sample in samples], samples, ParityTolerance())
    except KilnError as error:
        return isinstance(error, ParityError) or None
    return False
