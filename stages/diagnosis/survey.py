"""Lists a graph's nodes, and finds out in onnxruntime alone whether our preparation changed what it computes."""

import os
from collections.abc import Iterator
from pathlib import Path

from onnx import NodeProto, helper

from modelkiln_runtime.errors import KilnError
from stages.diagnosis import cutting
from stages.protocol.diagnosis import Node, Survey, SurveyGraph, first_wrong
from stages.protocol.messages import Context
from stages.reference import rewriting
from stages.reference.expected import Expected
from stages.reference.network import Reference
from stages.validate.parity import ParityError, Tolerance, compare

_LONGEST_ATTRIBUTE = 60  # characters


def run(params: SurveyGraph, context: Context) -> None:
    source, prepared = params.source.path, params.prepared.path
    kept = {name for node in cutting.sorted_model(prepared).graph.node for name in node.output}
    nodes = {
        name: Node(_describe(node), tuple(rewriting.reads(node)), name in kept and node.op_type != "Constant")
        for node in cutting.sorted_model(source).graph.node
        for name in filter(None, node.output)
    }
    failed = cutting.failed_samples(params.failure) if params.failure and source != prepared else []

    def is_wrong(value: str) -> bool | None:
        try:
            samples = cutting.expect_of(cutting.cut(source, value, context.scratch / "source"), failed)
        except KilnError:  # as for a mask's minus infinity
            return None
        return _differs(cutting.cut(prepared, value, context.scratch / "prepared"), samples)

    params.survey.write(Survey(nodes, first_wrong(nodes, is_wrong) if failed and _differs(prepared, failed) else None))


def _differs(prepared: Path, samples: list[Expected]) -> bool | None:
    """onnxruntime computes the prepared graph in float32, so the tolerance of any precision is wide enough."""
    try:
        samples, reference = Tolerance().judged(samples), Reference(prepared)
        compare({}, [reference(sample.inputs) for sample in samples], samples, Tolerance())
    except KilnError as error:
        return isinstance(error, ParityError) or None
    return False


def _describe(node: NodeProto) -> str:
    """As in "Conv (group=1, strides=[2, 2]) named stem"."""
    attributes = f" ({', '.join(_attributes(node))})" if node.attribute else ""
    return f"{node.op_type}{attributes} " + (f"named {node.name}" if node.name else f"that gives {node.output[0]}")


def _attributes(node: NodeProto) -> Iterator[str]:
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        text = (
            os.fsdecode(value) if isinstance(value, bytes) else f"{value:g}" if isinstance(value, float) else str(value)
        )
        is_short = isinstance(value, bytes | int | float | list) and len(text) <= _LONGEST_ATTRIBUTE
        yield f"{attribute.name}={text if is_short else '...'}"
