"""The values that tinygrad reads while it builds a program, such as a Resize's scales. No later call reads them."""

from onnx import GraphProto, NodeProto

from stages.onnx_io import onnx_graph

READS_ONLY_A_SHAPE = ("Shape", "Size")
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
# For each set of input positions, the operators for which those inputs decide a shape or a mode.
_OPERATORS = {
    (0,): "BlackmanWindow ConstantOfShape HammingWindow HannWindow ImageDecoder",
    (1,): "Adagrad Adam AffineGrid CenterCropPad Compress CumSum Expand Momentum OneHot Reshape Split Squeeze Tile "
    "TopK Trilu Unsqueeze Upsample " + " ".join(f"Reduce{name}" for name in _REDUCTIONS),
    (2,): "MaxUnpool",
    (1, 2): "Dropout",
    (0, 1, 2): "Range",
    (1, 2, 3): "Pad Resize",
    (1, 2, 3, 4): "Slice",
}
READ_EARLY = {operator: inputs for inputs, names in _OPERATORS.items() for operator in names.split()}


def shaping_values(graph: GraphProto) -> dict[str, NodeProto]:
    """Maps those values, and all that they are computed from, to a node that they shape."""
    shaping: dict[str, NodeProto] = {}
    constants = {tensor.name for tensor in graph.initializer}
    for node in reversed(list(onnx_graph.nodes(graph))):
        early = READ_EARLY.get(node.op_type, ())
        shaping.update((name, node) for index, name in enumerate(node.input) if index in early)
        if node.op_type == "Gather" and node.input[1] in constants:
            shaping[node.input[1]] = node
        if _input_decides_the_shape(node):
            shaping[node.input[0]] = node
        shaped = [shaping[name] for name in node.output if name and name in shaping]
        if shaped and node.op_type not in READS_ONLY_A_SHAPE:
            shaping.update(dict.fromkeys(node.input, shaped[0]))
    return shaping


def varying_values(graph: GraphProto) -> set[str]:
    """The inputs, and all that is computed from their values."""
    varying = {value.name for value in onnx_graph.inputs(graph)}
    for node in graph.node:
        if node.op_type not in READS_ONLY_A_SHAPE and varying.intersection(onnx_graph.reads(node)):
            varying.update(filter(None, node.output))
    return varying


def _input_decides_the_shape(node: NodeProto) -> bool:
    if node.op_type != "If":
        return node.op_type == "NonZero"
    first, *others = ([output.type.tensor_type for output in branch.g.output] for branch in node.attribute)
    declared = all(each.HasField("shape") and all(dim.WhichOneof("value") for dim in each.shape.dim) for each in first)
    return not declared or others != [first]
