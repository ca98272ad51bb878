"""The values that tinygrad reads while it builds a program, such as a Resize's scales. No later call reads them."""

from onnx import GraphProto, NodeProto

from stages.backend.onnx_reader import onnx
from stages.onnx_io import onnx_graph

_READS_ONLY_A_SHAPE = ("Shape", "Size")


def shaping_values(graph: GraphProto) -> set[str]:
    """With all that they are made of."""
    shaping: set[str] = set()
    constants = {tensor.name for tensor in graph.initializer}
    constants.update(node.output[0] for node in graph.node if node.op_type == "Constant")
    for node in reversed(list(onnx_graph.nodes(graph))):
        early = getattr(onnx, "required_input_python_consts", {}).get(node.op_type, ())
        shaping.update(name for index, name in enumerate(node.input) if index in early)
        if node.op_type == "Gather" and node.input[1] in constants:
            shaping.add(node.input[1])
        if _input_decides_the_shape(node):
            shaping.add(node.input[0])
        if node.op_type not in _READS_ONLY_A_SHAPE and shaping.intersection(node.output) - {""}:
            shaping.update(node.input)
    return shaping


def _input_decides_the_shape(node: NodeProto) -> bool:
    if node.op_type != "If":
        return node.op_type == "NonZero"
    first, *others = ([output.type.tensor_type for output in branch.g.output] for branch in node.attribute)
    declared = all(each.HasField("shape") and all(dim.WhichOneof("value") for dim in each.shape.dim) for each in first)
    return not declared or others != [first]
